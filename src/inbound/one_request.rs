//! A client's connection as hyper sees it: one request, and then the end of the stream.
//!
//! So every head is vetted before hyper parses it, and a connection that waits between requests
//! holds none of hyper's buffers.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::body::BodyError;
use crate::net::Stream;
use crate::net::http::Framing;
use crate::net::relay::Carried;

pub struct OneRequest<'a> {
    stream: &'a mut Stream,
    carried: &'a mut Carried,
    /// How much of the head, which is in the stream already, hyper has yet to read.
    head: usize,
    body: Framing,
    response_error: &'a BodyError,
    /// Whether hyper asked for another request, which is its way to keep the connection alive.
    pub wants_another: bool,
}

impl<'a> OneRequest<'a> {
    pub fn new(
        stream: &'a mut Stream,
        head: usize,
        body: Framing,
        carried: &'a mut Carried,
        response_error: &'a BodyError,
    ) -> Self {
        Self { stream, carried, head, body, response_error, wants_another: false }
    }
}

impl AsyncRead for OneRequest<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let start = buffer.filled().len();
        if this.head > 0 {
            let count = this.head.min(buffer.remaining());
            buffer.put_slice(&this.stream.ahead()[..count]);
            this.stream.consume(count);
            this.head -= count;
        } else if this.body.is_done() {
            this.wants_another = true;
        } else {
            ready!(Pin::new(&mut *this.stream).poll_read(cx, buffer))?;
            let read = &buffer.filled()[start..];
            let own = this
                .body
                .advance(read)
                .map_err(|why| io::Error::new(io::ErrorKind::InvalidData, why))?;
            this.stream.unread(&read[own..]);
            buffer.set_filled(start + own);
        }
        this.carried.up += (buffer.filled().len() - start) as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for OneRequest<'_> {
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
        let written = ready!(Pin::new(&mut *self.stream).poll_write_vectored(cx, slices))?;
        self.carried.down += written as u64;
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut *self.stream).poll_flush(cx))?;
        match self.response_error.get() {
            Some(_) => Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into())),
            None => Poll::Ready(Ok(())),
        }
    }

    /// Only flushes: how the connection ends is not hyper's to say.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
