//! Works out a pod's proxy address, its `NO_PROXY` and its CAs from this node.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use pem::{EncodeConfig, LineEnding, Pem};
use serde_json::{Value, json};

use crate::command::{Error, Sources, block_on, warn};
use crate::config::{self, Config, Needs};
use crate::discover::{self, Learned};
use crate::gateway;
use crate::net::tls::files::parse_certificates;
use crate::node::files::Files;
use crate::node::overruled::built_in_list;
use crate::node::paths::PODS_ADDRESS;
use crate::node::trust_store;
use crate::route::{Hosts, Pattern};
use crate::setup::{DirectEntries, within_limit};
use crate::text::listed;

/// The variable through which the kubelet gives a pod its node's address.
const NODE_IP: &str = "PROXY_NODE_IP";
/// Where a pod mounts the CAs. `policy_ca.yaml` has the same path.
const CA_FILE: &str = "/etc/firsthop-ca/ca-bundle.crt";

pub struct PodSettings {
    pub variables: Vec<(String, String)>,
    /// Whether the variables refer to [`NODE_IP`], which only a container's `env` can do.
    pub needs_node_ip: bool,
    /// `None` on a node that trusts only the public CAs, as an image does by itself.
    pub authorities: Option<Authorities>,
}

/// Both are PEM, with nothing but certificates.
pub struct Authorities {
    /// Those that an administrator has added to the node.
    pub added: String,
    /// All that the node trusts.
    pub bundle: String,
}

impl PodSettings {
    pub fn find(sources: &Sources) -> Result<Self, Error> {
        let environment = sources.environment.clone().without_proxies();
        let mut config = Config::load(&sources.flags, &environment, Needs::Settings)?;
        let listeners = config.listen.iter().filter(|it| it.pods && it.address.port() != 0);
        let address = listeners.map(|it| it.address).min_by_key(|it| it.ip() != PODS_ADDRESS);
        let address = address.ok_or_else(|| {
            config::Error::new(
                "no listener admits pods; run `firsthop setup --pods`, or give one `pods = true`",
            )
        })?;
        if !config.clients.is_empty() {
            warn("firsthop asks its clients for a login, which these variables do not hold");
        }
        // No route depends on a client certificate, whose key may be root's alone.
        config.upstreams.iter_mut().for_each(|upstream| upstream.client = None);
        let config = Arc::new(config);
        let learned = survey(&config)?;

        let networks = &learned.pod_networks;
        let is_ipv6 = !networks.is_empty() && networks.iter().all(|it| it.addr().is_ipv6());
        let url = match (address.ip(), address.port()) {
            (ip, _) if !ip.is_unspecified() => format!("http://{address}"),
            (IpAddr::V6(_), port) if is_ipv6 => format!("http://[$({NODE_IP})]:{port}"),
            (_, port) => format!("http://$({NODE_IP}):{port}"),
        };
        let mut files = Files::under(&config.root);
        let list = no_proxy(&DirectEntries::new(&config, &mut files), &learned);
        let mut variables = config::client_variables(&url);
        for (_, value) in variables.iter_mut().filter(|it| it.0.eq_ignore_ascii_case("NO_PROXY")) {
            value.clone_from(&list);
        }
        let authorities = Authorities::read(&mut files);
        if authorities.is_some() {
            variables.extend(
                trust_store::variables_for(CA_FILE)
                    .map(|(name, value)| (name.into(), value.into())),
            );
        }
        Ok(Self { variables, needs_node_ip: address.ip().is_unspecified(), authorities })
    }

    /// A container's `env`, as it stands in a manifest.
    pub fn to_yaml(&self) -> String {
        let note = self.authorities.is_some().then(|| {
            format!("# Mount {CA_FILE} as `firsthop generate pod-policy --config-map` says.\n")
        });
        let entries: String = self.env().iter().map(|entry| format!("  - {entry}\n")).collect();
        format!("{}env:\n{entries}", note.unwrap_or_default())
    }

    /// The entries of a container's `env`.
    pub fn env(&self) -> Vec<Value> {
        let field = json!({"fieldRef": {"fieldPath": "status.hostIP"}});
        let node_ip = self.needs_node_ip.then(|| json!({"name": NODE_IP, "valueFrom": field}));
        let plain =
            self.variables.iter().map(|(name, value)| json!({"name": name, "value": value}));
        node_ip.into_iter().chain(plain).collect()
    }
}

fn survey(config: &Arc<Config>) -> Result<Learned, Error> {
    let (learned, sources) = block_on(async {
        Ok(discover::survey_in_full(config, gateway::connector(config)?).await)
    })?;
    if let Some(lagging) = sources.iter().find(|source| !source.in_step) {
        let (source, detail) = (&lagging.source, &lagging.detail);
        warn(format_args!("NO_PROXY may lack part of the cluster: {source}: {detail}"));
    } else if learned.pod_networks.is_empty() {
        warn("no cluster was found, so NO_PROXY may lack its networks; run this as root on a node");
    }
    Ok(learned)
}

/// firsthop dials nothing direct for a pod, so the list has all that firsthop would send direct.
fn no_proxy(direct: &DirectEntries<'_>, learned: &Learned) -> String {
    let (mut networks, mut others) = (Vec::new(), BTreeSet::new());
    for rule in &learned.rules {
        match &rule.pattern {
            Pattern { hosts: Hosts::Net(net), port: None } => networks.push(*net),
            // The many names of Nodes have a port, and so are the first to be cut.
            pattern => _ = others.insert((pattern.port, pattern.clone())),
        }
    }
    let networks = IpNet::aggregate(&networks).into_iter().map(|net| Hosts::Net(net).into());
    let discovered = networks.chain(others.into_iter().map(|(_, pattern)| pattern));
    let discovered = discovered.filter_map(|pattern| direct.entries(&pattern)).flatten();
    let (bypass, left_out) = direct.bypass();

    let (built_in, mut seen) = (built_in_list(), BTreeSet::new());
    let all = built_in.split(',').map(String::from).chain(direct.cluster()).chain(bypass);
    let (entries, cut) =
        within_limit(all.chain(discovered).filter(|it| seen.insert(it.clone())).collect());
    let missing: Vec<_> = left_out.iter().map(ToString::to_string).chain(cut).collect();
    if !missing.is_empty() {
        warn(format_args!("pods will be refused what NO_PROXY cannot hold: {}", listed(missing)));
    }
    entries.join(",")
}

impl Authorities {
    fn read(files: &mut Files) -> Option<Self> {
        let mut added = certificates(&trust_store::added_authorities(files));
        let system = trust_store::bundle(files).and_then(|path| files.text(path));
        let mut bundle = system.map_or_else(|| added.clone(), |text| certificates(&[text]));
        // An image under `--root` has setup's CAs before its bundle is rebuilt.
        bundle.extend(certificates(&trust_store::corporate(files)));
        // The system's tool passes over a file such as `old.crt.disabled`, and so must pods.
        added.retain(|it| bundle.contains(it));
        (!added.is_empty()).then(|| Self { added: to_pem(added), bundle: to_pem(bundle) })
    }
}

/// Each certificate of these files once. Whatever else they hold, such as a key, stays out.
fn certificates(texts: &[String]) -> BTreeSet<Vec<u8>> {
    let found = texts.iter().flat_map(|text| parse_certificates(text.as_bytes())).flatten();
    found.map(|certificate| certificate.to_vec()).collect()
}

fn to_pem(certificates: BTreeSet<Vec<u8>>) -> String {
    let style = EncodeConfig::new().set_line_ending(LineEnding::LF);
    let encode = |der| pem::encode_config(&Pem::new("CERTIFICATE", der), style);
    certificates.into_iter().map(encode).collect()
}
