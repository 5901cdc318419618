//! Discovery among real programs, with no bypass entry anywhere.

mod cni;
mod first_start;
mod outage;
mod services;

use std::fs;
use std::os::unix::fs::MetadataExt as _;

use serde_json::{Value, json};

use crate::support::*;

/// Not 10250, which goes direct by a built-in rule whatever is discovered.
const KUBELET_PORT: u16 = 20250;

/// An API server is costly to start, so this one test tells the whole story.
#[test]
fn cluster_works_with_nothing_but_an_upstream() {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().start());
    let worker = lab.cluster_ca.server(&["worker"]);
    let _kubelets = [10250, KUBELET_PORT].map(|port| Kubelet::start(&lab.worker, port, &worker));
    lab.node.write("root/usr/local/bin/k3s", "");
    let start = || lab.firsthop(["--upstream", &squid.url(), "--root", &lab.node.path("root")]);

    // As on a node: firsthop first, then the API server, then the credentials.
    let firsthop = start();
    let mut cluster = lab.cluster(&[("HTTPS_PROXY", &firsthop.url())], &[]);
    add_node(&cluster, "old", 10250);
    // The API server's own roles let this user list Nodes, as they do in k3s.
    let kube_proxy = cluster.kubeconfig_for(&lab.cluster_ca.client("system:kube-proxy", "none"));
    let credentials = "root/var/lib/rancher/k3s/agent/kubeproxy.kubeconfig";
    let credentials = lab.node.write(credentials, fs::read(kube_proxy).unwrap());
    wait_until("the first list", || stored(&lab).contains("old.nodes.example"));
    assert_logs(&cluster, "old");
    add_node(&cluster, "new", 10250);
    assert_logs(&cluster, "new");

    add_node(&cluster, "moved", KUBELET_PORT);
    add_node(&cluster, "gone", KUBELET_PORT);
    let cidr = json!({"metadata": {"name": "more"}, "spec": {"cidrs": ["10.44.0.0/16"]}});
    cluster.request("POST", "/apis/networking.k8s.io/v1/servicecidrs", Some(&cidr));
    wait_until("the watches", || {
        ["gone.nodes", "10.44.0.0/16"].iter().all(|it| stored(&lab).contains(it))
    });
    assert_logs(&cluster, "moved");
    cluster.request("DELETE", "/api/v1/nodes/gone.nodes.example", None);
    wait_until("the deletion", || !stored(&lab).contains("gone.nodes"));
    a_node_cannot_capture_the_origin(&lab, &cluster, &firsthop);
    kubeadm_worker_reads_the_config_map(&lab, &cluster);

    // Nothing listens on the port that the credentials now name.
    firsthop.stop();
    let working = fs::read_to_string(&credentials).unwrap();
    fs::write(&credentials, working.replace(":6443", ":6444")).unwrap();
    let firsthop = start();
    for pod in ["old", "new", "moved"] {
        assert_logs(&cluster, pod);
    }
    add_node(&cluster, "missed", 10250);
    fs::write(&credentials, working).unwrap();
    wait_until("the API's return", || stored(&lab).contains("missed.nodes"));
    assert_logs(&cluster, "missed");

    // The API server's connections are logged when they end.
    cluster.stop_api();
    let moved = firsthop.connection(&format!("moved.nodes.example:{KUBELET_PORT}"));
    assert_eq!(moved["route"], "direct");
    let seen: Vec<_> = squid.finish().into_iter().map(|access| access.target).collect();
    assert_eq!(seen, ["origin.web.example:443"]);
}

/// A Node that no resolver knows, on no subnet of the node's, and a pod of the same short name.
fn add_node(cluster: &Cluster, name: &str, port: u16) {
    let full = format!("{name}.nodes.example");
    let status = json!({
        "addresses": [
            {"type": "Hostname", "address": full},
            {"type": "InternalIP", "address": WORKER_ROUTED_IP},
        ],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    });
    cluster.add_pod(name, &full);
    cluster.request(
        "POST",
        "/api/v1/nodes",
        Some(&json!({"metadata": {"name": full}, "status": status})),
    );
}

#[track_caller]
fn assert_logs(cluster: &Cluster, pod: &str) {
    assert_eq!(cluster.kubectl(&["logs", pod]).run().stdout(), Kubelet::log_of(pod));
}

fn stored(lab: &Lab) -> String {
    fs::read_to_string(lab.node.path("state/cluster.json")).unwrap_or_default()
}

fn a_node_cannot_capture_the_origin(lab: &Lab, cluster: &Cluster, firsthop: &Firsthop) {
    let status = json!({
        "addresses": [
            {"type": "InternalIP", "address": WORKER_IP},
            {"type": "ExternalIP", "address": ORIGIN_IP},
        ],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 443}},
    });
    let node = json!({"metadata": {"name": ORIGIN_NAME}, "spec": {"podCIDR": "128.0.0.0/1"}, "status": status});
    cluster.request("POST", "/api/v1/nodes", Some(&node));
    firsthop.wait_for_log("ignoring 128.0.0.0/1");
    assert_eq!(lab.curl(&firsthop.url(), HTTPS_ORIGIN).run().stdout(), GREETING);
}

/// kubeadm itself uploads the ConfigMap, and the Role that lets a kubelet get it.
fn kubeadm_worker_reads_the_config_map(lab: &Lab, cluster: &Cluster) {
    let config = lab.node.write("kubeadm.yaml", kubeadm_config());
    let upload = ["init", "phase", "upload-config", "kubeadm", "--config", &config, "--kubeconfig"];
    lab.node.program("kubeadm").args(upload).arg(&cluster.kubeconfig).run().stdout();
    let kubelet = cluster.kubeconfig_for(&lab.cluster_ca.client("system:node:w", "system:nodes"));
    lab.node.write("worker/etc/kubernetes/kubelet.conf", fs::read(kubelet).unwrap());

    for target in ["10.244.9.9", "10.100.0.1", "a.svc.kubeadm.example", "cp.example:6443"] {
        let origin = || explain(&lab.node, "worker", target)["origin"].clone();
        // On a busy machine one look may run out of time.
        wait_until(target, || origin() == "ConfigMap kubeadm-config");
    }
}

fn kubeadm_config() -> String {
    let version = "kubeadm.k8s.io/v1beta4";
    let init = json!({
        "apiVersion": version,
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": "10.9.0.1"},
        "nodeRegistration": {"criSocket": "unix:///run/none.sock"},
    });
    let cluster = json!({
        "apiVersion": version,
        "kind": "ClusterConfiguration",
        "kubernetesVersion": "v1.34.0",
        "controlPlaneEndpoint": "cp.example:6443",
        "networking": {
            "podSubnet": "10.244.0.0/16",
            "serviceSubnet": "10.100.0.0/16",
            "dnsDomain": "kubeadm.example",
        },
    });
    format!("{init}\n---\n{cluster}\n")
}

fn explain(host: &Host, root: &str, target: &str) -> Value {
    let flags = [
        "--upstream",
        "http://192.168.50.1:3128",
        "--state-dir",
        "none",
        "--root",
        &host.path(root),
    ];
    let output = host.firsthop().args(["explain", "--json", target]).args(flags).run().stdout();
    serde_json::from_str(&output).unwrap()
}

#[test]
fn manifests_that_kubeadm_writes_give_its_networks() {
    let lab = Lab::new();
    let config = lab.node.write("kubeadm.yaml", kubeadm_config());
    let root = lab.node.write("root/etc/hostname", "").replace("/etc/hostname", "");
    lab.node.write("root/kubeadm.yaml", fs::read(config).unwrap());
    let phase =
        ["init", "phase", "control-plane", "all", "--config=/kubeadm.yaml", "--rootfs", &root];
    lab.node.program("kubeadm").args(phase).run().stdout();

    for (target, flag) in [
        ("10.244.9.9", "cluster-cidr"),
        ("10.100.0.1", "service-cluster-ip-range"),
        ("10.9.0.1:6443", "advertise-address"),
        ("a.svc.kubeadm.example", "service-account-issuer"),
    ] {
        let answer = explain(&lab.node, "root", target);
        assert!(answer["origin"].as_str().is_some_and(|it| it.starts_with(flag)), "{answer}");
    }
    assert_eq!(explain(&lab.node, "root", "10.96.0.1")["route"], "upstream");
}

#[test]
fn new_address_and_its_subnet_go_direct_under_the_running_daemon() {
    let lab = Lab::new();
    let squid = lab.squid().start();
    let root = lab.node.path("root");
    lab.node.write("root/etc/hostname", "");
    let flags = ["--upstream", &squid.url(), "--root", &root, "--log-level", "debug"];
    let firsthop = lab.firsthop(flags);
    let _servers = [&lab.node, &lab.worker].map(|host| Origin::http(host, 6443));
    // Plain requests, which leave pooled connections from the old address behind.
    let curl = |address: &str| lab.curl(&firsthop.url(), &format!("http://{address}:6443/")).run();
    let rebuilds = || firsthop.log().matches("discovered rules changed").count();
    let change = |commands| {
        let before = rebuilds();
        lab.node.ip(commands);
        wait_until("new rules", || rebuilds() > before);
    };

    lab.worker.ip("address add 172.28.0.1/16 dev to-node");
    change("address add 172.28.7.7/16 dev to-worker");
    assert_eq!([curl("172.28.7.7").stdout(), curl("172.28.0.1").stdout()], [GREETING; 2]);
    change("address delete 172.28.7.7/16 dev to-worker");
    curl("172.28.0.1").failure();
    change("address add 172.28.9.9/16 dev to-worker");
    assert_eq!([curl("172.28.9.9").stdout(), curl("172.28.0.1").stdout()], [GREETING; 2]);

    let seen: Vec<_> = squid.finish().into_iter().map(|access| access.target).collect();
    assert_eq!(seen, ["http://172.28.0.1:6443/"]);
}

#[test]
fn subnet_without_carrier_or_of_vast_size_stays_upstream() {
    let lab = Lab::new();
    lab.node.write("root/etc/hosts", "127.0.1.1 node.corp.example node ads.example\n");
    lab.node.ip(
        "link add docker0 up type veth peer name down\naddress add 172.17.0.1/16 dev docker0\n\
        link add eth1 up type veth peer name up0\nlink set up0 up\n\
        address add 10.8.0.6 peer 10.8.0.5/32 dev eth1\n\
        address add fd05::2/64 dev eth1 nodad\naddress add 12.0.0.1/7 dev eth1",
    );
    let route = |target| explain(&lab.node, "root", target)["route"].clone();
    for target in ["172.17.0.1", "10.8.0.6", "[fd05::9]", "12.0.0.1", "node.corp.example"] {
        assert_eq!(route(target), "direct", "{target}");
    }
    for target in ["172.17.0.2", "10.8.0.5", "13.0.0.1", "ads.example"] {
        assert_eq!(route(target), "upstream", "{target}");
    }
}

#[test]
fn unprivileged_daemon_follows_what_only_the_discover_unit_can_read() {
    let lab = Lab::new();
    let (_origin, squid) = (Origin::http(&lab.worker, 80), lab.squid().start());
    let systemd = Systemd::boot(&lab.node);
    systemd.write(
        "/etc/firsthop/config.toml",
        0o644,
        format!("[[upstream]]\nurl = '{}'\n", squid.url()),
    );
    let configure = |text| systemd.write("/etc/rancher/k3s/config.yaml", 0o600, text);
    configure("cluster-cidr: 10.2.0.0/16\n");
    systemd.systemctl("start firsthop");

    let curl = lab.curl("http://127.0.0.1:3128", &format!("http://{WORKER_ROUTED_IP}/"));
    assert_eq!(curl.run().stdout(), GREETING);
    let directory = systemd.path("/var/lib/firsthop-discover");
    configure("cluster-cidr: 10.2.0.0/16\ncluster-domain: k.example\n");
    let published = || fs::read_to_string(directory.join("cluster.json")).unwrap();
    wait_until("the change is published", || published().contains("k.example"));
    let metadata = fs::metadata(&directory).unwrap();
    assert_eq!((metadata.uid(), metadata.mode() & 0o777), (0, 0o755));

    systemd.systemctl("reload firsthop");
    wait_until("both have reloaded", || systemd.journal().matches("reloaded").count() >= 2);
    assert!(!systemd.journal().contains("permission denied"));
    assert!(squid.finish().is_empty());

    // The daemon's user may test the lock of root's process.
    systemd.systemctl("kill --signal=KILL firsthop-discover");
    wait_until("the daemon notices", || systemd.journal().contains("has stopped, or cannot write"));
    for command in ["verify --man=no", "security --offline=true --threshold=20"] {
        let analyze = systemd.program("systemd-analyze").args(command.split(' '));
        let output = analyze.arg("/etc/systemd/system/firsthop-discover.service").run();
        assert!(output.status.success() && !output.stderr.contains("firsthop"), "{output:#?}");
    }
}
