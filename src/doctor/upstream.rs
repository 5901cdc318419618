//! An upstream, step by step: name, connection, scheme, certificate, answer and credentials.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Instant;

use super::certificate::{Chain, Flaw, system_roots};
use super::finding::{Check, Finding, listed, millis};
use super::node::Choice;
use super::probe::{PROBE, Probe};
use super::report::Notes;
use crate::config::{self, Auth, Config, Credentials, ProxyScheme, ProxyUrl, Secret, Traffic};
use crate::discover::Learned;
use crate::failure::{Cause, Failure, Hop};
use crate::gateway::{Gateway, Next, Question};
use crate::net::{Dialer, Stream};
use crate::target::{Host, Target};

pub struct Subject {
    pub url: ProxyUrl,
    pub settings: config::Upstream,
    /// Whether a service talks to it by itself, and so without firsthop's settings.
    pub is_services: bool,
}

impl Subject {
    pub fn configured(settings: &config::Upstream) -> Option<Self> {
        Some(Self { url: settings.url.clone()?, settings: settings.clone(), is_services: false })
    }

    pub fn of_service(choice: &Choice<'_>) -> Option<Self> {
        let (url, credentials) = choice.url().ok()?;
        let settings = config::Upstream {
            url: Some(url.clone()),
            origin: format!("{choice} in {}", choice.file()),
            use_for: match choice.name.eq_ignore_ascii_case("HTTP_PROXY") {
                true => Traffic::Requests,
                false => Traffic::Tunnels,
            },
            // Go knows no other scheme.
            credentials: Credentials { auth: Auth::Basic, ..credentials },
            ..config::Upstream::default()
        };
        Some(Self { url, settings, is_services: true })
    }

    /// The proxies that the PAC script names for a host on the internet, and no `[[upstream]]` does.
    pub async fn scripted(gateway: &Gateway, notes: &Notes) -> Vec<Self> {
        let (Some(pac), Ok(probe)) = (&gateway.config.pac, PROBE.parse::<Question>()) else {
            return Vec::new();
        };
        let explanation = gateway.explain(&probe).await;
        notes.extend(match (&explanation.pac_error, &explanation.pac) {
            (Some(error), _) => Some(Check::UpstreamPac.error(error, "mend the script, or `pac`")),
            (_, Some(answer)) => Some(
                Check::UpstreamPac.ok(format_args!("for {PROBE} the PAC script says \"{answer}\"")),
            ),
            _ => None,
        });
        let urls = explanation.upstreams.iter().filter(|label| *label != "direct");
        let is_entry =
            |url: &ProxyUrl| gateway.config.upstreams.iter().any(|it| it.url.as_ref() == Some(url));
        let urls = urls.flat_map(|label| ProxyUrl::parse(label)).filter(|(url, _)| !is_entry(url));
        let settings = urls.map(|(url, _)| config::Upstream {
            url: Some(url),
            origin: "the PAC script".into(),
            credentials: pac.credentials.clone(),
            ca_file: pac.ca_file.clone(),
            ..config::Upstream::default()
        });
        settings.filter_map(|settings| Self::configured(&settings)).collect()
    }

    /// Where its login is set.
    pub fn login_place(&self) -> &str {
        if self.is_scripted() { "[pac_credentials]" } else { &self.settings.origin }
    }

    fn is_scripted(&self) -> bool {
        !self.is_services && !self.settings.is_configured
    }

    /// Says whether more requests are safe for the account. It logs in at most once.
    pub async fn examine(&self, config: &Config, notes: &Notes) -> bool {
        let Self { url, settings, .. } = self;
        let origin = &settings.origin;
        let alone = Config { upstreams: vec![settings.clone()], pac: None, ..config.clone() };
        let gateway = match Gateway::detached(&Arc::new(alone), Learned::default()) {
            Ok(gateway) => gateway,
            Err(why) => {
                notes.add(
                    Check::UpstreamSettings.error(why, "mend that file, or run doctor as root"),
                );
                return true;
            }
        };
        let Some((_, Next::Proxy(upstream))) = gateway.upstreams.first() else { return true };
        notes.add(Check::UpstreamSettings.ok(format_args!("{url} is named by {origin}")));
        let hop = Hop::Upstream(url.address.clone());
        let Some(stream) = self.reach(gateway.dialer(), &hop, notes).await else { return true };
        if let Some(unreadable) = self.unreadable_password() {
            notes.add(unreadable);
            return false;
        }

        let name = settings.server_name.as_ref().unwrap_or(&url.address.host);
        // A proxy that serves one connection at a time must not wait on this one.
        let stream = (url.scheme == ProxyScheme::Https).then_some(stream);
        let chain = async {
            let shown = Chain::fetch(stream?, name, &hop, config.timeouts.tls).await;
            shown.ok().map(|(chain, _)| chain)
        };
        let (chain, probe) = tokio::join!(chain, Probe::send(upstream));
        let failure = probe.accepted.as_ref().err();
        let cause = failure.map(|failure| failure.cause);
        match (failure, cause) {
            (Some(failure), Some(Cause::WrongScheme)) => {
                notes.add(
                    Check::UpstreamScheme
                        .error(failure, format_args!("change the scheme at {origin}")),
                );
            }
            (Some(failure), Some(Cause::Certificate | Cause::Tls)) => {
                notes.add(self.refused_certificate(failure, chain.as_ref(), name));
            }
            (Some(failure), _) if !failure.is_verdict() => {
                let fix = format!("check that {origin} names a proxy's port, and ask its owners");
                notes.add(Check::UpstreamAnswer.error(failure, fix));
            }
            _ => {
                notes.add(self.scheme(chain.is_some()));
                notes.extend(chain.map(|chain| self.accepted_certificate(&chain)));
                notes.extend(probe.findings(self));
            }
        }
        cause != Some(Cause::Credentials)
    }

    async fn reach(&self, dialer: &Dialer, hop: &Hop, notes: &Notes) -> Option<Stream> {
        let (Target { host, port }, origin) = (&self.url.address, &self.settings.origin);
        let start = Instant::now();
        let addresses = match host {
            Host::Ip(address) => vec![*address],
            Host::Name(name) => {
                let fix = format!("check the name at {origin}, this host's DNS, and any VPN");
                let addresses = dialer.resolver.resolve(name, hop).await;
                let addresses =
                    addresses.map_err(|why| notes.add(Check::UpstreamName.error(why, fix))).ok()?;
                let (shown, took) = (listed(&addresses), millis(start.elapsed()));
                notes.add(Check::UpstreamName.ok(format_args!("{name} is {shown} ({took})")));
                addresses
            }
        };
        let start = Instant::now();
        let stream = dialer.connect(&addresses, *port, hop).await;
        notes.add(match &stream {
            Ok(_) => Check::UpstreamConnection.ok(format_args!(
                "{host}:{port} took the connection in {}",
                millis(start.elapsed())
            )),
            Err(failure) if failure.cause == Cause::Refused => Check::UpstreamConnection.error(
                failure,
                format_args!("check the port at {origin}, and that the proxy runs"),
            ),
            Err(failure) => Check::UpstreamConnection.error(
                failure,
                format_args!("check the address at {origin}, and the VPN and firewalls on the way"),
            ),
        });
        stream.ok()
    }

    fn unreadable_password(&self) -> Option<Finding> {
        let password @ Secret::File(path) = self.settings.credentials.password.as_ref()? else {
            return None;
        };
        let message = format!("{} was asked nothing: {}", self.url, password.read().err()?);
        Some(match File::open(path) {
            Err(why) if why.kind() == ErrorKind::PermissionDenied => {
                Check::UpstreamCredentials.warning(message, "run doctor as root")
            }
            _ => Check::UpstreamCredentials
                .error(message, "put the password there, alone on one line"),
        })
    }

    fn scheme(&self, has_tls: bool) -> Finding {
        let spoken = match self.url.scheme {
            ProxyScheme::Https if has_tls || !self.settings.allow_plaintext => "HTTP over TLS",
            ProxyScheme::Https => "plain HTTP, which allow_plaintext permits",
            ProxyScheme::Http => "plain HTTP",
            ProxyScheme::Socks5 => "SOCKS5",
        };
        Check::UpstreamScheme.ok(format_args!("{} speaks {spoken}", self.url.address))
    }

    fn accepted_certificate(&self, chain: &Chain) -> Finding {
        let message = format!("the certificate of {} {chain}", self.url.address);
        // A pin holds whatever the dates say.
        match chain.expires_soon() && self.settings.pin_sha256.is_none() {
            true => {
                Check::UpstreamCertificate.warning(message, "ask the proxy's owners to renew it")
            }
            false => Check::UpstreamCertificate.ok(message),
        }
    }

    fn refused_certificate(
        &self,
        failure: &Failure,
        chain: Option<&Chain>,
        name: &Host,
    ) -> Finding {
        let (address, origin) = (&self.url.address, &self.settings.origin);
        let entry = match self.is_scripted() {
            true => format!("add an [[upstream]] for {}, and there ", self.url),
            false => String::new(),
        };
        let unexplained = || {
            let place = if self.is_scripted() { String::new() } else { format!(" at {origin}") };
            Check::UpstreamCertificate
                .error(failure, format_args!("{entry}mend the TLS settings{place}"))
        };
        let Some(chain) = chain else { return unexplained() };
        let pin =
            format!("once its owners confirm it, set pin_sha256 = \"{}\"", chain.fingerprint());
        if let Some(pinned) = &self.settings.pin_sha256 {
            return match *pinned == chain.fingerprint() {
                true => unexplained(),
                false => {
                    Check::UpstreamCertificate.error(format_args!("{failure}; it {chain}"), pin)
                }
            };
        }
        let roots = system_roots(self.settings.ca_file.as_deref());
        let Some(flaw) = chain.flaw(name, Some(&roots)) else { return unexplained() };
        let fix = match flaw {
            Flaw::Expired | Flaw::NotYetValid => {
                "check this host's clock, then ask the proxy's owners to renew it".into()
            }
            Flaw::Untrusted if self.is_services => {
                "add that CA to this host's roots, or run `firsthop setup` with --upstream-ca"
                    .into()
            }
            Flaw::OtherName if self.is_services => format!("use a name that it has at {origin}"),
            Flaw::Untrusted => format!("{entry}give that CA's certificate as ca_file; or, {pin}"),
            Flaw::OtherName => format!("{entry}set server_name to a name that it has; or, {pin}"),
        };
        Check::UpstreamCertificate
            .error(format_args!("the certificate of {address} {}", chain.describe(flaw, name)), fix)
    }
}
