//! A connection of any kind, with the bytes that were read from it ahead of time.

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf as _, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt as _, ReadBuf};
use tokio::time::timeout;
use tokio_rustls::TlsStream;

use super::socket::Socket;

/// How long a peer gets to take the last bytes of a connection that is ending.
pub(super) const PARTING: Duration = Duration::from_secs(5);

const SCRATCH_SIZE: usize = 64 << 10;

/// Dropping a stream resets it, unless it was shut down first.
#[derive(Debug)]
pub struct Stream {
    transport: Transport,
    /// Comes before anything from the transport. It holds no memory while it is empty.
    ahead: BytesMut,
}

#[derive(Debug)]
enum Transport {
    Plain(Socket),
    Tls(Box<TlsStream<Stream>>),
}

/// Lends out this thread's buffer, so that a waiting connection needs none of its own.
pub(super) fn with_scratch<T>(borrower: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static SCRATCH: Cell<Option<Box<[u8]>>> = const { Cell::new(None) });
    let mut scratch = SCRATCH.take().unwrap_or_else(|| vec![0; SCRATCH_SIZE].into());
    let result = borrower(&mut scratch);
    SCRATCH.set(Some(scratch));
    result
}

impl Stream {
    /// The socket at the bottom.
    pub fn socket(&self) -> &Socket {
        match &self.transport {
            Transport::Plain(socket) => socket,
            Transport::Tls(tls) => tls.get_ref().0.socket(),
        }
    }

    /// The socket, if bytes cross it unchanged.
    pub fn plain(&self) -> Option<&Socket> {
        match &self.transport {
            Transport::Plain(socket) => Some(socket),
            Transport::Tls(_) => None,
        }
    }

    /// The outermost TLS session.
    pub fn tls(&self) -> Option<&rustls::CommonState> {
        match &self.transport {
            Transport::Plain(_) => None,
            Transport::Tls(tls) => Some(tls.get_ref().1),
        }
    }

    /// The bytes that the next read will give.
    pub fn ahead(&self) -> &[u8] {
        &self.ahead
    }

    /// Discards the first `count` bytes of [`Self::ahead`].
    pub fn consume(&mut self, count: usize) {
        self.ahead.advance(count);
        if self.ahead.is_empty() {
            self.ahead = BytesMut::new();
        }
    }

    /// Puts back bytes that were read and not used.
    pub fn unread(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            let later = std::mem::replace(&mut self.ahead, bytes.into());
            self.ahead.extend_from_slice(&later);
        }
    }

    /// Reads more into [`Self::ahead`] and says how much; none is the end of the stream.
    pub async fn fill(&mut self) -> io::Result<usize> {
        poll_fn(|cx| self.poll_fill(cx)).await
    }

    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        with_scratch(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            ready!(self.transport.poll_read(cx, &mut buffer))?;
            self.ahead.extend_from_slice(buffer.filled());
            Poll::Ready(Ok(buffer.filled().len()))
        })
    }

    /// Writes all of `bytes` through to the socket.
    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes).await?;
        self.flush().await
    }

    /// Sends a last answer, and closes in order.
    pub async fn refuse(mut self, answer: &[u8], patience: Duration) {
        if matches!(timeout(patience, self.send(answer)).await, Ok(Ok(()))) {
            self.close(patience).await;
        }
    }

    /// Closes in order. It reads on for a while, because closing over unread bytes sends a reset
    /// that can overtake our last answer (RFC 9112, 9.6).
    pub async fn close(mut self, patience: Duration) {
        let parting = async {
            self.shutdown().await?;
            while self.fill().await? > 0 {
                self.consume(self.ahead.len());
            }
            io::Result::Ok(())
        };
        _ = timeout(patience, parting).await;
    }

    /// Resets the connection, after the peer has had what was written.
    pub async fn abort(&mut self) {
        let parting = async {
            _ = self.flush().await;
            self.socket().drained().await;
        };
        _ = timeout(PARTING, parting).await;
        self.socket().rearm();
    }
}

impl From<Socket> for Stream {
    fn from(socket: Socket) -> Self {
        Self { transport: Transport::Plain(socket), ahead: BytesMut::new() }
    }
}

impl From<TlsStream<Stream>> for Stream {
    fn from(tls: TlsStream<Stream>) -> Self {
        Self { transport: Transport::Tls(Box::new(tls)), ahead: BytesMut::new() }
    }
}

impl Transport {
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match self {
            Self::Plain(socket) => socket.poll_read(cx, buffer),
            Self::Tls(tls) => Pin::new(tls).poll_read(cx, buffer),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            return self.transport.poll_read(cx, buffer);
        }
        let count = self.ahead.len().min(buffer.remaining());
        buffer.put_slice(&self.ahead[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match &mut self.transport {
            Transport::Plain(socket) => socket.poll_write(cx, slices),
            Transport::Tls(tls) => Pin::new(tls).poll_write_vectored(cx, slices),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.transport {
            Transport::Plain(_) => Poll::Ready(Ok(())),
            Transport::Tls(tls) => Pin::new(tls).poll_flush(cx),
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.transport {
            Transport::Plain(socket) => Poll::Ready(socket.shutdown()),
            Transport::Tls(tls) => Pin::new(tls).poll_shutdown(cx),
        }
    }
}
