//! The one HTTP/1.1 client: hyper on a stream that the caller has opened.

use std::error::Error as _;
use std::io;

use http::header::USER_AGENT;
use http::{HeaderValue, Request, Response};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::head::MAX_FIELDS;
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::net::tls::Connector;

/// The `User-Agent` of the requests that firsthop makes itself.
pub const OWN_AGENT: HeaderValue =
    HeaderValue::from_static(concat!("firsthop/", env!("CARGO_PKG_VERSION")));

/// The longest head of a response to one of firsthop's own requests.
pub const MAX_HEAD: usize = 64 << 10;

/// Starts to speak HTTP on `stream`. The connection ends once the sender and the last response's
/// body are dropped.
pub async fn handshake<B>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    max_head: usize,
) -> hyper::Result<SendRequest<B>>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    let (sender, connection) = Builder::new()
        .preserve_header_case(true)
        .title_case_headers(true)
        .allow_spaces_after_header_name_in_responses(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .max_headers(MAX_FIELDS)
        .max_header_size(max_head)
        .max_buf_size(max_head.max(128 << 10))
        .handshake(TokioIo::new(stream))
        .await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// Sends one request on a stream of its own, and gives the head of the response.
pub async fn send(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mut request: Request<String>,
) -> hyper::Result<Response<Incoming>> {
    request.headers_mut().entry(USER_AGENT).or_insert(OWN_AGENT);
    handshake(stream, MAX_HEAD).await?.send_request(request).await
}

/// Names the fault behind an error on the connection to `hop`.
pub fn failure(hop: &Hop, phase: Phase, error: &hyper::Error) -> Failure {
    let io = std::iter::successors(error.source(), |&error| error.source())
        .find_map(|error| error.downcast_ref::<io::Error>());
    let new = |cause, detail: &str| Failure::new(hop.clone(), phase, cause, detail);
    match io {
        Some(io) if error.is_user() && io.kind() == io::ErrorKind::InvalidData => {
            Failure::client(Cause::Malformed, format_args!("sent {io}"))
        }
        _ if error.is_user() => Failure::client(Cause::Reset, "did not finish its request's body"),
        Some(io) => Connector::failure(hop, phase, io),
        None if error.is_parse_too_large() => {
            new(Cause::Protocol, "answered with a head over limits.head_size")
        }
        None if error.is_parse() => {
            new(Cause::Protocol, &format!("answered with something that is not HTTP: {error}"))
        }
        None => new(Cause::Reset, "closed the connection early"),
    }
}
