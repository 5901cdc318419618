//! A response's body on its way to the client, with its error kept behind its bytes.
//!
//! hyper drops what it has buffered as soon as a body fails. So the body only goes quiet and sets
//! its error aside, and the connection fails at its next flush, when hyper has written the rest.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

pub type BodyError = Arc<OnceLock<hyper::Error>>;

pub struct ResponseBody {
    pub incoming: Incoming,
    pub error: BodyError,
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.error.get().is_none() {
            match ready!(Pin::new(&mut self.incoming).poll_frame(cx)).transpose() {
                Ok(frame) => return Poll::Ready(frame.map(Ok)),
                Err(error) => _ = self.error.set(error),
            }
        }
        // hyper flushes whenever a body is pending, so nothing has to wake it.
        Poll::Pending
    }

    fn is_end_stream(&self) -> bool {
        self.error.get().is_none() && self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}
