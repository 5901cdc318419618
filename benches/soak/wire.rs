//! Flows on a tunnel and in HTTP bodies. Client and origin use the same code.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use socket2::{SockRef, Socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::plan::{Flow, Order, Outcome};
use crate::rig::handshake::Stream;

/// Has a connection end with a reset, unless it is disarmed.
pub struct Reset(Socket);

impl Reset {
    pub fn arm(stream: &TcpStream) -> io::Result<Self> {
        let socket = SockRef::from(stream).try_clone()?;
        socket.set_tcp_nodelay(true)?;
        socket.set_linger(Some(Duration::ZERO))?;
        Ok(Self(socket))
    }

    pub fn disarm(self) {
        let _ = self.0.set_linger(None);
    }
}

/// Plays one end of a tunnel. `own_lead` is the order in which this end sends first.
pub async fn exchange(
    stream: impl Stream,
    outgoing: Flow,
    incoming: Flow,
    order: Order,
    own_lead: Order,
) -> Result<(), Outcome> {
    let broken = |_| Outcome::Broken;
    let (mut reader, mut writer) = tokio::io::split(stream);
    let send = async {
        let mut source = outgoing.source();
        while let Some(piece) = source.next().await? {
            writer.write_all(piece).await.map_err(broken)?;
            writer.flush().await.map_err(broken)?;
        }
        writer.shutdown().await.map_err(broken)
    };
    let receive = async {
        let (mut sink, mut buffer) = (incoming.sink(), Vec::with_capacity(64 * 1024));
        while reader.read_buf(&mut buffer).await.map_err(broken)? > 0 {
            sink.accept(&buffer).await?;
            buffer.clear();
        }
        sink.finish()
    };
    if order == Order::Together || order == own_lead {
        // Stops at the first error: a socket reports a reset once, and after that a plain end.
        tokio::try_join!(send, receive).map(drop)
    } else {
        receive.await?;
        send.await
    }
}

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A message that carries `flow`: chunked, unless its length is even.
pub fn body(flow: Flow, fields: &mut http::HeaderMap) -> Body {
    if flow.length.is_multiple_of(2) {
        fields.insert(http::header::CONTENT_LENGTH, flow.length.into());
    }
    let frames = stream::try_unfold(flow.source(), async |mut source| {
        let piece = source.next().await.map_err(|_| io::Error::other("cut on purpose"))?;
        Ok(piece.map(|piece| (Frame::data(Bytes::from_static(piece)), source)))
    });
    StreamBody::new(frames).boxed_unsync()
}

pub async fn drain(mut body: Incoming, flow: Flow) -> Result<(), Outcome> {
    let mut sink = flow.sink();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|_| Outcome::Broken)?;
        sink.accept(frame.data_ref().ok_or(Outcome::Corrupt)?).await?;
    }
    sink.finish()
}
