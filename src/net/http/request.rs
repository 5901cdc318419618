//! A plain request on its way out, which may have to be offered to more than one connection.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, EXPECT, HOST, IF_MATCH, TRANSFER_ENCODING,
    USER_AGENT, VIA,
};
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderValue, Uri};
use hyper::body::{Body, Incoming};
use tokio::sync::Notify;

use super::body::{SharedBody, Upload};
use super::client::OWN_AGENT;
use super::idle::IdlePool;
use crate::target::Target;

/// How long a body waits for a `100 Continue` from a next hop that may never send one.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Request {
    pub target: Target,
    /// Whether its URI is `https://`.
    pub is_secure: bool,
    /// Whether firsthop made it itself, and so may quote its response.
    pub is_own: bool,
    /// With an absolute URI, and no hop-by-hop fields.
    pub head: Parts,
    /// The `Host` that the client sent, if that differs from the URI's.
    pub client_host: Option<HeaderValue>,
    body: Option<SharedBody>,
    /// Where its client's connections are kept, if they must serve nobody else.
    pub(super) private: Option<Arc<IdlePool>>,
}

impl Request {
    /// `private` lives as long as the client's connection. It is set by the first request that logs
    /// in to an origin by NTLM or Negotiate, since the origin then trusts the whole connection.
    pub fn new(
        target: Target,
        is_secure: bool,
        head: Parts,
        body: Incoming,
        private: &OnceLock<Arc<IdlePool>>,
    ) -> Self {
        if head.headers.get_all(AUTHORIZATION).iter().any(logs_in_connection) {
            private.get_or_init(IdlePool::private);
        }
        let body = (!body.is_end_stream()).then(|| SharedBody::new(body));
        let private = private.get().cloned();
        Self { target, is_secure, is_own: false, head, client_host: None, body, private }
    }

    /// A request of firsthop's own.
    pub fn bodiless(target: Target, is_secure: bool, mut head: Parts) -> Self {
        head.headers.entry(USER_AGENT).or_insert(OWN_AGENT);
        Self { target, is_secure, is_own: true, head, client_host: None, body: None, private: None }
    }

    /// The request as its client would have sent it with no proxy, if that is another.
    pub fn without_proxy(&self) -> Option<Box<Self>> {
        let host = self.client_host.clone()?;
        let mut request = Box::new(self.clone());
        request.head.headers.insert(HOST, host);
        Some(request)
    }

    /// Only an HTTP proxy can fetch such a URI for its client.
    pub fn is_ftp(&self) -> bool {
        self.head.uri.scheme_str() == Some("ftp")
    }

    /// How many pieces of the body have been sent.
    pub fn progress(&self) -> u64 {
        self.body.as_ref().map_or(0, SharedBody::frames)
    }

    /// Whether it may be sent again after a next hop may have seen it (RFC 9110, 9.2.2).
    pub fn is_repeatable(&self) -> bool {
        self.head.method.is_idempotent() && self.body.as_ref().is_none_or(SharedBody::is_whole)
    }

    pub fn has_body(&self) -> bool {
        self.body.is_some()
    }

    /// Prepares for a challenge, and says whether the request can be sent in full any number of times.
    pub fn keep_body(&self) -> bool {
        self.body.as_ref().is_none_or(|it| it.keep() && !self.head.headers.contains_key(EXPECT))
    }

    /// Stops the last attempt from sending more of the body, and says whether another can send it all.
    pub fn withdraw_body(&self) -> bool {
        self.body.as_ref().is_none_or(|body| {
            drop(body.rewind());
            body.is_whole()
        })
    }

    /// A request that draws the proxy's challenge in this one's place, and is harmless if it draws
    /// none. It is no HEAD, as some proxies answer that with a body.
    pub fn auth_probe(&self) -> http::Request<Upload> {
        let mut probe = http::Request::new(Upload::default());
        let mut root = self.head.uri.clone().into_parts();
        root.path_and_query = Some(PathAndQuery::from_static("/"));
        *probe.uri_mut() = Uri::from_parts(root).unwrap_or_default();
        for name in [HOST, USER_AGENT, VIA] {
            for value in self.head.headers.get_all(&name) {
                probe.headers_mut().append(&name, value.clone());
            }
        }
        probe.headers_mut().entry(USER_AGENT).or_insert(OWN_AGENT);
        probe.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("only-if-cached"));
        probe
    }

    /// The request without its body, for a proxy that has just challenged that very head. Should it
    /// pass this time, one field tells the proxy not to send it on, and one the origin not to act.
    pub fn bodiless_copy(&self) -> http::Request<Upload> {
        let mut message = self.for_proxy().map(|_| Upload::default());
        let fields = message.headers_mut();
        fields.remove(EXPECT);
        fields.remove(TRANSFER_ENCODING);
        fields.insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
        fields.insert(CACHE_CONTROL, HeaderValue::from_static("only-if-cached"));
        fields.insert(IF_MATCH, HeaderValue::from_static("\"firsthop-never\""));
        message
    }

    pub fn for_proxy(&self) -> http::Request<Upload> {
        let upload = self.body.as_ref().map(SharedBody::rewind).unwrap_or_default();
        let mut message = http::Request::from_parts(self.head.clone(), upload);
        // hyper tells the client to continue when its body is first read, so that has to wait.
        if self.body.is_some() && self.head.headers.contains_key(EXPECT) {
            let continued = Arc::new(Notify::new());
            let notify = continued.clone();
            hyper::ext::on_informational(&mut message, move |interim| {
                if interim.status() == 100 {
                    notify.notify_one();
                }
            });
            message.body_mut().go_ahead = Some(Box::pin(async move {
                _ = tokio::time::timeout(CONTINUE_TIMEOUT, continued.notified()).await;
            }));
        }
        message
    }

    pub fn for_origin(&self) -> http::Request<Upload> {
        let mut message = self.for_proxy();
        *message.uri_mut() =
            self.head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        message
    }
}

fn logs_in_connection(authorization: &HeaderValue) -> bool {
    let scheme = authorization.as_bytes().split(u8::is_ascii_whitespace).next().unwrap_or_default();
    ["NTLM", "Negotiate", "Kerberos"].iter().any(|it| scheme.eq_ignore_ascii_case(it.as_bytes()))
}
