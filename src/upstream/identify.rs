//! Finds out what a proxy really speaks, so that a wrong scheme is named along with its fix.
//!
//! A proxy that gets the wrong protocol may close, say nothing or answer nonsense. Only asking it
//! in the others tells that apart from a fault. No probe carries a target or a secret.

use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::link::Link;
use crate::config::ProxyScheme;
use crate::failure::{Cause, Failure, Phase};
use crate::net::tls::{Connector, Trust};

const TIMEOUT: Duration = Duration::from_secs(2);
const REMEMBERED: Duration = Duration::from_secs(10);

/// What the last probes found, and when.
#[derive(Default)]
pub struct SpokenScheme(Mutex<Option<(Instant, Option<ProxyScheme>)>>);

impl SpokenScheme {
    /// The scheme that the proxy speaks in place of its URL's, if `failure` hints at one.
    pub async fn behind(&self, failure: &Failure, link: &Link) -> Option<ProxyScheme> {
        let is_suspect = match failure.cause {
            Cause::Reset | Cause::Protocol | Cause::Denied(StatusCode::BAD_REQUEST) => true,
            Cause::Timeout => failure.phase == Phase::Tls,
            _ => false,
        };
        if !is_suspect || failure.hop != link.hop {
            return None;
        }
        let mut last = self.0.lock().await;
        if last.is_none_or(|(at, _)| at.elapsed() > REMEMBERED) {
            *last = Some((Instant::now(), identify(link).await));
        }
        last.and_then(|(_, scheme)| scheme).filter(|&scheme| scheme != link.url.scheme)
    }
}

/// The failure of a proxy that speaks another scheme than its URL's.
pub fn mismatch(link: &Link, spoken: ProxyScheme) -> Failure {
    let words = |scheme| match scheme {
        ProxyScheme::Http => "plain HTTP",
        ProxyScheme::Https => "TLS",
        ProxyScheme::Socks5 => "SOCKS5",
    };
    let phase = if link.url.scheme == ProxyScheme::Https { Phase::Tls } else { Phase::Answer };
    let (fix, spoken, written) = (spoken.name(), words(spoken), words(link.url.scheme));
    let detail = format!("speaks {spoken}, not {written}; write {fix}://");
    Failure::new(link.hop.clone(), phase, Cause::WrongScheme, detail)
}

async fn identify(link: &Link) -> Option<ProxyScheme> {
    // TLS comes first, as many TLS servers refuse plain HTTP in plain HTTP.
    let schemes = [ProxyScheme::Https, ProxyScheme::Http, ProxyScheme::Socks5];
    let answers = join_all(schemes.map(|scheme| timeout(TIMEOUT, speaks(link, scheme)))).await;
    schemes.into_iter().zip(answers).find_map(|(scheme, speaks)| speaks.ok()?.then_some(scheme))
}

async fn speaks(link: &Link, scheme: ProxyScheme) -> bool {
    let Ok(mut stream) = link.dial().await else { return false };
    match scheme {
        ProxyScheme::Socks5 => {
            // Version 5 and two methods: no login, and a password.
            stream.send(&[5, 2, 0, 2]).await.is_ok()
                && stream.fill().await.is_ok()
                && stream.ahead().starts_with(&[5])
        }
        // Where TLS was asked for, a request in plain text is the last resort.
        ProxyScheme::Http if link.url.scheme == ProxyScheme::Https => {
            let refusal = timeout(TIMEOUT / 2, link.exchange(&mut stream, b"\x16\x03\x01\r\n\r\n"));
            let answers_ping = async { link.ping(&mut link.dial().await?).await };
            matches!(refusal.await, Ok(Ok(_))) || answers_ping.await.is_ok()
        }
        ProxyScheme::Http => link.ping(&mut stream).await.is_ok(),
        ProxyScheme::Https => {
            // No certificate has this pin: to be shown one is proof enough.
            let Ok(tls) = Connector::new(Trust::Pin(String::new()), None) else { return false };
            let handshake = tls.connect(stream, &link.url.address.host, &link.hop, TIMEOUT).await;
            handshake.is_err_and(|failure| matches!(failure.cause, Cause::Certificate | Cause::Tls))
        }
    }
}
