//! The files that firsthop keeps between runs, and the API objects that fill one of them.

use std::net::Ipv4Addr;
use std::path::Path;

use super::checks::{assert_no_secret, assert_one_line, write};
use crate::config::PacSource;
use crate::discover::kube::objects::{Kind, Object};
use crate::discover::state::State;
use crate::discover::{Learned, trust};
use crate::net::dns::Stored;
use crate::node::facts::{Facts, Knowledge};
use crate::pac::store::Store;
use crate::route::{Client, Hosts, Table};
use crate::setup::record::SetupRecord;
use crate::setup::tree::{Entry, Tree};
use crate::target::{Host, Target};

pub fn state(bytes: &[u8], root: &Path) {
    cluster(bytes);
    Kind::ALL.iter().for_each(|&kind| api_object(kind, bytes));
    dns(bytes);
    script(bytes, root);
    record(bytes, root);
}

fn dns(bytes: &[u8]) {
    match Stored::parse(bytes) {
        Ok(stored) => {
            let again = serde_json::to_vec(&stored).expect("what was read can be stored");
            assert_eq!(Stored::parse(&again).expect("what was stored can be read"), stored);
        }
        Err(error) => assert_one_line(&error.to_string()),
    }
}

fn cluster(bytes: &[u8]) {
    let state = match State::parse(bytes) {
        Ok(state) => state,
        Err(error) => {
            assert_eq!(error.kind(), std::io::ErrorKind::InvalidData, "it would not be set aside");
            return assert_one_line(&error.to_string());
        }
    };
    let stored = serde_json::to_vec(&state).expect("what was read can be stored");
    let again = State::parse(&stored).expect("what was stored can be read");
    assert_eq!(again.sources, state.sources);
    assert_eq!((&again.status, again.follows_nodes), (&state.status, state.follows_nodes));

    // No file sends much of the internet direct.
    let origins = state.sources.values().flat_map(|facts| &facts.0);
    let (learned, _) = trust::judge(origins, &Learned::default());
    assert!(learned.kubelet_ports.iter().all(|&port| port >= 1024));
    let table = Table::new(learned.rules.iter().cloned(), false);
    for rule in &learned.rules {
        let host = match &rule.pattern.hosts {
            Hosts::Net(net) => {
                assert!(net.prefix_len() >= 8, "{net}");
                net.addr().to_string()
            }
            Hosts::Exact(name) | Hosts::Domain(name) => name.to_string(),
            other => panic!("discovery made {other:?}"),
        };
        // Each rule can match: none is in a spelling that no target has.
        let target = Target::parse(&host, rule.pattern.port.or(Some(443))).expect("a valid host");
        assert!(table.decide(Client::Local, &target, &[]).rule.is_some(), "{}", rule.pattern);
    }
}

/// Nothing that a Node's owner writes can spoil the stored state.
fn api_object(kind: Kind, bytes: &[u8]) {
    let Ok(object) = serde_json::from_slice::<Object>(bytes) else { return };
    let (origin, mut facts) = (kind.provenance(&object), Facts::default());
    assert_one_line(&origin.to_string());
    let server = Host::Ip(Ipv4Addr::LOCALHOST.into());
    facts.add(&origin.to_string().into(), kind.facts(object, &server).unwrap_or_default());
    let sources = Knowledge::from([(kind.source().to_owned(), facts)]);
    let stored = serde_json::to_vec(&State::new(&sources, true, Vec::new())).expect("it is JSON");
    assert_eq!(*State::parse(&stored).expect("what was stored can be read").sources, sources);
    cluster(&stored);
}

fn script(bytes: &[u8], root: &Path) {
    write(root, "pac.json", bytes);
    let store = Store::new(root, &PacSource::File("/proxy.pac".into()));
    // Whatever is there, the next script replaces it.
    let script = store.read().ok().flatten().unwrap_or_default() + "\n";
    store.write(&script).expect("the root is writable");
    assert_eq!(store.read().ok().flatten(), Some(script));
}

fn record(bytes: &[u8], root: &Path) {
    let tree = Tree::under(root).expect("the root exists");
    let stored_again = |bytes: &[u8]| {
        write(root, "/var/lib/firsthop-setup/record.json", bytes);
        let mut record = SetupRecord::load(&tree)?.expect("a damaged record is not a missing one");
        match record.save(&tree)?.to {
            Some(Entry::File { bytes, .. }) => std::io::Result::Ok(bytes),
            _ => panic!("a record is a file"),
        }
    };
    match stored_again(bytes) {
        Ok(stored) => assert_eq!(stored_again(&stored).ok(), Some(stored)),
        Err(error) => assert_no_secret(&error.to_string()),
    }
}

/// The seeds are files as released versions stored them, so they are never edited, only added to.
#[cfg(test)]
mod tests {
    use serde_json::{Value, from_slice, to_value};

    use super::*;

    #[test]
    fn version_1_of_the_cluster_opens_whole() {
        let stored = include_bytes!("../../tests/seeds/state/cluster.json");
        let state = State::parse(stored).unwrap();
        assert_eq!(to_value(state).unwrap(), from_slice::<Value>(stored).unwrap());
    }

    #[test]
    fn version_1_of_the_script_opens_whole() {
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "pac.json", include_bytes!("../../tests/seeds/state/pac.json"));
        let store = Store::new(root.path(), &PacSource::File("/proxy.pac".into()));
        assert_eq!(store.read().unwrap().unwrap(), "function FindProxyForURL() {\n}");
    }

    #[test]
    fn version_1_of_the_record_opens_whole() {
        let stored = include_bytes!("../../tests/seeds/state/record.json");
        let root = tempfile::tempdir().unwrap();
        write(root.path(), "/var/lib/firsthop-setup/record.json", stored);
        let record = SetupRecord::load(&Tree::under(root.path()).unwrap()).unwrap().unwrap();
        assert_eq!(to_value(record).unwrap(), from_slice::<Value>(stored).unwrap());
    }
}
