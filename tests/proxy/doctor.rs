//! `firsthop doctor`: each finding is provoked, and then left unprovoked.

mod cluster;
mod daemon;
mod image;
mod output;
mod services;
mod targets;
mod upstream;

use std::fmt::Display;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use crate::support::*;

const K3S_ENV: &str = "root/etc/systemd/system/k3s.service.env";
const K3S_CONFIG: &str = "root/etc/rancher/k3s/config.yaml";
const MANIFESTS: &str = "root/var/lib/rancher/k3s/server/manifests";
/// Goes to a scripted parent. As a URL it would be looked up, for the direct route.
const FAR: &str = "outside.example";
const DAY: i64 = 24 * 3600;

struct Report {
    findings: Vec<Value>,
}

impl Report {
    fn of(&self, id: &str) -> impl Iterator<Item = &Value> {
        self.findings.iter().filter(move |finding| finding["id"] == id)
    }

    /// Asserts that one finding has this severity and id, and each of `words`. Gives its text.
    #[track_caller]
    fn has(&self, severity: &str, id: &str, words: &[&str]) -> String {
        let text = |it: &Value| ["message", "fix"].map(|key| it[key].as_str().unwrap()).join("\n");
        let mut texts = self.of(id).filter(|it| it["severity"] == severity).map(text);
        let found = texts.find(|text| words.iter().all(|word| text.contains(word)));
        found.unwrap_or_else(|| {
            let all: Vec<_> = self.findings.iter().map(Value::to_string).collect();
            panic!("no {severity} {id} with {words:?} in:\n{}", all.join("\n"))
        })
    }

    #[track_caller]
    fn lacks(&self, id: &str) {
        assert_eq!(self.of(id).next(), None);
    }

    #[track_caller]
    fn is_healthy(&self) -> &Self {
        assert_eq!(self.findings.iter().find(|it| it["severity"] != "ok"), None);
        self
    }
}

/// A host with nothing on it.
fn host() -> Builder {
    Proxy::builder().file("root/etc/hostname", "").flag("--root", "root")
}

/// Discovery sends this machine's own subnets direct, so no test gives it a target.
fn discovering() -> Builder {
    host().without("--no-discovery")
}

/// A host with k3s, whose cluster is left unexamined.
fn k3s(arguments: &str, variables: impl Display) -> Builder {
    k3s_with(host(), arguments, variables)
}

/// Adds k3s as its installer leaves it. `arguments` are in the unit's syntax.
fn k3s_with(host: Builder, arguments: &str, variables: impl Display) -> Builder {
    let unit = format!(
        "[Service]\nEnvironmentFile=-/etc/systemd/system/k3s.service.env\n\
         ExecStart=/usr/local/bin/k3s \\\n    {arguments} \\\n\n"
    );
    host.file("root/etc/systemd/system/k3s.service", unit).file(K3S_ENV, variables.to_string())
}

fn docker(host: Builder, variables: impl Display) -> Builder {
    let unit = format!("[Service]\nExecStart=/usr/bin/dockerd\nEnvironment={variables}\n");
    host.file("root/lib/systemd/system/docker.service", unit)
}

/// Without the probe, which a host that has no upstream would send to the internet.
#[track_caller]
fn doctor(host: &Builder, targets: &[&str]) -> Report {
    probing(host, &[&["--no-probe"], targets].concat())
}

/// Also holds every report to the rules that all must keep.
#[track_caller]
fn probing(host: &Builder, targets: &[&str]) -> Report {
    let Finished { code, stdout, stderr } = host.run(&[&["doctor", "--json"], targets].concat());
    let report: Value = serde_json::from_str(&stdout).expect(&stderr);
    let findings = report["findings"].as_array().unwrap().clone();
    let has_error = findings.iter().any(|finding| finding["severity"] == "error");
    assert_eq!(code, Some(has_error.into()), "{stdout}");
    assert!(findings.iter().all(|it| it["severity"] == "ok" || it["fix"] != ""), "{stdout}");
    let printed = stdout + &stderr;
    assert!(!printed.contains("hunter2"), "{printed}");
    Report { findings }
}

/// A certificate for `names` that is valid for these seconds from now, and its CA as PEM.
fn dated(names: &[&str], [from, until]: [i64; 2]) -> (Identity, String) {
    let key = || rcgen::KeyPair::generate().unwrap();
    let mut ca = rcgen::CertificateParams::default();
    ca.distinguished_name.push(rcgen::DnType::CommonName, "Dated CA");
    ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let ca = rcgen::CertifiedIssuer::self_signed(ca, key()).unwrap();
    let names: Vec<_> = names.iter().map(ToString::to_string).collect();
    let mut params = rcgen::CertificateParams::new(names).unwrap();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let at = |offset| SystemTime::UNIX_EPOCH + Duration::from_secs(now.strict_add_signed(offset));
    (params.not_before, params.not_after) = (at(from).into(), at(until).into());
    let key = key();
    let certificate = params.signed_by(&key, &ca).unwrap().pem();
    (Identity { certificate, key: key.serialize_pem() }, ca.pem())
}

/// A TLS server that answers every request with `body`.
fn https(identity: &Identity, body: impl Fn(&Request) -> String + Send + Sync + 'static) -> Server {
    let config = identity.server();
    Server::scripted(move |wire| {
        let Ok(mut wire) = wire.tls_server(config.clone()) else { return };
        while let Some(request) = wire.request() {
            wire.respond("200 OK", &["Server: site"], body(&request));
        }
    })
}
