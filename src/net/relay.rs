//! Carries bytes both ways until both have ended, half-closes and resets included.
//!
//! Small messages are copied through the thread's buffer and bulk is spliced through a borrowed
//! pipe, so an idle tunnel holds neither. Nothing more is read until what was read is written,
//! which passes a slow reader's back-pressure on.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::time::timeout;

use super::batch::Batching;
use super::socket::Socket;
use super::stream::{PARTING, Stream, with_scratch};
use crate::sys::{self, pipe::Pipe};

/// From this size on, a message is cheaper to splice than to copy.
const BULK: usize = 16 << 10;
/// What one direction moves before other connections get their turn.
const TURN: u64 = 1 << 20;

/// Bytes delivered to the server, and to the client.
#[derive(Clone, Copy, Debug, Default)]
pub struct Carried {
    pub up: u64,
    pub down: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

/// A tunnel that did not end in order, and the side that broke it.
#[derive(Debug)]
pub struct Cut {
    pub side: Side,
    pub error: io::Error,
}

/// One direction.
#[derive(Default)]
struct Flow {
    pipe: Option<Pipe>,
    is_bulk: bool,
    batching: Batching,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Open,
    /// The source has ended, so; what it sent before may still be on its way.
    Ending(io::Result<()>),
    Ended,
}

enum Fault {
    Read(io::Error),
    Write(io::Error),
}

/// Why a flow that is not waiting has stopped.
#[derive(PartialEq, Eq)]
enum Stop {
    Ended,
    TurnOver,
}

/// `carried` is right at every moment, so it holds when the relay is dropped too.
/// `progress` is told it after each turn.
pub async fn run(
    client: &mut Stream,
    server: &mut Stream,
    carried: &mut Carried,
    mut progress: impl FnMut(Carried),
) -> Result<(), Cut> {
    let (mut up, mut down) = (Flow::default(), Flow::default());
    let cut = loop {
        // A side that has half-closed is no longer read, so only a watch would see it reset.
        let half_closed = match (up.has_ended(), down.has_ended()) {
            (true, true) => return Ok(()),
            (true, false) => Some((Side::Client, client.socket().clone())),
            (false, true) => Some((Side::Server, server.socket().clone())),
            (false, false) => None,
        };
        let both = poll_fn(|cx| {
            let sent = up.poll(cx, client, server, &mut carried.up);
            let sent = sent.map_err(|fault| fault.blame(Side::Client, Side::Server))?;
            let received = down.poll(cx, server, client, &mut carried.down);
            let received = received.map_err(|fault| fault.blame(Side::Server, Side::Client))?;
            progress(*carried);
            match (sent, received) {
                (Poll::Pending, Poll::Pending) => Poll::Pending,
                (Poll::Ready(Stop::TurnOver), _) | (_, Poll::Ready(Stop::TurnOver)) => {
                    Poll::Ready(Ok(Stop::TurnOver))
                }
                _ => Poll::Ready(Ok(Stop::Ended)),
            }
        });
        let stopped = tokio::select! {
            biased;
            stopped = both => stopped,
            side = broken(half_closed.as_ref()) => {
                Err(Cut { side, error: io::ErrorKind::ConnectionReset.into() })
            }
        };
        match stopped {
            Ok(Stop::Ended) => {}
            Ok(Stop::TurnOver) => tokio::task::yield_now().await,
            Err(cut) => break cut,
        }
    };
    let salvage = match cut.side {
        Side::Client => Box::pin(up.salvage(client, server, &mut carried.up, &cut.error)),
        Side::Server => Box::pin(down.salvage(server, client, &mut carried.down, &cut.error)),
    };
    salvage.await;
    Err(cut)
}

async fn broken(watched: Option<&(Side, Socket)>) -> Side {
    let Some((side, socket)) = watched else { return std::future::pending().await };
    // On the heap, since every idle tunnel would otherwise have room for it.
    Box::pin(socket.broken()).await;
    *side
}

impl Flow {
    fn has_ended(&self) -> bool {
        matches!(self.state, State::Ended)
    }

    /// Moves bytes until it has to wait. It says once that it has ended, and is then pending for good.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Stream,
        to: &mut Stream,
        count: &mut u64,
    ) -> Poll<Result<Stop, Fault>> {
        if self.has_ended() {
            return Poll::Pending;
        }
        let turn_ends = *count + TURN;
        loop {
            ready!(self.poll_deliver(cx, from, to, count)).map_err(Fault::Write)?;
            match std::mem::take(&mut self.state) {
                State::Open if *count >= turn_ends => return Poll::Ready(Ok(Stop::TurnOver)),
                State::Open => {}
                State::Ending(Err(error)) => {
                    self.state = State::Ended;
                    return Poll::Ready(Err(Fault::Read(error)));
                }
                ending => {
                    self.state = ending;
                    let shut = ready!(Pin::new(to).poll_shutdown(cx));
                    self.state = State::Ended;
                    return Poll::Ready(shut.map(|()| Stop::Ended).map_err(Fault::Write));
                }
            }
            if self.poll_move(cx, from, to, count).map_err(Fault::Write)?.is_pending() {
                ready!(Pin::new(to).poll_flush(cx)).map_err(Fault::Write)?;
                return Poll::Pending;
            }
        }
    }

    /// Writes what has been read and not yet written, and hands back the pipe that held it.
    fn poll_deliver(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Stream,
        to: &mut Stream,
        count: &mut u64,
    ) -> Poll<io::Result<()>> {
        while !from.ahead().is_empty() {
            let written = ready!(Pin::new(&mut *to).poll_write(cx, from.ahead()))?;
            from.consume(written);
            *count += written as u64;
        }
        while let Some(pipe) = self.pipe.as_mut().filter(|pipe| !pipe.is_empty()) {
            let moved = ready!(to.socket().poll_io(cx, Interest::WRITABLE, |tcp| pipe.drain(tcp)))?;
            *count += moved as u64;
        }
        if let Some(pipe) = self.pipe.take() {
            pipe.give_back();
        }
        Poll::Ready(Ok(()))
    }

    /// Reads once. An error that it returns is from writing; one from reading ends the flow.
    fn poll_move(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Stream,
        to: &mut Stream,
        count: &mut u64,
    ) -> Poll<io::Result<()>> {
        let are_plain = from.plain().is_some() && to.plain().is_some();
        if are_plain && self.is_bulk && ready!(self.poll_splice(cx, from.socket())) {
            return Poll::Ready(Ok(()));
        }
        self.batching.stop(from.socket());
        with_scratch(|scratch| {
            let room = if are_plain && !self.is_bulk { BULK } else { scratch.len() };
            let mut buffer = ReadBuf::new(&mut scratch[..room]);
            // TLS gives one record at a time, and one write for several is cheaper.
            while buffer.remaining() > 0 && matches!(self.state, State::Open) {
                let before = buffer.remaining();
                match Pin::new(&mut *from).poll_read(cx, &mut buffer) {
                    Poll::Pending if before == room => return Poll::Pending,
                    Poll::Pending => break,
                    Poll::Ready(Ok(())) if buffer.remaining() < before => {}
                    Poll::Ready(end) => self.state = State::Ending(end),
                }
            }
            let bytes = buffer.filled();
            self.is_bulk = bytes.len() >= BULK;
            if !bytes.is_empty() {
                let written = match Pin::new(to).poll_write(cx, bytes)? {
                    Poll::Ready(written) => written,
                    Poll::Pending => 0,
                };
                *count += written as u64;
                from.unread(&bytes[written..]);
            }
            Poll::Ready(Ok(()))
        })
    }

    /// Reads into a pipe. It gives false where none can be had, or where `splice` has stopped
    /// at the end of the stream or at urgent data, which only `recv` steps over.
    fn poll_splice(&mut self, cx: &mut Context<'_>, from: &Socket) -> Poll<bool> {
        let filled = from.poll_io(cx, Interest::READABLE, |tcp| {
            let Some(mut pipe) = Pipe::borrow() else { return Ok(0) };
            let filled = pipe.fill(tcp);
            if pipe.is_empty() {
                pipe.give_back();
            } else {
                self.pipe = Some(pipe);
            }
            match filled {
                Err(why)
                    if why.kind() == io::ErrorKind::WouldBlock && sys::socket::is_at_mark(tcp) =>
                {
                    Ok(0)
                }
                filled => filled,
            }
        });
        let Poll::Ready(filled) = filled else {
            self.batching.wait(cx, from);
            return Poll::Pending;
        };
        match filled {
            Ok(0) => return Poll::Ready(false),
            Ok(length) if length >= BULK / 4 => self.batching.note(from, length),
            Ok(_) => self.is_bulk = false,
            Err(error) => self.state = State::Ending(Err(error)),
        }
        Poll::Ready(true)
    }

    /// Delivers what `from` sent before it broke with `error`, and then passes the reset on.
    /// A server that refuses an upload and closes has said why in those bytes.
    async fn salvage(
        &mut self,
        from: &mut Stream,
        to: &mut Stream,
        count: &mut u64,
        error: &io::Error,
    ) {
        // A failed write took the socket's error with it, so reading would end as if in order.
        // That is the truth only for a broken pipe, which means that a FIN came first.
        let ended_in_order = error.kind() == io::ErrorKind::BrokenPipe;
        let rest = poll_fn(|cx| {
            loop {
                ready!(self.poll_deliver(cx, from, to, count))?;
                match self.state {
                    State::Open => ready!(self.poll_move(cx, from, to, count))?,
                    State::Ending(Ok(())) if ended_in_order => {
                        return Pin::new(&mut *to).poll_shutdown(cx);
                    }
                    _ => return Poll::Ready(Ok(())),
                }
            }
        });
        if timeout(PARTING, rest).await.is_ok() {
            to.abort().await;
        }
    }
}

impl Fault {
    fn blame(self, source: Side, sink: Side) -> Cut {
        match self {
            Self::Read(error) => Cut { side: source, error },
            Self::Write(error) => Cut { side: sink, error },
        }
    }
}
