//! Finds out what a proxy really speaks, so that a wrong scheme is named along with its fix.
//!
//! A proxy that gets the wrong protocol may close, say nothing or answer nonsense. Only asking it
//! in the others tells that apart from a fault. No probe carries a target or a secret.

use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::Upstream;
use crate::config::ProxyScheme;
use crate::failure::{Cause, Failure, Phase};
use crate::net::Stream;
use crate::net::tls::{Connector, Trust};

const TIMEOUT: Duration = Duration::from_secs(2);
const REMEMBERED: Duration = Duration::from_secs(10);

/// What the last probes found, and when.
#[derive(Default)]
pub(super) struct Identified(Mutex<Option<(Instant, Option<ProxyScheme>)>>);

impl Upstream {
    /// Replaces `failure` with the wrong scheme that is behind it, if one is.
    pub(super) async fn explain(&self, failure: Failure) -> Failure {
        // After a good TLS handshake the scheme is right, and a bad one was explained on the spot.
        if self.tls.is_some() {
            return failure;
        }
        self.other_scheme(&failure).await.map_or(failure, |scheme| self.mismatch(scheme))
    }

    /// The scheme that the proxy speaks in place of its own, if `failure` hints at one.
    pub(super) async fn other_scheme(&self, failure: &Failure) -> Option<ProxyScheme> {
        let is_suspect = match failure.cause {
            Cause::Reset | Cause::Protocol | Cause::Denied(StatusCode::BAD_REQUEST) => true,
            Cause::Timeout => failure.phase == Phase::Tls,
            _ => false,
        };
        if !is_suspect || failure.hop != self.hop {
            return None;
        }
        let mut last = self.identified.0.lock().await;
        if last.is_none_or(|(at, _)| at.elapsed() > REMEMBERED) {
            *last = Some((Instant::now(), self.identify().await));
        }
        last.and_then(|(_, scheme)| scheme).filter(|&scheme| scheme != self.url.scheme)
    }

    pub(super) fn mismatch(&self, spoken: ProxyScheme) -> Failure {
        let words = |scheme| match scheme {
            ProxyScheme::Http => ("plain HTTP", "http"),
            ProxyScheme::Https => ("TLS", "https"),
            ProxyScheme::Socks5 => ("SOCKS5", "socks5"),
        };
        let ((spoken, scheme), (written, _)) = (words(spoken), words(self.url.scheme));
        let phase = if self.tls.is_some() { Phase::Tls } else { Phase::Answer };
        let detail = format!("speaks {spoken}, not {written}; write {scheme}://");
        Failure::new(self.hop.clone(), phase, Cause::WrongScheme, detail)
    }

    async fn identify(&self) -> Option<ProxyScheme> {
        // TLS comes first, as many TLS servers refuse plain HTTP in plain HTTP.
        let schemes = [ProxyScheme::Https, ProxyScheme::Http, ProxyScheme::Socks5];
        let answers = join_all(schemes.map(|scheme| timeout(TIMEOUT, self.speaks(scheme)))).await;
        schemes.into_iter().zip(answers).find_map(|(scheme, speaks)| speaks.ok()?.then_some(scheme))
    }

    async fn speaks(&self, scheme: ProxyScheme) -> bool {
        let Ok(mut stream) = self.dial().await else { return false };
        match scheme {
            ProxyScheme::Socks5 => self.wants_socks_login(&mut stream).await.is_ok(),
            // Where TLS was asked for, a request in plain text is the last resort.
            ProxyScheme::Http if self.tls.is_some() => {
                let nonsense = stream.send(b"\x16\x03\x01\r\n\r\n").await;
                let answers_ping = async { self.ping(&mut self.dial().await?).await };
                let refusal = timeout(TIMEOUT / 2, self.reply(&mut stream));
                (nonsense.is_ok() && matches!(refusal.await, Ok(Ok(_))))
                    || answers_ping.await.is_ok()
            }
            ProxyScheme::Http => self.ping(&mut stream).await.is_ok(),
            ProxyScheme::Https => {
                // No certificate has this pin: to be shown one is proof enough.
                let Ok(tls) = Connector::new(Trust::Pin(String::new()), None) else { return false };
                let handshake =
                    tls.connect(stream, &self.url.address.host, &self.hop, TIMEOUT).await;
                handshake
                    .is_err_and(|failure| matches!(failure.cause, Cause::Certificate | Cause::Tls))
            }
        }
    }

    /// Sends a request that an HTTP proxy answers itself, with whatever status.
    pub(super) async fn ping(&self, stream: &mut Stream) -> Result<(), Failure> {
        let host = &self.url.address;
        let request = format!(
            "OPTIONS * HTTP/1.1\r\nHost: {host}\r\nMax-Forwards: 0\r\nConnection: close\r\n\r\n"
        );
        stream.send(request.as_bytes()).await.map_err(|error| self.broken(&error))?;
        self.reply(stream).await.map(drop)
    }
}
