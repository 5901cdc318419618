//! Discovery from trees under `--root`.
//!
//! A running proxy dials what goes direct, so the networks that it discovers here lie inside
//! 127.0.0.0/8, which `<-loopback>` otherwise sends upstream.

mod api;
mod publisher;

use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::*;

const K3S_CONFIG: &str = "root/etc/rancher/k3s/config.yaml";
const K3S_KUBECONFIG: &str = "root/var/lib/rancher/k3s/agent/kubeproxy.kubeconfig";
const PUBLISHED: &str = "root/var/lib/firsthop-discover/cluster.json";

fn node(parent: &Parent) -> Builder {
    let builder = Proxy::builder().without("--no-discovery").file("root/etc/hostname", "");
    builder.flag("--root", "root").upstream(parent).flag("--bypass", "<-loopback>")
}

/// Asserts that each target goes direct by a rule whose origin mentions the text beside it.
#[track_caller]
fn assert_discovered(node: &Builder, expected: &[(&str, &str)]) {
    for (target, origin) in expected {
        let answer = node.explain(target);
        assert_eq!(answer["route"], "direct", "{answer}");
        assert_mentions(answer["origin"].as_str().unwrap(), &[origin]);
    }
}

/// The machine that runs the tests may itself be attached to any of these networks.
#[track_caller]
fn assert_not_discovered(node: &Builder, targets: &[&str]) {
    for answer in targets.iter().map(|target| node.explain(target)) {
        let attached = answer["origin"].as_str().is_some_and(|it| it.starts_with("interface"));
        assert!(answer["route"] == "upstream" || attached, "{answer}");
    }
}

/// Whether 127.`network`.0.0/16 goes direct, where nothing answers, and not to the parent.
fn is_direct(proxy: &Proxy, network: u8) -> bool {
    let reply = proxy.connect(format!("127.{network}.0.1:{}", closed_port().port()));
    assert!(matches!(reply.status, 200 | 502), "{}", reply.reason);
    reply.status == 502
}

/// The warnings that mention `word`.
fn warnings(log: &str, word: &str) -> usize {
    let lines = log.lines().map(|line| Line(serde_json::from_str(line).unwrap()));
    lines
        .filter(|it| it.text("level").to_lowercase().starts_with("warn") && it.mentions(word))
        .count()
}

fn kubeconfig(cluster: Value, user: Value) -> String {
    let document = json!({
        "current-context": "here",
        "contexts": [{"name": "other"}, {"name": "here", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
    });
    document.to_string()
}

#[test]
fn k3s_server_with_its_domain_among_quoted_flags() {
    let unit = "[Service]\nType=notify\nEnvironmentFile=-/etc/default/%N\n\
        EnvironmentFile=-/etc/systemd/system/k3s.service.env\n\
        ExecStartPre=-/sbin/modprobe overlay\nExecStart=/usr/local/bin/k3s \\\n    server \\\n\
        \t'--cluster-domain' \\\n\t'k8s.corp.example' \\\n\t'--service-cidr=10.83.0.0/16,fd83::/112' \\\n\
        \t'--cluster-domain old.corp.example' \\\n\n";
    let node = node(&Parent::accepting())
        .file("root/etc/systemd/system/k3s.service", unit)
        .file("root/etc/systemd/system/k3s.service.env", "K3S_URL='https://first.example:6443'\n")
        .file(
            K3S_CONFIG,
            "\u{feff}tls-san: [public.example]\r\ncluster-domain: overridden.example\r\n",
        );
    assert_discovered(
        &node,
        &[
            (
                "db.default.svc.k8s.corp.example",
                "cluster-domain in /etc/systemd/system/k3s.service",
            ),
            ("db.default.svc.old.corp.example", "cluster-domain"),
            ("10.83.0.1", "service-cidr"),
            ("[fd83::1]", "service-cidr"),
            ("10.42.200.1", "k3s default"),
            ("first.example:6443", "k3s.service.env"),
        ],
    );
    assert_not_discovered(
        &node,
        &["10.43.0.1", "corp.example", "public.example", "a.overridden.example"],
    );
    assert!(!node.path("state/cluster.json").exists(), "`explain` wrote state");
}

#[test]
fn k3s_agent_under_openrc_with_a_moved_data_dir() {
    let script = "#!/sbin/openrc-run\ncommand=\"/usr/local/bin/k3s\"\n\
        command_args=\"agent \\\n\t'--data-dir' \\\n\t'/srv/k3s' \\\n    >>/var/log/k3s-agent.log 2>&1\"\n\
        set -o allexport\n\
        if [ -f /etc/rancher/k3s/k3s-agent.env ]; then . /etc/rancher/k3s/k3s-agent.env; fi\n";
    let flannel = r#"{"Network": "10.82.0.0/16", "EnableIPv6": false, "IPv6Network": "::/0"}"#;
    let balancer =
        r#"{"ServerURL": "https://lb.example:6443", "ServerAddresses": ["10.80.0.2:6443"]}"#;
    let node = node(&Parent::accepting())
        .file("root/etc/init.d/k3s-agent", script)
        .file("root/etc/rancher/k3s/k3s-agent.env", "K3S_NODE_NAME='edge.example'\n")
        .file("root/srv/k3s/agent/etc/flannel/net-conf.json", flannel)
        .file("root/srv/k3s/agent/etc/k3s-agent-load-balancer.json", balancer);
    let expected = [
        ("10.82.9.9", "net-conf.json"),
        ("10.80.0.2", "load-balancer.json"),
        ("lb.example", "load-balancer.json"),
        ("edge.example", "k3s-agent.env"),
    ];
    assert_discovered(&node, &expected);
    assert_not_discovered(&node, &["10.42.200.1", "[2001:db8::1]", "sub.edge.example"]);
}

#[test]
fn rke2_server_as_rancher_provisions_it() {
    let unit = |role| format!("[Service]\nExecStart=/usr/local/bin/rke2 {role}\n");
    let config =
        json!({"cluster-cidr": "10.72.0.0/16,fd72::/56", "cluster-domain": "rke2.example"});
    let node = node(&Parent::accepting())
        .file("root/usr/local/lib/systemd/system/rke2-server.service", unit("server"))
        .file("root/usr/local/lib/systemd/system/rke2-agent.service", unit("agent"))
        .file("root/etc/rancher/rke2/config.yaml.d/50-rancher.yaml", config.to_string());
    let expected = [
        ("10.72.0.1", "50-rancher.yaml"),
        ("[fd72::1]", "50-rancher.yaml"),
        ("a.svc.rke2.example", "50-rancher.yaml"),
        ("10.43.0.1", "rke2 default"),
    ];
    assert_discovered(&node, &expected);
    assert_not_discovered(&node, &["10.42.200.1"]);
}

#[test]
fn kubeadm_worker_has_the_default_services_and_its_kubelets_domain() {
    let node = node(&Parent::accepting()).file("root/etc/kubernetes/kubelet.conf", "").file(
        "root/var/lib/kubelet/config.yaml",
        "clusterDNS:\n- 10.96.0.10\nclusterDomain: k.example\n",
    );
    assert_discovered(
        &node,
        &[("10.111.0.1", "kubeadm default"), ("a.svc.k.example", "clusterDomain")],
    );
}

#[test]
fn domain_on_the_public_suffix_list_is_not_the_clusters() {
    let parent = Parent::accepting();
    let with = |domain| node(&parent).file(K3S_CONFIG, format!("cluster-domain: {domain}"));
    for suffix in ["github.io", "bank", "k12.ca.us", "co.uk"] {
        assert_not_discovered(&with(suffix), &[&format!("a.{suffix}")]);
    }
    for domain in ["corp.github.io", "k8s", "internal"] {
        assert_discovered(&with(domain), &[(&format!("a.{domain}"), "cluster-domain")]);
    }
}

#[test]
fn nothing_is_discovered_when_it_is_off() {
    let node = node(&Parent::accepting()).file(K3S_CONFIG, "cluster-domain: k.example");
    assert_discovered(&node, &[("k.example", "config.yaml")]);
    assert_not_discovered(&node.args(&["--no-discovery"]), &["k.example"]);
}

#[test]
fn files_count_as_they_appear_change_and_vanish() {
    let parent = Parent::accepting();
    let proxy = node(&parent).start();
    assert!(!is_direct(&proxy, 1));

    proxy.write(K3S_CONFIG, "cluster-cidr: 127.1.0.0/16");
    eventually("the new file counts", || is_direct(&proxy, 1));
    fs::write(proxy.path(K3S_CONFIG), "cluster-cidr: 127.2.0.0/16").unwrap();
    eventually("the change counts", || is_direct(&proxy, 2) && !is_direct(&proxy, 1));
    fs::rename(proxy.path("root/etc/rancher"), proxy.path("elsewhere")).unwrap();
    eventually("the rule goes", || !is_direct(&proxy, 2));
}

#[test]
fn unparsable_file_keeps_its_rules_across_a_restart_and_warns_once() {
    let parent = Parent::accepting();
    let mut proxy = node(&parent).file(K3S_CONFIG, "cluster-cidr: 127.1.0.0/16").start();
    assert!(is_direct(&proxy, 1), "the first request leaked");

    proxy.write(K3S_CONFIG, "token: \"hunter2\ncluster-cidr: [");
    proxy.wait_for(|line| line.mentions("config.yaml") && line.mentions("line "));
    proxy.write(&format!("{K3S_CONFIG}.d/more.yaml"), "service-cidr: 127.2.0.0/16");
    let stored = || fs::read_to_string(proxy.path("state/cluster.json")).unwrap_or_default();
    eventually("the other file is stored", || stored().contains("127.2.0.0/16"));
    assert!(is_direct(&proxy, 1) && is_direct(&proxy, 2));
    let log = proxy.stop();
    assert_eq!((warnings(&log, "config.yaml"), log.contains("hunter2")), (1, false), "{log}");

    assert!(is_direct(&proxy.start(), 1));
}

#[test]
fn damaged_state_is_set_aside() {
    let parent = Parent::accepting();
    for damage in [r#"{"version":1,"sources":{"Nod"#, r#"{"version":2}"#] {
        let node = node(&parent).file(K3S_CONFIG, "cluster-cidr: 127.1.0.0/16");
        let mut proxy = node.file("state/cluster.json", damage).start();
        assert!(is_direct(&proxy, 1));
        assert_eq!(fs::read_to_string(proxy.path("state/cluster.json.damaged")).unwrap(), damage);
        assert_eq!(warnings(&proxy.stop(), "set aside"), 1);
    }
}

#[test]
fn state_of_version_1_stays_readable() {
    let state = r#"{"version":1,"later":0,"sources":{"Nodes":{"Node n.example":[
        {"node_name":"n.example"},{"internal_ip":"10.81.0.5"},{"external_ip":"198.51.100.5"},
        {"pods":"10.82.1.0/24"},{"kubelet_port":20250}]},"ServiceCIDRs":{"ServiceCIDR s":[
        {"services":"10.83.0.0/16"},{"domain":"k.example"},{"host":"[fd81::1]"}]}}}"#;
    let node = node(&Parent::accepting()).file(PUBLISHED, state);
    let by_node = ["n.example:20250", "198.51.100.5:20250", "10.81.0.5", "10.82.1.1"];
    assert_discovered(&node, &by_node.map(|target| (target, "Node n.example")));
    assert_discovered(
        &node,
        &["10.83.0.1", "k.example", "[fd81::1]"].map(|it| (it, "ServiceCIDR s")),
    );
    assert_not_discovered(&node, &["n.example:443", "198.51.100.5:443", "sub.n.example:20250"]);
}

/// The exec plugin also keeps firsthop from dialling these servers.
#[test]
fn only_a_private_server_with_no_proxy_url_goes_direct() {
    let node = node(&Parent::accepting()).flag("--kubeconfig", "kubeconfig");
    let write = |cluster| {
        node.write("kubeconfig", kubeconfig(cluster, json!({"exec": {"command": "aws"}})))
    };

    write(json!({"server": "https://10.81.0.1:6443"}));
    assert_discovered(&node, &[("10.81.0.1:6443", "kubeconfig")]);
    node.start().wait_for(|line| line.mentions("exec") && line.mentions("token"));
    write(json!({"server": "https://10.81.0.1:6443", "proxy-url": "http://127.0.0.1:3128"}));
    assert_not_discovered(&node, &["10.81.0.1:6443"]);
    write(json!({"server": "https://198.51.100.1:6443"}));
    assert_not_discovered(&node, &["198.51.100.1:6443"]);
}

#[test]
fn discover_fails_when_it_cannot_write() {
    let node = node(&Parent::accepting()).file("root/var/lib/firsthop-discover", "a file");
    let finished = node.run(&["discover"]);
    assert_eq!(finished.code, Some(1));
    assert_mentions(&finished.stderr, &["cannot write", "firsthop-discover/cluster.json"]);
}

#[test]
fn secret_pasted_in_place_of_its_path_is_not_shown() {
    let parent = Parent::accepting();
    for (key, secret) in [("client-key", "hunter2".into()), ("tokenFile", "hunter2".repeat(99))] {
        let config = kubeconfig(json!({"server": "https://127.0.0.1:1"}), json!({key: secret}));
        let node = node(&parent).file("kubeconfig", config);
        let mut proxy = node.flag("--kubeconfig", "kubeconfig").start();
        proxy.wait_for(|line| line.mentions(key));
        let log = proxy.stop();
        assert!(!log.contains("hunter2"), "{log}");
    }
}

#[test]
fn rule_has_its_whole_grace_however_changes_follow_each_other() {
    let (parent, grace) = (Parent::accepting(), Duration::from_secs(3));
    let proxy = node(&parent).start();
    let mut written = Vec::new();
    for network in 1..=u8::MAX {
        written.push(Instant::now());
        proxy.write(K3S_CONFIG, format!("cluster-cidr: 127.{network}.0.0/16"));
        eventually("the change counts", || is_direct(&proxy, network));
        if let [first, .., replaced, _] = written[..] {
            assert!(is_direct(&proxy, network - 2) || replaced.elapsed() >= grace);
            if replaced - first > grace + grace / 10 {
                break;
            }
        }
    }
}

#[test]
fn daemon_keeps_its_own_nodes_until_discover_has_some() {
    let parent = Parent::accepting();
    let state = |source: &str, network: u8| {
        let facts = json!({format!("n{network}"): [{"pods": format!("127.{network}.0.0/16")}]});
        json!({"version": 1, "follows_nodes": true, "sources": {source: facts}}).to_string()
    };
    let node = node(&parent).file("state/cluster.json", state("Nodes", 1));
    let proxy = node.file(PUBLISHED, state("k3s", 2)).start();
    assert!(is_direct(&proxy, 1) && is_direct(&proxy, 2));

    proxy.write(PUBLISHED, state("Nodes", 3));
    eventually("the published Nodes take over", || is_direct(&proxy, 3) && !is_direct(&proxy, 1));
}
