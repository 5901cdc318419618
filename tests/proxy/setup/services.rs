//! What setup tells each service, and each login shell.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::json;

use super::*;

const LOOPBACK: &str = "http://127.0.0.1:3128";
const PROFILE: &str = "etc/profile.d/zz-firsthop.sh";
const KUBELET: &str = "usr/lib/systemd/system/kubelet.service";

#[test]
fn servers_get_one_list_that_no_node_changes() {
    let first = Node::k3s().with("etc/rancher/k3s/config.yaml", "node-ip: 192.0.2.1\nnode-name: a");
    let second = Node::k3s().with("etc/rancher/k3s/config.yaml", "server: https://192.0.2.1:6443");
    first.run("").success();
    second.knowing_node("10.250.0.7").run("").success();

    let file = "etc/firsthop/services/k3s.env";
    assert_eq!(first.text(file), second.text(file));
    assert_mentions(first.knowing_node("198.51.100.7").run("").success(), &["nothing to change"]);
}

#[test]
fn server_that_is_set_up_ahead_has_the_list_of_one_that_is_installed() {
    let installed =
        Node::new().with("etc/systemd/system/k3s.service", "[Service]\nExecStart=k3s server");
    let [ahead, installed] = [Node::new(), installed].map(|node| {
        node.run("--pods --bypass .corp.example").success();
        node.list("k3s", "NO_PROXY").0
    });
    assert_eq!(ahead, installed);
}

#[test]
fn private_ranges_go_to_the_api_server_less_the_rules_and_not_to_containerd() {
    let node = Node::k3s();
    node.run("--pods --never-bypass 10.200.0.0/16,fd12::1 --block 192.168.1.1,172.16.0.0/12:22");

    for name in ["k3s", "k3s-agent", "rke2-server", "rke2-agent"] {
        let list = node.list(name, "NO_PROXY");
        list.covers("10.250.0.7 10.199.255.255 10.201.0.0 100.64.0.1 192.168.1.0 fd12::2");
        list.misses("10.200.0.0 10.200.255.255 192.168.1.1 172.20.0.1 fd12::1 192.0.2.1");
        node.list(name, "CONTAINERD_NO_PROXY").covers("10.52.0.1 .svc").misses("10.250.0.7");
        assert_eq!(node.variable(&format!("{name}.env"), "CONTAINERD_HTTPS_PROXY"), LOOPBACK);
    }
    node.list("rancher-system-agent", "NO_PROXY").covers("127.0.0.1").misses("10.250.0.7");
}

#[test]
fn nodes_that_an_earlier_release_listed_go_and_the_users_entries_stay() {
    let node = Node::k3s().with(K3S_ENV, "NO_PROXY='*.gone.example,192.0.2.9,a/b'");
    node.run("").success();
    node.put(K3S_ENV, "NO_PROXY=own.example");
    // A later drop-in of setup's directory stands in for the file that the release wrote.
    let old = "etc/firsthop/services/old.env";
    node.put(old, "NO_PROXY='*.gone.example,192.0.2.9,a/b,192.0.2.7,worker:10250'");
    let drop_in = "etc/systemd/system/k3s.service.d/zzz.conf";
    node.put(drop_in, format!("[Service]\nEnvironmentFile=/{old}"));

    node.run("").success();

    let list = node.list("k3s", "NO_PROXY");
    list.covers("*.gone.example 192.0.2.9 a/b own.example").misses("192.0.2.7 worker:10250");
}

#[test]
fn helm_jobs_get_the_bypass_rules_or_a_warning() {
    let node = Node::k3s();
    let rules = "--bypass .corp.example,198.51.100.0/24,b.example,<local> \
        --never-bypass x.b.example,198.51.100.128/25";

    let said = node.run(&format!("--pods {rules}"));

    let list = node.list("k3s", "no_proxy");
    list.covers(".corp.example 198.51.100.1").misses("b.example <local> 198.51.100.200");
    assert_mentions(&said.stderr, &["helm jobs are refused", "<local>, b.example"]);
    node.list("k3s", "CONTAINERD_NO_PROXY").misses(".corp.example");
}

#[test]
fn proxy_for_containerd_alone_stays_so() {
    let node = Node::k3s().with(K3S_ENV, "CONTAINERD_HTTPS_PROXY=http://127.0.0.1:9");
    node.run("").success();
    // The installer's next run drops the user's line.
    node.put(K3S_ENV, "");

    assert_mentions(&node.run("--pods").stderr, &["only for its containerd"]);

    assert_eq!(node.variable("k3s.env", "CONTAINERD_HTTPS_PROXY"), LOOPBACK);
    let text = node.text("etc/firsthop/services/k3s.env");
    assert!(text.lines().skip(1).all(|line| line.starts_with("CONTAINERD_")), "{text}");
}

#[test]
fn what_kubeadm_copies_from_a_shell_spares_webhooks_and_nodes() {
    let of_shell = |node: &Node| node.shell(r#". "$0"; printf %s "$NO_PROXY""#, PROFILE);
    let (plain, node) = (Node::new(), Node::new().with(KUBELET, "[Service]\nExecStart=/x"));
    plain.run("--shells").success();
    node.run("--shells --never-bypass 10.200.0.0/16").success();

    List(of_shell(&plain)).covers(".svc").misses("10.250.0.7 .cluster.local");
    List(of_shell(&node)).covers(".svc 10.250.0.7").misses("10.200.0.1 .cluster.local");
    assert_mentions(plain.0.run(&["env"]).success(), &[",.svc'"]);

    // From such a shell, the ranges do not come back as `bypass` rules.
    let again = node.0.clone().env("NO_PROXY", of_shell(&node)).run(&["setup", "--no-probe"]);
    assert_mentions(again.success(), &["nothing to change"]);
}

#[test]
fn kubelet_reaches_its_api_server_as_it_did() {
    let proxied = "Environment=HTTPS_PROXY=http://127.0.0.1:9";
    for (path, host, more, is_direct) in [
        ("etc/kubernetes/kubelet.conf", "203.0.113.5", "", true),
        ("var/lib/kubelet/kubeconfig", "api.eks.example", "", true),
        ("etc/mine", "203.0.113.5", "", true),
        ("etc/kubernetes/kubelet.conf", "203.0.113.5", proxied, false),
    ] {
        let unit = format!("[Service]\nExecStart=/bin/kubelet --kubeconfig /etc/mine\n{more}");
        let node = Node::new().with(KUBELET, unit).with(path, kubeconfig(host));

        // Discovery would dial that server.
        node.run("--no-discovery").success();

        assert_eq!(node.list("kubelet", "NO_PROXY").has(host), is_direct, "{path} {more}");
    }
}

#[test]
fn agent_reaches_its_server_by_the_proxy_only_if_it_is_meant_to() {
    let agent = |variables: &str| {
        let unit = K3S_UNIT.split(" server").next().unwrap().to_owned() + " agent";
        let node =
            Node::new().with("etc/systemd/system/k3s.service", unit).with(K3S_ENV, variables);
        node.knowing_node("10.9.0.1").run("").success();
        node
    };

    let proxied = agent("K3S_URL=https://10.9.0.1:6443\nK3S_AGENT_HTTP_PROXY_ALLOWED=true");
    proxied.list("k3s", "NO_PROXY").misses("10.9.0.1").covers("10.9.0.0 10.9.0.2");
    assert_eq!(proxied.0.explain("10.9.0.1:6443")["route"], "upstream");

    let direct = agent("K3S_URL=https://203.0.113.5:6443");
    direct.list("k3s", "NO_PROXY").covers("203.0.113.5 10.9.0.1");
    assert_eq!(direct.0.explain("10.9.0.1:6443")["route"], "direct");
}

#[test]
fn ranchers_agent_goes_on_dialling_rancher() {
    let connection = json!({"kubeConfig": kubeconfig("rancher.corp.example")});
    let node = Node::new()
        .with("etc/systemd/system/rancher-system-agent.service", "[Service]\nExecStart=/x")
        .with("var/lib/rancher/agent/rancher2_connection_info.json", connection.to_string());

    assert_mentions(node.run("").success(), &["restart firsthop rancher-system-agent"]);

    node.list("rancher-system-agent", "NO_PROXY").covers("rancher.corp.example");
}

#[test]
fn k0s_is_discovered_and_set_up() {
    let config = "spec:\n  network:\n    podCIDR: 198.18.0.0/16\n    clusterDomain: k0s.example\n    \
        dualStack: {enabled: true, IPv6serviceCIDR: '2001:db8:1::/108'}";
    let unit = "[Service]\nExecStart=/usr/local/bin/k0s controller --config=/etc/mine.yaml";
    let node = Node::new()
        .with("etc/systemd/system/k0scontroller.service", unit)
        .with("etc/mine.yaml", config);

    let said = node.run("");

    assert_mentions(said.success(), &["restart firsthop k0scontroller"]);
    node.list("k0scontroller", "NO_PROXY").covers("10.250.0.7 198.18.0.1 k0s.example .svc");
    node.list("k0scontroller", "CONTAINERD_NO_PROXY").misses("10.250.0.7 10.244.0.1");
    for target in ["198.18.0.1:80", "10.96.0.1:443", "[2001:db8:1::1]:443", "a.k0s.example"] {
        assert_eq!(node.0.explain(target)["route"], "direct", "{target}");
    }
}

#[test]
fn microk8s_is_discovered_and_set_up() {
    let (node, args) = (Node::new(), "var/snap/microk8s/current/args");
    let [containerd, kubelite] =
        ["containerd", "kubelite"].map(|it| format!("snap.microk8s.daemon-{it}"));
    for name in [&containerd, &kubelite] {
        node.put(&format!("etc/systemd/system/{name}.service"), "[Service]\nExecStart=/x");
    }
    node.put(&format!("{args}/kube-apiserver"), "--service-cluster-ip-range=10.152.183.0/24\n");
    node.put(&format!("{args}/kube-proxy"), "#--cluster-cidr=x\n--cluster-cidr 198.18.0.0/16\n");
    node.put(&format!("{args}/containerd-env"), "HTTPS_PROXY=http://127.0.0.1:9\nulimit -n 9\n");

    let said = node.setup(&["--no-probe"]);

    assert_mentions(said.success(), &["Carrying over", &format!("{containerd} {kubelite}")]);
    assert_mentions(&said.stderr, &["will not use firsthop", "containerd-env"]);
    node.list(&kubelite, "NO_PROXY").covers("10.250.0.7 .svc");
    node.list(&containerd, "NO_PROXY").misses("10.250.0.7");
    for target in ["198.18.0.1:80", "10.152.183.1:443"] {
        assert_eq!(node.0.explain(target)["route"], "direct", "{target}");
    }
}

#[test]
fn runtimes_that_are_left_out_are_named() {
    let node = Node::new().with("usr/bin/podman", "");
    let served = format!("Environment=HTTPS_PROXY={LOOPBACK}");
    for (name, more) in [("snap.docker.dockerd", ""), ("snap.lxd.daemon", ""), ("incus", &served)] {
        node.put(&format!("etc/systemd/system/{name}.service"), format!("[Service]\n{more}"));
    }

    let said = node.run("");

    assert_mentions(said.success(), &["except for what the warnings name"]);
    assert!(!Node::k3s().run("").success().contains("except"));
    let said = said.stderr;

    for name in ["podman", "snap.docker.dockerd", "snap.lxd.daemon"] {
        assert_mentions(&said, &[&format!("{name} is left out")]);
    }
    assert!(!said.contains("incus"), "{said}");
}

#[test]
fn proxy_that_systemd_drops_is_named_and_not_carried_over() {
    let unit = "[Service]\nEnvironment=\"HTTPS_PROXY=http://ann:pass%40word@127.0.0.1:9\"";
    let node = Node::new().with("etc/systemd/system/docker.service", unit);

    let said = node.setup(&["--no-probe"]);

    said.assert_rejected(&["found no proxy", "HTTPS_PROXY", "docker.service", "%%"]);
    assert!(!said.stderr.contains("pass%"), "{said:?}");
}

fn kubeconfig(host: &str) -> String {
    let cluster = json!({"name": "it", "cluster": {"server": format!("https://{host}:6443")}});
    let context = json!({"name": "it", "context": {"cluster": "it"}});
    json!({"clusters": [cluster], "contexts": [context]}).to_string()
}

impl Node {
    /// Runs setup with an upstream and these flags.
    fn run(&self, flags: &str) -> Finished {
        let flags = format!("--no-probe --upstream http://127.0.0.1:9 {flags}");
        self.setup(&flags.split_whitespace().collect::<Vec<_>>())
    }

    /// Publishes a Node, as `firsthop discover` would.
    fn knowing_node(&self, address: &str) -> &Self {
        let facts = json!([{"node_name": "worker"}, {"internal_ip": address}]);
        let state = json!({"version": 1, "sources": {"Nodes": {"Node worker": facts}}});
        self.put("var/lib/firsthop-discover/cluster.json", state.to_string());
        self
    }

    fn list(&self, service: &str, name: &str) -> List {
        List(self.variable(&format!("{service}.env"), name))
    }
}

struct List(String);

impl List {
    /// Whether it has this very entry, or a network with this address.
    fn has(&self, word: &str) -> bool {
        let holds = |entry: &str| {
            Some(entry.parse::<IpNet>().ok()?.contains(&word.parse::<IpAddr>().ok()?))
        };
        self.0.split(',').any(|entry| entry == word || holds(entry) == Some(true))
    }

    #[track_caller]
    fn covers(&self, words: &str) -> &Self {
        assert_eq!(words.split(' ').find(|word| !self.has(word)), None, "{}", self.0);
        self
    }

    #[track_caller]
    fn misses(&self, words: &str) -> &Self {
        assert!(!self.0.is_empty());
        assert_eq!(words.split(' ').find(|word| self.has(word)), None, "{}", self.0);
        self
    }
}
