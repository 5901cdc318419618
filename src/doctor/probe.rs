//! One CONNECT to an upstream, and what it shows of the login.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;

use super::finding::{Check, Finding, excerpt, listed, millis};
use super::upstream::Subject;
use crate::config::{Auth, ProxyScheme};
use crate::failure::{Cause, Failure};
use crate::target::Target;
use crate::upstream::Upstream;

/// What an upstream is asked for. It may refuse: it has checked the credentials by then.
pub const PROBE: &str = "example.com:443";

pub struct Probe {
    offered: Vec<String>,
    /// The scheme of the login, if one was needed.
    pub accepted: Result<Option<String>, Failure>,
    took: Duration,
}

impl Probe {
    pub async fn send(upstream: &Arc<Upstream>) -> Self {
        let (start, mut offered) = (Instant::now(), Vec::new());
        let accepted = async {
            let target =
                Target::parse(PROBE, None).map_err(|why| Failure::here(Cause::Malformed, why))?;
            let accepted = upstream.examine_login(&target).await.and_then(|report| {
                offered = report.offered;
                report.accepted
            });
            let is_garbled = |cause| {
                matches!(
                    cause,
                    Cause::Reset | Cause::Protocol | Cause::Denied(StatusCode::BAD_REQUEST)
                )
            };
            match accepted {
                // A client's tunnel goes on to find out whether the scheme is behind that.
                Err(failure) if offered.is_empty() && is_garbled(failure.cause) => {
                    upstream.tunnel(&target, &[]).await.and(Err(failure))
                }
                accepted => accepted,
            }
        };
        let accepted = accepted.await;
        Self { offered, accepted, took: start.elapsed() }
    }

    /// For an upstream that gave a proper answer.
    pub fn findings(&self, subject: &Subject) -> Vec<Finding> {
        let (url, place) = (&subject.url, subject.login_place());
        let schemes = (!self.offered.is_empty()).then(|| self.schemes(subject));
        let user = subject.settings.credentials.username.as_deref();
        let user = user.map_or("this host's ticket".into(), |user| format!("`{user}`"));
        let credentials = match &self.accepted {
            Err(failure) if failure.cause == Cause::Credentials => {
                let fix = format!("give the right user and password at {place}");
                let refusal =
                    self.is_usable(subject).then(|| Check::UpstreamCredentials.error(failure, fix));
                return schemes.into_iter().chain(refusal).collect();
            }
            _ if self.offered.is_empty() => format!("{url} asked for no login"),
            Ok(Some(scheme)) => format!("{url} accepted {user} by {scheme}"),
            _ => format!("{url} did not reject {user}"),
        };
        let answer = match &self.accepted {
            Ok(_) => format!("{url} opened a tunnel to {PROBE} in {}", millis(self.took)),
            Err(failure) => {
                format!("{failure}, which may be its policy; try a TARGET that you need")
            }
        };
        let rest = [Check::UpstreamCredentials.ok(credentials), Check::UpstreamAnswer.ok(answer)];
        schemes.into_iter().chain(rest).collect()
    }

    fn schemes(&self, subject: &Subject) -> Finding {
        let Subject { url, is_services, .. } = subject;
        let offers = format!("{url} offers {}", listed(self.offered.iter().map(|it| excerpt(it))));
        if self.accepted.is_ok() || self.is_usable(subject) {
            Check::UpstreamAuthSchemes.ok(offers)
        } else if *is_services {
            Check::UpstreamAuthSchemes.error(
                format_args!("{offers}, but Go programs log in only by Basic"),
                "run `firsthop setup`: firsthop speaks Negotiate, NTLM and Digest for them",
            )
        } else {
            Check::UpstreamAuthSchemes.error(
                format_args!("{offers}, and firsthop may use none of these"),
                format_args!("unset `auth` at {}; or ask the proxy's owners for Negotiate, NTLM, Digest or Basic", subject.login_place()),
            )
        }
    }

    fn is_usable(&self, subject: &Subject) -> bool {
        let allowed: &[_] = match subject.settings.credentials.auth {
            Auth::Auto => &["Negotiate", "NTLM", "Digest", "Basic"],
            Auth::Negotiate => &["Negotiate"],
            Auth::Ntlm => &["NTLM", "Negotiate"],
            Auth::Digest => &["Digest"],
            Auth::Basic => &["Basic"],
        };
        let is_allowed = |offer: &String| allowed.iter().any(|it| offer.eq_ignore_ascii_case(it));
        subject.url.scheme == ProxyScheme::Socks5
            || self.offered.is_empty()
            || self.offered.iter().any(is_allowed)
    }
}
