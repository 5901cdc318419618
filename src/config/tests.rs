//! The table of keys, held against the readers and the variables.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use super::{Config, Environment, Error, Flags, Needs, keys};

fn load(file: &str, variables: &[(&str, &str)]) -> Result<Value, Error> {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("firsthop.toml");
    fs::write(&path, file).unwrap();
    let flags = Flags { config: Some(path), ..Flags::default() };
    let environment = Environment::from_iter(variables.iter().copied());
    Config::load(&flags, &environment, Needs::Settings).map(|config| json!(config))
}

#[test]
fn every_key_is_read() {
    let is_read = |name: &str| {
        let error = load(&format!("{name} = '1'"), &[]).err().map(|error| error.to_string());
        !error.is_some_and(|it| it.contains("unknown key") || it.contains("does not belong"))
    };
    for key in keys::in_files() {
        assert!(is_read(&key.name.replace('*', "username")), "nothing reads `{}`", key.name);
    }
    assert!(!is_read("upstream.nonsense"));
}

#[test]
fn variable_is_named_after_its_key_or_its_flag() {
    for (name, text, pointer, expected) in [
        ("RESOLVE", "off", "/resolve", json!(false)),
        ("NO_RESOLVE", "yes", "/resolve", json!(false)),
        ("NO_DISCOVERY", "0", "/discovery/enabled", json!(true)),
        ("UNRESOLVED", "refuse", "/unresolved", json!("refuse")),
        ("KUBECONFIG", "/a b", "/discovery/kubeconfig", json!("/a b")),
        ("DISCOVERY_KUBECONFIG", "/a", "/discovery/kubeconfig", json!("/a")),
        ("TIMEOUTS_DIAL", "3s", "/timeouts/dial", json!("3s")),
        ("LIMITS_HEAD_SIZE", "1KiB", "/limits/head_size", json!(1024)),
        ("UPSTREAM_USERNAME", "ann", "/upstream/0/username", json!("ann")),
        ("UPSTREAM_CA", "/ca", "/upstream/0/ca_file", json!("/ca")),
        ("PAC_CREDENTIALS_SPN", "HTTP/a", "/pac/credentials/spn", json!("HTTP/a")),
        ("PORT_3128_TCP", "tcp://a", "/warnings", json!([])),
        ("NONSENSE", "1", "/warnings/0", json!("FIRSTHOP_NONSENSE is not a setting of firsthop")),
    ] {
        let config = load("upstream = 'a'\npac = 'b'", &[(&format!("FIRSTHOP_{name}"), text)]);
        assert_eq!(config.unwrap().pointer(pointer), Some(&expected), "{name}");
    }
}

#[test]
fn any_white_space_separates_the_values_of_a_variable() {
    for (name, [first, second], pointer) in [
        ("LISTEN", ["127.0.0.1:1", "127.0.0.1:2"], "/listen"),
        ("TRANSPARENT", ["127.0.0.1:1", "127.0.0.1:2"], "/transparent"),
        ("ALLOW", ["10.0.0.1", "10.0.0.2"], "/allow"),
        ("ALLOW_USERS", ["ann", "bob"], "/allow_users"),
        ("TLS_NAMES", ["a", "b"], "/tls/names"),
        ("UPSTREAM", ["http://ann:p,w@a", "b"], "/upstream"),
        ("BYPASS", ["a", "b"], "/rules"),
        ("NEVER_BYPASS", ["a", "b"], "/rules"),
        ("BLOCK", ["a", "b"], "/rules"),
    ] {
        for space in [" ", "\t", "\r\n"] {
            let text = format!("{first}{space}{second}{space}");
            let config = load("", &[(&format!("FIRSTHOP_{name}"), &text)]).unwrap();
            let values = config.pointer(pointer).unwrap().as_array().unwrap();
            assert_eq!(values.len(), 2, "{name}={text:?}");
        }
    }
}

#[test]
fn password_that_was_damaged_in_decoding_is_refused() {
    for (name, text) in [
        ("HTTPS_PROXY", "http://ann:s3cr\u{fffd}t@a"),
        ("FIRSTHOP_PAC_CREDENTIALS_PASSWORD", "s3cr\u{fffd}t"),
    ] {
        let error = load("", &[(name, text)]).unwrap_err().to_string();
        assert!(error.starts_with(name) && error.ends_with("not UTF-8"), "{error}");
        assert!(!error.contains("s3cr"), "{error}");
    }
}

#[test]
fn reference_names_every_key_and_no_other() {
    let page = include_str!("../../docs/reference.md");
    let section = page.split("\n## ").find(|it| it.starts_with("Keys\n")).unwrap();
    let first_cells = section.lines().filter_map(|row| row.strip_prefix('|')?.split('|').next());
    let spans = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    let documented: BTreeSet<_> = spans.filter(|span| !span.starts_with("--")).collect();
    // `upstream = URL` is short for `upstream.url`, and has no row of its own.
    let known: BTreeSet<_> =
        keys::in_files().map(|key| key.name).filter(|&it| it != "upstream").collect();

    let differences: Vec<_> = known.symmetric_difference(&documented).collect();
    assert!(
        differences.is_empty(),
        "in only one of keys.rs and docs/reference.md: {differences:?}"
    );
}
