//! Default networks that a worker assumes because its disk does not name the real ones. People
//! move those ranges away from corporate ones, so the API's word displaces them.
//!
//! | Default | Displaced by | Stays while it contains |
//! |---|---|---|
//! | Pod network | A Node's pod CIDR | A Node's pod CIDR, an attached subnet or a known host |
//! | Service network | What [`Provenance::defines_services`] | A known host, such as the DNS |

use super::trust;
use crate::node::facts::{Fact, Facts};
use crate::node::kubeadm;
use crate::node::reading::Reading;
use crate::route::Provenance;
use crate::target::Host;

/// Puts the guesses among the defaults. They are provisional only where the API is sure to be that
/// of their own cluster: with one distribution on the host, and with its own credentials.
pub fn admit(readings: &mut [(&str, Reading)], own_credentials: bool) {
    let installed = readings.iter().filter(|(_, reading)| !reading.is_empty()).count();
    for (_, reading) in readings {
        for (mut from, facts) in std::mem::take(&mut reading.guesses).0 {
            if let Provenance::Default { provisional, .. } = &mut from {
                *provisional = own_credentials && installed == 1;
            }
            reading.defaults.add(&from, facts);
        }
    }
}

/// The provisional origins among `known`, with those of their facts that still hold.
pub fn surviving<'a>(
    known: impl Iterator<Item = (&'a Provenance, &'a Vec<Fact>)> + Clone,
) -> Facts {
    let others = known.clone().filter(|(origin, _)| !origin.is_provisional());
    let mut left = Facts::default();
    for (origin, guesses) in known.filter(|(origin, _)| origin.is_provisional()) {
        let holds = |guess: &&Fact| !is_displaced(origin, guess, others.clone());
        left.add(origin, guesses.iter().filter(holds).cloned());
    }
    left
}

/// For what the API no longer gives. It may be a former cluster's, and so displaces nothing.
pub fn unconfirmed(facts: &Facts) -> Facts {
    let mut marked = Facts::default();
    for (origin, facts) in &facts.0 {
        let from = match origin.defines_services() {
            true => Provenance::Unconfirmed(origin.clone().into()),
            false => origin.clone(),
        };
        marked.add(&from, facts.iter().cloned());
    }
    marked
}

/// Takes a network of the same kind and family from the API, and no sign that the guess is in use.
fn is_displaced<'a>(
    guessed_by: &Provenance,
    guess: &Fact,
    known: impl Iterator<Item = (&'a Provenance, &'a Vec<Fact>)> + Clone,
) -> bool {
    let (Fact::Pods(guessed) | Fact::Services(guessed)) = guess else { return false };
    let mut known = known.flat_map(|(origin, facts)| facts.iter().map(move |it| (origin, it)));
    let is_in_use = known.clone().any(|(_, fact)| match (guess, fact) {
        (Fact::Pods(_), Fact::Pods(net) | Fact::Subnet(net)) => guessed.contains(net),
        // Such as the DNS Service, or the host's end of a tunnel between pods.
        (_, Fact::Host(Host::Ip(address))) => guessed.contains(address),
        _ => false,
    });
    // A `kubeadm-config` in the cluster of another distribution is only a leftover.
    let by_kubeadm = matches!(guessed_by, Provenance::Default { distribution, .. } if **distribution == *kubeadm::NAME);
    let names_services = |origin: &Provenance| {
        origin.defines_services() && (by_kubeadm || matches!(origin, Provenance::ServiceCidr(_)))
    };
    let replaces = |(origin, fact): (&Provenance, &Fact)| {
        let real = match (guess, fact) {
            (Fact::Pods(_), Fact::Pods(net)) if matches!(origin, Provenance::Node(_)) => net,
            (Fact::Services(_), Fact::Services(net)) if names_services(origin) => net,
            _ => return false,
        };
        real.addr().is_ipv4() == guessed.addr().is_ipv4() && trust::objection(fact).is_none()
    };
    !is_in_use && known.any(replaces)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the guesses for pods and for Services outlast the origins in `known`.
    fn outlast(known: &str) -> (bool, bool) {
        let facts: Facts = serde_json::from_str(&format!(
            r#"{{"rke2 default networks (provisional)": [{{"pods":"10.42.0.0/16"}}, {{"services":"10.43.0.0/16"}}], {known}}}"#
        ))
        .unwrap();
        let left = surviving(facts.0.iter());
        let has = |fact: Result<Fact, _>| left.iter().any(|it| Ok(it) == fact.as_ref());
        (has(Fact::pods("10.42.0.0/16")), has(Fact::services("10.43.0.0/16")))
    }

    #[test]
    fn the_api_displaces_a_guess_of_the_same_kind() {
        assert_eq!(outlast(r#""Node a": [{"pods":"10.52.1.0/24"}]"#), (false, true));
        assert_eq!(
            outlast(r#""ServiceCIDR kubernetes": [{"services":"10.53.0.0/16"}]"#),
            (true, false)
        );
    }

    #[test]
    fn a_guess_stays_in_doubt() {
        for known in [
            r#""Node a": [{"pods":"fd52::/64"}], "ServiceCIDR kubernetes": [{"services":"fd53::/112"}]"#,
            r#""Node a": [{"pods":"10.52.1.0/24"}], "Node b": [{"pods":"10.42.1.0/24"}]"#,
            r#""Node a": [{"pods":"10.52.1.0/24"}], "interface cni0": [{"subnet":"10.42.1.0/24"}]"#,
            r#""Node a": [{"pods":"0.0.0.0/0"}]"#,
            r#""ServiceCIDR extra": [{"services":"10.53.0.0/16"}]"#,
            r#""ConfigMap kubeadm-config": [{"services":"10.53.0.0/16"}]"#,
            r#""ServiceCIDR kubernetes": [{"services":"10.53.0.0/16"}], "clusterDNS": [{"host":"10.43.0.10"}]"#,
        ] {
            assert_eq!(outlast(known), (true, true), "{known}");
        }
    }
}
