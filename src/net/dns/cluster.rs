//! The cluster's own name server, which a node's resolver does not ask, and the names that are put
//! to it.

use std::net::IpAddr;
use std::time::Duration;

use futures_util::FutureExt as _;
use futures_util::future::select_ok;
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{self, RData, RecordType};
use tokio::time::timeout;

use super::exchange::exchange;
use super::host_files::HostFiles;
use super::presume::is_service;
use super::suffix::has_public_suffix;
use crate::sys::lookup::Outcome;
use crate::target::Name;

const PORT: u16 = 53;
const TIMEOUT: Duration = Duration::from_secs(2);

/// Last labels that are reserved, or that sites use for their own hosts. Like a public suffix, none
/// is taken for a namespace, or `registry.corp` would fail whenever the cluster's DNS is down, as
/// it is until its image has been pulled.
const SITE_SUFFIXES: [&str; 9] =
    ["corp", "example", "home", "internal", "intranet", "invalid", "lan", "local", "localdomain"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterDns {
    /// At least one.
    pub servers: Vec<IpAddr>,
    pub domain: Name,
}

/// What the cluster's DNS is asked about a name.
#[derive(Debug, PartialEq, Eq)]
pub enum Question {
    /// For the addresses of this full name, which nobody else can have.
    Own(String),
    /// For the addresses of this full name, though the name may be the site's instead. It reads as
    /// `service.namespace`, or lies in the cluster's domain but outside `svc` and `pod`.
    Perhaps(String),
    /// Whether this address has a name in the cluster. If so, it is the answer.
    Reverse(IpAddr),
}

/// The name whose lookup asks whether `address` is a Service's, or that of a pod behind one.
pub fn reverse_name(address: IpAddr) -> Option<Name> {
    rr::Name::from(address).to_ascii().parse().ok()
}

impl ClusterDns {
    /// `None` for a name that is no business of the cluster's.
    pub fn question(&self, name: &Name, files: &HostFiles) -> Option<Question> {
        let (text, domain) = (name.as_str(), self.domain.as_str());
        let (first, last) = text.rsplit_once('.')?;
        if let Some(inner) = text.strip_suffix(domain).and_then(|it| it.strip_suffix('.')) {
            let is_own = inner.ends_with(".svc") || inner.ends_with(".pod");
            Some(if is_own { Question::Own(text.into()) } else { Question::Perhaps(text.into()) })
        } else if last == "svc" {
            Some(Question::Own(format!("{text}.{domain}")))
        } else if last == "arpa" {
            let network = rr::Name::from_ascii(format!("{text}.")).ok()?.parse_arpa_name().ok()?;
            Some(Question::Reverse(network.addr()))
        } else {
            let may_be_namespace = !has_public_suffix(name) && !SITE_SUFFIXES.contains(&last);
            let is_short = (may_be_namespace && !first.contains('.')) || is_service(name, files);
            is_short.then(|| Question::Perhaps(format!("{text}.svc.{domain}")))
        }
    }

    /// The outcomes for IPv4 and IPv6.
    pub async fn answer(&self, question: &Question) -> [Outcome; 2] {
        match question {
            Question::Own(name) | Question::Perhaps(name) => {
                // A name that its completion has made too long cannot exist.
                let Ok(name) = rr::Name::from_ascii(format!("{name}.")) else {
                    return [Outcome::NoSuchName, Outcome::NoSuchName];
                };
                let ask = async |kind| match self.records(name.clone(), kind).await {
                    Some(records) => records
                        .iter()
                        .filter_map(RData::ip_addr)
                        .map(|it| it.to_canonical())
                        .collect(),
                    None => Outcome::NoAnswer,
                };
                tokio::join!(ask(RecordType::A), ask(RecordType::AAAA)).into()
            }
            &Question::Reverse(address) => {
                let Some(records) = self.records(address.into(), RecordType::PTR).await else {
                    return [Outcome::NoAnswer, Outcome::NoAnswer];
                };
                let services = format!(".svc.{}.", self.domain);
                let is_ours = |it: &RData| matches!(it, RData::PTR(to) if to.0.to_ascii().ends_with(&services));
                let found = records.iter().any(is_ours).then_some(address);
                let of_family =
                    |is_ipv4| found.into_iter().filter(|it| it.is_ipv4() == is_ipv4).collect();
                [true, false].map(of_family)
            }
        }
    }

    /// What the first server that can tell has of this `kind`, which may be nothing.
    async fn records(&self, name: rr::Name, kind: RecordType) -> Option<Vec<RData>> {
        let mut query = Message::new(0, MessageType::Query, OpCode::Query);
        // An ExternalName Service is an alias, which the server is to follow.
        query.metadata.recursion_desired = true;
        let query = &*query.add_query(Query::query(name, kind));
        let ask = |&server: &IpAddr| {
            let records = async move {
                let response = exchange((server, PORT).into(), query).await.map_err(drop)?;
                match response.metadata.response_code {
                    ResponseCode::NoError | ResponseCode::NXDomain => Ok(response.answers),
                    _ => Err(()),
                }
            };
            records.boxed()
        };
        let (records, _) =
            timeout(TIMEOUT, select_ok(self.servers.iter().map(ask))).await.ok()?.ok()?;
        Some(records.into_iter().map(|record| record.data).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::Question::*;
    use super::*;

    #[test]
    fn only_what_may_be_the_clusters_is_put_to_it() {
        let cluster = ClusterDns { servers: Vec::new(), domain: "k8s.acme.com".parse().unwrap() };
        let ask = |name: &Name| cluster.question(name, &HostFiles::default());
        let web = || "web.default.svc.k8s.acme.com".to_owned();
        for (name, question) in [
            ("web.default.svc.k8s.acme.com", Some(Own(web()))),
            ("web.default.svc", Some(Own(web()))),
            ("web.default", Some(Perhaps(web()))),
            ("api.k8s.acme.com", Some(Perhaps("api.k8s.acme.com".into()))),
            ("notk8s.acme.com", None),
            ("docker.io", None),
            ("registry.corp", None),
            ("a.b.default", None),
            ("web", None),
        ] {
            assert_eq!(ask(&name.parse().unwrap()), question, "{name}");
        }
        for address in ["10.1.2.3", "fd00::1:2"].map(|it| it.parse().unwrap()) {
            assert_eq!(ask(&reverse_name(address).unwrap()), Some(Reverse(address)));
        }
    }
}
