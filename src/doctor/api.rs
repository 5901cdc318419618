//! The API server's certificate, against the address by which this node calls it.

use std::path::PathBuf;

use rustls::RootCertStore;

use super::certificate::{Chain, Flaw, roots_in, system_roots};
use super::finding::{Check, Finding, listed};
use super::node::{Node, cluster_domain};
use super::report::Notes;
use super::target::Targets;
use crate::config::{Config, Traffic};
use crate::failure::Hop;
use crate::gateway::{Question, Requester};
use crate::node::kubeconfig::Kubeconfig;
use crate::node::rancher::Role;
use crate::route::Action;
use crate::target::{Host, Target};
use crate::telemetry::Trail;

const KUBEADM: [&str; 2] = ["/etc/kubernetes/admin.conf", "/etc/kubernetes/kubelet.conf"];

/// An address at which something on this node expects the API.
pub struct Endpoint {
    pub target: Target,
    name: Host,
    /// `None` when the cluster's CA is not known.
    roots: Option<RootCertStore>,
    file: PathBuf,
    /// The cluster domain of this node's own server, if it runs one.
    domain: Option<String>,
}

pub fn endpoints(config: &Config, node: &mut Node) -> Vec<Endpoint> {
    let Node { files, installations, .. } = node;
    let given = config.discovery.kubeconfig.iter();
    let mut kubeconfigs: Vec<_> =
        given.flat_map(|it| files.at_real_path(it, Kubeconfig::read)).collect();
    let own =
        installations.iter().flat_map(|it| it.kubeconfigs()).chain(KUBEADM.map(PathBuf::from));
    kubeconfigs.extend(own.filter_map(|path| Kubeconfig::read(files, &path)));

    let server = installations.iter().find(|it| it.role == Role::Server);
    let domain = server.map(|it| cluster_domain(it).to_ascii_lowercase());
    let mut found = Vec::<Endpoint>::new();
    for Kubeconfig { file, server, credentials } in
        kubeconfigs.into_iter().filter(|it| it.server.tls)
    {
        if credentials.as_ref().is_ok_and(|it| it.skip_verification) {
            continue;
        }
        let roots = credentials
            .ok()
            .map(|it| it.authority.map_or_else(|| system_roots(None), |pem| roots_in(&pem)));
        found.push(Endpoint {
            target: server.target,
            name: server.name,
            roots,
            file,
            domain: domain.clone(),
        });
    }
    for installation in installations.iter() {
        let Some(setting) = installation.settings.last("server") else { continue };
        let Ok(Question { target, .. }) = setting.list.parse() else { continue };
        let authority = files.text(installation.data_dir().join("agent/server-ca.crt"));
        let (name, roots) = (target.host.clone(), authority.as_deref().map(roots_in));
        found.push(Endpoint {
            target,
            name,
            roots,
            file: setting.file.into(),
            domain: domain.clone(),
        });
    }
    let mut seen = std::collections::HashSet::new();
    found.retain(|it| seen.insert((it.target.clone(), it.name.clone())));
    found
}

impl Endpoint {
    pub async fn examine(&self, targets: &Targets<'_>, notes: &Notes) {
        let (Self { target, file, .. }, gateway) = (self, targets.gateway);
        let question = Question { target: target.clone(), traffic: Traffic::Tunnels, url: None };
        if let Some(barred) =
            targets.barring(Check::ApiConnection, &gateway.explain(&question).await)
        {
            return notes.add(barred);
        }
        let (file, mut trail) = (file.display(), Trail::default());
        let shown = async {
            let stream = gateway.open(target, Requester::LOCAL, &mut trail).await?;
            let hop = Hop::Origin(target.clone());
            Chain::fetch(stream, &self.name, &hop, gateway.config.timeouts.tls).await
        };
        let chain = match shown.await {
            Ok((chain, _)) => chain,
            Err(failure) => {
                let fix = match trail.route {
                    Some(Action::Direct) => {
                        "start the API server, or correct its address there".into()
                    }
                    _ => format!("if it is inside your network, add {} to `bypass`", target.host),
                };
                let message =
                    format!("the API server that {file} names is out of reach: {failure}");
                return notes.add(Check::ApiConnection.error(message, fix));
            }
        };
        let way =
            trail.upstream.map_or("directly".into(), |upstream| format!("through {upstream}"));
        notes.add(
            Check::ApiConnection
                .ok(format_args!("the API server at {target} ({file}) answers {way}")),
        );
        notes.add(self.certificate(&chain));
        notes.extend(self.domain(&chain));
    }

    fn certificate(&self, chain: &Chain) -> Finding {
        let Self { target, name, file, .. } = self;
        let (subject, file) =
            (format!("the certificate of the API server at {target}"), file.display());
        let renew = "restart k3s or RKE2, which renews it; or run `kubeadm certs renew apiserver`";
        let Some(flaw) = chain.flaw(name, self.roots.as_ref()) else {
            return match chain.expires_soon() {
                true => Check::ApiCertificate.warning(format_args!("{subject} {chain}"), renew),
                false => Check::ApiCertificate.ok(format_args!("{subject} names {name}, {chain}")),
            };
        };
        let fix = match flaw {
            Flaw::Expired => renew.to_owned(),
            Flaw::NotYetValid => "set this host's clock".to_owned(),
            Flaw::Untrusted => format!(
                "if that CA is a proxy's, add {} to `bypass`; if it is the cluster's, renew {file}",
                target.host
            ),
            Flaw::OtherName => format!(
                "use one of those in {file}; or add {name} to the servers' tls-san (kubeadm: certSANs)"
            ),
        };
        Check::ApiCertificate.error(format_args!("{subject} {}", chain.describe(flaw, name)), fix)
    }

    /// A server puts its cluster domain in its certificate, which is all that others can see of it.
    fn domain(&self, chain: &Chain) -> Option<Finding> {
        let (own, target) = (self.domain.as_deref()?, &self.target);
        let names = chain.names.iter();
        let theirs: Vec<_> =
            names.filter_map(|it| it.strip_prefix("kubernetes.default.svc.")).collect();
        theirs.first()?;
        Some(match theirs.contains(&own) {
            true => {
                Check::ClusterDomain.ok(format_args!("this server and {target} agree on {own}"))
            }
            false => Check::ClusterDomain.error(
                format_args!(
                    "this server's cluster-domain is {own}, but {target} has {}",
                    listed(theirs)
                ),
                "give every server the same cluster-domain, and restart those that change",
            ),
        })
    }
}
