//! A proxy's port: dialling it, reading an answer from it, and naming it in a failure.

use std::fmt::Display;
use std::io;
use std::pin::Pin;
use std::sync::Arc;

use http::StatusCode;

use super::reply::Reply;
use crate::config::{ProxyUrl, Timeouts};
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::net::http::head;
use crate::net::tls::Connector;
use crate::net::{Dialer, Stream};

pub struct Link {
    pub url: ProxyUrl,
    pub hop: Hop,
    dialer: Arc<Dialer>,
    max_head: usize,
}

impl Link {
    pub fn new(url: ProxyUrl, dialer: Arc<Dialer>, max_head: usize) -> Self {
        Self { hop: Hop::Upstream(url.address.clone()), url, dialer, max_head }
    }

    pub fn timeouts(&self) -> &Timeouts {
        &self.dialer.timeouts
    }

    /// A bare TCP connection, whatever the URL's scheme.
    pub async fn dial(&self) -> Result<Stream, Failure> {
        self.dialer.dial(&self.url.address, &self.hop).await
    }

    /// Gives the proxy `timeouts.upstream` for one exchange.
    pub async fn in_time<T>(
        &self,
        exchange: Pin<&mut impl Future<Output = Result<T, Failure>>>,
    ) -> Result<T, Failure> {
        let limit = self.timeouts().upstream;
        let late = |_| Err(Failure::timeout(self.hop.clone(), Phase::Answer, limit));
        tokio::time::timeout(limit, exchange).await.unwrap_or_else(late)
    }

    /// Sends `request`, and reads past any interim answers to the final one, all within one head's
    /// limit. Whatever follows that head stays in the stream.
    pub async fn exchange(&self, stream: &mut Stream, request: &[u8]) -> Result<Reply, Failure> {
        stream.send(request).await.map_err(|error| self.broken(&error))?;
        let mut room = self.max_head;
        loop {
            let (reply, length) =
                head::read(stream, room, Reply::parse).await.map_err(|error| match error {
                    head::Error::Io(error) => self.broken(&error),
                    head::Error::TooLarge => {
                        self.failure(Cause::Protocol, "answered with a head over limits.head_size")
                    }
                    head::Error::Parse(why) => self.failure(
                        Cause::Protocol,
                        format_args!("answered with something that is not HTTP: {why}"),
                    ),
                })?;
            stream.consume(length);
            room -= length;
            if !reply.status.is_informational() || reply.status == StatusCode::SWITCHING_PROTOCOLS {
                return Ok(reply);
            }
        }
    }

    /// Sends a request that an HTTP proxy answers itself, with whatever status.
    pub async fn ping(&self, stream: &mut Stream) -> Result<(), Failure> {
        let host = &self.url.address;
        let request = format!(
            "OPTIONS * HTTP/1.1\r\nHost: {host}\r\nMax-Forwards: 0\r\nConnection: close\r\n\r\n"
        );
        self.exchange(stream, request.as_bytes()).await.map(drop)
    }

    pub fn failure(&self, cause: Cause, detail: impl Display) -> Failure {
        Failure::new(self.hop.clone(), Phase::Answer, cause, detail)
    }

    pub fn broken(&self, error: &io::Error) -> Failure {
        Connector::failure(&self.hop, Phase::Answer, error)
    }
}
