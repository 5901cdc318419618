//! A proxy's port: dialling it, reading an answer from it, and naming it in a failure.

use std::fmt::{Arguments, Display};
use std::io::{self, Write as _};
use std::pin::Pin;
use std::sync::Arc;

use http::header::{PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::reply::Reply;
use crate::config::{Headers, ProxyUrl, Timeouts};
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::net::http::client::OWN_AGENT;
use crate::net::http::head;
use crate::net::tls::Connector;
use crate::net::{Dialer, Stream};

pub struct Link {
    pub url: ProxyUrl,
    pub hop: Hop,
    headers: Headers,
    dialer: Arc<Dialer>,
    max_head: usize,
}

impl Link {
    pub fn new(url: ProxyUrl, headers: Headers, dialer: Arc<Dialer>, max_head: usize) -> Self {
        Self { hop: Hop::Upstream(url.address.clone()), url, headers, dialer, max_head }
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

    /// The head of a request of our own. `fields` are whole lines, which the configured ones add to or
    /// replace. It always has a `User-Agent`, as some proxies refuse a request without.
    pub fn head(&self, start: Arguments<'_>, fields: &[u8], login: Option<HeaderValue>) -> Vec<u8> {
        let mut head = Vec::with_capacity(256 + fields.len());
        _ = write!(head, "{start}\r\n");
        let mut has_agent = self.headers.has(USER_AGENT.as_ref());
        for line in fields.split_inclusive(|&byte| byte == b'\n') {
            let name = line.split(|&byte| byte == b':').next().unwrap_or_default();
            has_agent |= name.eq_ignore_ascii_case(USER_AGENT.as_ref());
            if !self.headers.has(name) {
                head.extend(line);
            }
        }
        let mut add = |name: &str, value: &[u8]| {
            [name.as_bytes(), b": ", value, b"\r\n"].iter().for_each(|part| head.extend(*part));
        };
        if !has_agent {
            add("User-Agent", OWN_AGENT.as_bytes());
        }
        let configured = self.headers.0.iter();
        for header in configured.filter(|it| login.is_none() || it.name != PROXY_AUTHORIZATION) {
            add(&header.typed, header.value.as_bytes());
        }
        if let Some(login) = login {
            add("Proxy-Authorization", login.as_bytes());
            // Without this, older proxies close in the middle of a handshake.
            add("Proxy-Connection", b"Keep-Alive");
        }
        head.extend(b"\r\n");
        head
    }

    /// Puts the configured fields into a plain request.
    pub fn add_headers(&self, fields: &mut HeaderMap) {
        let configured = self.headers.0.iter().map(|it| (it.name.clone(), it.value.clone()));
        if configured.len() > 0 {
            fields.extend(HeaderMap::from_iter(configured));
        }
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
        let fields = b"Max-Forwards: 0\r\nConnection: close\r\n";
        let request = self.head(format_args!("OPTIONS * HTTP/1.1\r\nHost: {host}"), fields, None);
        self.exchange(stream, &request).await.map(drop)
    }

    pub fn failure(&self, cause: Cause, detail: impl Display) -> Failure {
        Failure::new(self.hop.clone(), Phase::Answer, cause, detail)
    }

    pub fn broken(&self, error: &io::Error) -> Failure {
        Connector::failure(&self.hop, Phase::Answer, error)
    }
}
