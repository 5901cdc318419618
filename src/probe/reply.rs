//! The answer to a request, and whether the server or a proxy wrote it.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};
use http_body_util::{BodyExt as _, Limited};
use hyper::body::Incoming;
use tokio::time::timeout;

use crate::net::http::marks::says;
use crate::target::without_secrets;
use crate::text::excerpt;

pub struct Reply {
    pub status: StatusCode,
    pub fields: HeaderMap,
    /// It is there only if it was asked for and came whole. It may hold anything, so never show it.
    pub body: Option<Bytes>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Author {
    Server,
    Proxy,
    /// A refusal that bears the marks of neither, on a connection that a proxy can write to.
    Unknown,
}

impl Reply {
    /// Reads a body of up to `max_body` bytes, or none if that is 0.
    pub(super) async fn read(
        response: Response<Incoming>,
        max_body: usize,
        limit: Duration,
    ) -> Self {
        let (head, body) = response.into_parts();
        let body = match max_body {
            0 => None,
            _ => timeout(limit, Limited::new(body, max_body).collect()).await.ok(),
        };
        let body = body.and_then(Result::ok).map(|body| body.to_bytes());
        Self { status: head.status, fields: head.headers, body }
    }

    pub fn field(&self, name: &str) -> Option<String> {
        Some(String::from_utf8_lossy(self.fields.get(name)?.as_bytes()).into_owned())
    }

    /// Whether it could be a block page. Those are for people to read, whereas an API refuses in
    /// JSON or XML, or says how to log in. Squid marks its own pages, so one that it only passes on
    /// is the server's.
    pub(super) fn may_be_block_page(&self) -> bool {
        let is_servers = self.fields.contains_key("www-authenticate")
            || self.fields.contains_key("docker-distribution-api-version")
            || ["json", "/xml"].iter().any(|kind| says(&self.fields, "content-type", kind))
            || says(&self.fields, "via", "squid");
        matches!(self.status.as_u16(), 401 | 403 | 451) && !is_servers
    }

    /// Whether the same server seems to have given both.
    pub fn resembles(&self, other: &Self) -> bool {
        // A proxy may add a `Server` of its own to an answer that has none.
        let servers = self.field("server").zip(other.field("server"));
        self.status == other.status && servers.is_none_or(|(one, other)| one == other)
    }
}

/// The status, and the fields that tell who gave it.
impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = [
            "Server",
            "Via",
            "Proxy-Status",
            "X-Squid-Error",
            "Location",
            "Content-Type",
            "Content-Length",
        ];
        let fields = names.into_iter().filter_map(|name| {
            let value = self.field(name)?;
            let value = if name == "Location" { without_secrets(&value) } else { value };
            Some(format!("{name}: {}", excerpt(&value)))
        });
        let fields: Vec<_> = fields.collect();
        self.status.fmt(f)?;
        if fields.is_empty() { Ok(()) } else { write!(f, " ({})", fields.join("; ")) }
    }
}
