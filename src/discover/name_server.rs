//! Finds the cluster's DNS among the facts.
//!
//! A node's files or a pod's `resolv.conf` usually state its address. Failing that it is the tenth
//! of the Service network, where k3s, RKE2 and kubeadm put it.

use std::net::IpAddr;

use super::trust;
use crate::net::dns::ClusterDns;
use crate::node::facts::Fact;
use crate::route::Provenance;
use crate::target::Host;

/// One of each family is the most that a cluster has use for.
const MAX_SERVERS: usize = 2;

pub fn find<'a>(
    known: impl Iterator<Item = (&'a Provenance, &'a Vec<Fact>)>,
) -> Option<ClusterDns> {
    let known = known.filter(|(from, _)| !matches!(from, Provenance::Node(_)));
    let facts = known.flat_map(|(from, facts)| facts.iter().map(move |fact| (from, fact)));
    let (mut stated, mut from_files, mut from_api) = (Vec::new(), Vec::new(), Vec::new());
    let (mut domain, mut is_pod) = (None, false);
    for (from, fact) in facts.filter(|(_, fact)| trust::objection(fact).is_none()) {
        let key: &str = match from {
            Provenance::Setting { key, .. } | Provenance::Other(key) => key,
            _ => "",
        };
        match (fact, key) {
            (Fact::Host(Host::Ip(server)), "clusterDNS" | "cluster-dns" | "nameserver") => {
                stated.push(*server);
            }
            (Fact::Host(_), "KUBERNETES_SERVICE_HOST") => is_pod = true,
            (Fact::Services(network), _) => match from {
                Provenance::Setting { .. } | Provenance::Default { .. } => {
                    from_files.extend(tenth(network));
                }
                _ if from.defines_services() => from_api.extend(tenth(network)),
                _ => {}
            },
            // What pods are given to search is the domain that their DNS serves.
            (Fact::Domain(name), "clusterDomain" | "search") => domain = Some(name),
            (Fact::Domain(name), _) => domain = domain.or(Some(name)),
            _ => {}
        }
    }
    // A host that has only a kubeconfig is outside the cluster, and cannot reach its Services.
    from_api.retain(|_| is_pod);
    let mut servers = [stated, from_files, from_api].into_iter().find(|it| !it.is_empty())?;
    servers.dedup();
    servers.truncate(MAX_SERVERS);
    let domain = domain.cloned().or_else(|| "cluster.local".parse().ok())?;
    Some(ClusterDns { servers, domain })
}

fn tenth(network: &ipnet::IpNet) -> Option<IpAddr> {
    network.trunc().subnets(network.max_prefix_len()).ok()?.nth(10).map(|it| it.addr())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::facts::Facts;

    #[test]
    fn a_stated_address_beats_the_usual_one_which_takes_a_place_in_the_cluster() {
        let find = |known: &str| {
            let facts: Facts = serde_json::from_str(&format!("{{{known}}}")).unwrap();
            let found = find(facts.0.iter());
            found.map_or_else(String::new, |it| format!("{:?} {}", it.servers, it.domain))
        };
        let k3s = r#""k3s default service-cidr": [{"services":"10.43.0.0/16"},{"services":"fd43::/112"}]"#;
        let api = r#""ServiceCIDR kubernetes": [{"services":"10.96.0.0/12"}]"#;
        let stated = r#""clusterDNS in /k": [{"host":"169.254.20.10"}], "clusterDomain in /k": [{"domain":"k.example"}]"#;
        let pod = r#""KUBERNETES_SERVICE_HOST": [{"host":"10.96.0.1"}]"#;

        assert_eq!(find(k3s), "[10.43.0.10, fd43::a] cluster.local");
        assert_eq!(find(&format!("{k3s},{stated}")), "[169.254.20.10] k.example");
        assert_eq!(find(api), "");
        assert_eq!(find(&format!("{api},{pod}")), "[10.96.0.10] cluster.local");
    }
}
