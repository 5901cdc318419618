//! A client's body, which each attempt to send it must get from its first byte or not at all.

use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use parking_lot::Mutex;

/// The most of a body that is kept for another attempt.
const MAX_KEPT: usize = 64 << 10;

/// The body, which the attempts take from each other.
#[derive(Clone)]
pub struct SharedBody(Arc<Mutex<State>>);

struct State {
    body: Incoming,
    frames: u64,
    has_ended: bool,
    /// All that has been read, while it is being kept.
    kept: Option<Vec<u8>>,
    /// Nothing has been read that is not in `kept`.
    is_whole: bool,
    /// The one attempt that may read, and its task if that is waiting.
    attempt: u32,
    reader: Option<Waker>,
}

/// The body as one attempt sends it.
#[derive(Default)]
pub struct Upload {
    body: Option<SharedBody>,
    attempt: u32,
    /// What earlier attempts have read.
    replay: Bytes,
    /// Nothing is read before this.
    pub go_ahead: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl SharedBody {
    pub fn new(body: Incoming) -> Self {
        let (frames, attempt, has_ended, is_whole) = (0, 0, false, true);
        let state = State { body, frames, has_ended, kept: None, is_whole, attempt, reader: None };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn frames(&self) -> u64 {
        self.0.lock().frames
    }

    pub fn is_whole(&self) -> bool {
        self.0.lock().is_whole
    }

    /// Keeps the body's beginning from now on, and says whether that is sure to be all of it.
    pub fn keep(&self) -> bool {
        let mut state = self.0.lock();
        let kept = state.kept.get_or_insert_default().len() as u64;
        state.body.size_hint().exact().is_some_and(|left| kept + left <= MAX_KEPT as u64)
    }

    /// Takes the body from the last attempt, which fails if it has not finished, for a new one.
    pub fn rewind(&self) -> Upload {
        let mut state = self.0.lock();
        state.attempt += 1;
        state.reader.take().into_iter().for_each(Waker::wake);
        Upload {
            body: Some(self.clone()),
            // No attempt has this number, so a body that has lost its beginning is never read.
            attempt: if state.is_whole { state.attempt } else { 0 },
            replay: state.kept.clone().unwrap_or_default().into(),
            go_ahead: None,
        }
    }
}

impl State {
    fn poll_frame(&mut self, cx: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            self.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        self.frames += 1;
        match (frame.as_ref().map(|it| it.as_ref().ok()?.data_ref()), &mut self.kept) {
            (None, _) => self.has_ended = true,
            (Some(Some(data)), Some(kept)) if kept.len() + data.len() <= MAX_KEPT => {
                kept.extend_from_slice(data);
            }
            _ => (self.kept, self.is_whole) = (None, false),
        }
        Poll::Ready(frame)
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Box<dyn Error + Send + Sync>;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let this = self.get_mut();
        if let Some(go_ahead) = &mut this.go_ahead {
            ready!(go_ahead.as_mut().poll(cx));
            this.go_ahead = None;
        }
        let Some(body) = &this.body else { return Poll::Ready(None) };
        let mut state = body.0.lock();
        if state.attempt != this.attempt {
            return Poll::Ready(Some(Err("the body has gone to another connection".into())));
        }
        if !this.replay.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut this.replay)))));
        }
        state.poll_frame(cx).map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(|body| {
            let state = body.0.lock();
            self.replay.is_empty() && state.attempt == self.attempt && state.body.is_end_stream()
        })
    }

    fn size_hint(&self) -> SizeHint {
        let left = self.body.as_ref().map_or(Some(0), |it| it.0.lock().body.size_hint().exact());
        left.map(|left| SizeHint::with_exact(left + self.replay.len() as u64)).unwrap_or_default()
    }
}
