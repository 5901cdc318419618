use super::*;
use crate::node::files::tree;
use crate::route::{Hosts, Pattern};

const CONFIG: &str = "/etc/rancher/k3s/config.yaml";
const UNIT: &str = "/etc/systemd/system/k3s.service";

/// The patterns that go direct, in order. A `~` marks a server that is reached by the proxy.
fn direct(files: &[(&str, &str)]) -> String {
    let (_root, mut files) = tree(files);
    let readings = Flavor::ALL.map(|flavor| read(flavor, &mut files));
    assert_eq!(files.take_problems(), []);
    let facts = readings.iter().flat_map(|it| [&it.facts, &it.defaults, &it.guesses]);
    let pattern = |fact: &Fact| match fact {
        Fact::Host(host) => Pattern::from(Hosts::from(host.clone())).to_string(),
        Fact::Domain(name) => name.to_string(),
        Fact::Pods(net) | Fact::Services(net) => net.to_string(),
        Fact::ProxiedServer(host) => format!("~{host}"),
        other => panic!("no file gives {other:?}"),
    };
    let mut patterns: Vec<_> = facts.flat_map(Facts::iter).map(pattern).collect();
    patterns.sort();
    patterns.join(" ")
}

fn unit(arguments: &str) -> String {
    format!("[Service]\nEnvironmentFile=-/env\nExecStart=/usr/local/bin/k3s {arguments}\n")
}

#[test]
fn defaults_hold_only_where_the_distribution_is_installed() {
    assert_eq!(direct(&[]), "");
    assert_eq!(direct(&[("/usr/local/bin/k3s", "")]), "10.42.0.0/16 10.43.0.0/16");
    let ipv6 = [(CONFIG, "node-ip: fd01::5,10.0.0.5")];
    assert_eq!(direct(&ipv6), "10.0.0.5 fd00:42::/56 fd00:43::/112 fd01::5");
}

#[test]
fn later_keys_replace_and_a_plus_appends() {
    let found = direct(&[
        (
            CONFIG,
            "cluster-cidr: 10.1.0.0/16\ncluster-cidr: [10.2.0.0/16]\nservice-cidr: 10.3.0.0/16",
        ),
        ("/etc/rancher/k3s/config.yaml.d/20.YML", "cluster-cidr+: fd02::/56\nkubelet-arg: [a, 1]"),
        ("/etc/rancher/k3s/config.yaml.d/10.yaml", r#"{"service-cidr": "10.4.0.0/16,fd04::/112"}"#),
        ("/etc/rancher/k3s/config.yaml.d/30.yaml.bak", "service-cidr: 10.9.0.0/16"),
    ]);
    assert_eq!(found, "10.2.0.0/16 10.4.0.0/16 fd02::/56 fd04::/112");
}

#[test]
fn on_the_command_line_scalars_win_and_lists_add() {
    let flags = "server -c /flag.yaml --cluster-domain flag.example --cluster-cidr=fd01::/56 \
        --kubelet-arg --node-ip=10.9.9.9 --with-node-id";
    let found = direct(&[
        (UNIT, &unit(flags)),
        ("/env", "K3S_CONFIG_FILE=/variable.yaml\nK3S_NODE_NAME=variable.example"),
        ("/flag.yaml", "service-cidr: 10.9.0.0/16"),
        (
            "/variable.yaml.d/a.yaml",
            "cluster-domain: file.example\ncluster-cidr: 10.1.0.0/16\nnode-name: n.x",
        ),
        ("/etc/rancher/node/id", "0a1b\n"),
    ]);
    assert_eq!(found, "10.1.0.0/16 10.43.0.0/16 fd01::/56 flag.example n.x n.x-0a1b");
}

#[test]
fn an_agent_goes_by_what_it_keeps_on_disk() {
    let files = [
        ("/etc/systemd/system/k3s-edge.service", &*unit("agent -d /data")),
        (CONFIG, "cluster-cidr: 10.9.0.0/16"),
        (
            "/data/agent/etc/flannel/net-conf.json",
            r#"{"Network":"10.52.0.0/16","IPv6Network":"::/0"}"#,
        ),
        (
            "/data/agent/etc/k3s-agent-load-balancer.json",
            r#"{"ServerAddresses":["[fd01::1]:6443"]}"#,
        ),
        (
            "/data/agent/etc/kubelet.conf.d/00-k3s-defaults.conf",
            "clusterDomain: edge.example\nclusterDNS:\n- 10.53.0.10",
        ),
    ];
    let with = |variables| direct(&[&files[..], &[("/env", variables)]].concat());
    assert_eq!(
        with("K3S_URL='https://lb.example:6443'"),
        "10.52.0.0/16 10.53.0.10 edge.example fd01::1 lb.example"
    );
    assert_eq!(
        with("K3S_URL=https://lb.example:6443\nK3S_AGENT_HTTP_PROXY_ALLOWED=true"),
        "10.52.0.0/16 10.53.0.10 edge.example ~[fd01::1] ~lb.example"
    );
}

#[test]
fn of_two_rke2_units_only_the_one_in_use_counts() {
    let unit =
        |role| format!("[Service]\nEnvironmentFile=-/etc/default/%N\nExecStart=/bin/rke2 {role}");
    let files = [
        ("/usr/lib/systemd/system/rke2-server.service", &*unit("server")),
        ("/usr/lib/systemd/system/rke2-agent.service", &*unit("agent")),
        ("/etc/default/rke2-server", "RKE2_NODE_NAME=server.example"),
        ("/etc/default/rke2-agent", "RKE2_NODE_NAME=agent.example"),
    ];
    let with = |more| direct(&[&files[..], &[more]].concat());
    let config = "/etc/rancher/rke2/config.yaml";
    assert_eq!(
        with((config, "cluster-cidr: 10.1.0.0/16")),
        "10.1.0.0/16 10.43.0.0/16 server.example"
    );
    assert_eq!(
        with((config, "server: https://s.x:9345")),
        "10.42.0.0/16 10.43.0.0/16 agent.example s.x"
    );
    let enabled = ("/etc/systemd/system/multi-user.target.wants/rke2-agent.service", "");
    assert_eq!(with(enabled), "10.42.0.0/16 10.43.0.0/16 agent.example");
}

#[test]
fn a_domain_counts_even_when_its_quoting_swallowed_the_flag() {
    for flags in
        ["'--cluster-domain k8s.example'", "'--disable=traefik --cluster-domain=k8s.example'"]
    {
        let found =
            direct(&[(UNIT, &unit(&format!("server {flags} '--cluster-cidr 10.9.0.0/16'")))]);
        assert_eq!(found, "10.42.0.0/16 10.43.0.0/16 k8s.example");
    }
}

#[test]
fn each_family_of_dns_address_is_judged_against_its_own_default() {
    for (dns, networks) in [
        ("10.43.0.10, 2001:cafe:43::a", "10.42.0.0/16 10.43.0.0/16"),
        ("10.43.0.10, 10.9.0.53", "10.42.0.0/16 10.43.0.0/16"),
        ("fd00:43::a", "10.42.0.0/16 10.43.0.0/16 fd00:42::/56 fd00:43::/112"),
        ("10.53.0.10, fd00:43::a", "10.42.0.0/16 fd00:42::/56 fd00:43::/112"),
    ] {
        let kubelet = "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf";
        let found = direct(&[(UNIT, &unit("agent")), (kubelet, &format!("clusterDNS: [{dns}]"))]);
        let found: Vec<_> = found.split(' ').filter(|it| it.contains('/')).collect();
        assert_eq!(found.join(" "), networks, "{dns}");
    }
}

#[test]
fn flags_count_behind_a_shell_and_under_another_name() {
    for command in [
        "/bin/sh -c 'exec /bin/k3s server --node-ip $(hostname -i) --cluster-cidr 10.1.0.0/16'",
        "/bin/bash -ec 'echo a server; k3s server --node-ip `hostname -i` $FLAGS 2>&1 | tee /log'",
        "/usr/bin/env sh -c '. /sourced && exec k3s server $MORE'",
        "/bin/sh -c 'export K3S_CONFIG_FILE=/other.yaml; exec k3s server'",
        "/opt/k3s/k3s-arm64 server $FLAGS",
        "/opt/bin/kubernetes server $FLAGS",
    ] {
        let found = direct(&[
            (UNIT, &format!("[Service]\nEnvironmentFile=/env\nExecStart={command}")),
            ("/env", "FLAGS=--debug  --cluster-cidr 10.1.0.0/16"),
            ("/sourced", "MORE=$FLAGS"),
            ("/other.yaml", "cluster-cidr: 10.1.0.0/16"),
        ]);
        assert_eq!(found, "10.1.0.0/16 10.43.0.0/16", "{command}");
    }
}

#[test]
fn a_unit_that_hides_its_command_still_counts_and_gets_one_warning() {
    let unit = "[Service]\nExecStart=/opt/k3s-start.sh";
    assert_eq!(direct(&[("/etc/systemd/system/k3s-backup.service", unit)]), "");

    let (_root, mut files) = tree(&[("/etc/systemd/system/k3s-agent.service", unit)]);
    let found = Flavor::K3s.installations(&mut files);
    assert_eq!(found.iter().map(|it| it.role).collect::<Vec<_>>(), [Role::Agent]);
    let problems = files.take_problems();
    assert!(
        matches!(&problems[..], [it] if it.path.ends_with("k3s-agent.service")),
        "{problems:?}"
    );
}

#[test]
fn no_scalar_in_another_key_spoils_a_file() {
    let scalars = "12e4567890, -8e999, 1e-999, .inf, .nan, 0644, 09, 0x1ffffffffffffffffff, 1_0, ~, \
        18446744073709551616, -9223372036854775809, 2001-01-01, =, <<, !vault a, !!float 1e999, \
        !!binary aGk=, 12345678901234567890123456789012, {~: a}";
    for scalar in scalars.split(", ") {
        let other = format!("token: {scalar}\nlist:\n- {scalar}\n- key: {scalar}\n");
        let flannel = "/var/lib/rancher/k3s/agent/etc/flannel/net-conf.json";
        let server = direct(&[(CONFIG, &format!("{other}cluster-cidr: 10.1.0.0/16"))]);
        let agent = direct(&[(flannel, &format!("{other}Network: 10.1.0.0/16"))]);
        assert_eq!([server, agent], ["10.1.0.0/16 10.43.0.0/16"; 2], "{scalar}");
    }
}
