//! The routes that Calico, Cilium and flannel make, made here by hand.

use super::*;

/// A link that is up, and leads nowhere.
fn link(name: &str) -> String {
    let peer = format!("x{}", &name[..name.len().min(14)]);
    format!("link add {name} up type veth peer name {peer}\nlink set {peer} up\n")
}

#[test]
fn routes_of_the_cni_count_and_no_others() {
    let lab = Lab::new();
    lab.node.write("root/etc/hostname", "");
    let links = ["cilium_host", "vxlan.calico", "cali0123456789a", "lxc0123456789ab", "lxcbr0"];
    lab.node.ip(&links.map(link).concat());
    lab.node.ip("tuntap add california mode tap\nlink set california up\n\
        address add 10.0.0.5/32 dev cilium_host");
    let routes = [
        ("10.0.1.0/24 via 10.0.0.5 dev cilium_host", "10.0.1.9:4443", true),
        ("fd10:1::/64 dev cilium_host", "[fd10:1::9]", true),
        ("10.3.0.9 dev lxc0123456789ab", "10.3.0.9", true),
        ("10.4.0.0/26 dev vxlan.calico", "10.4.0.9", true),
        ("10.5.0.9 dev cali0123456789a", "10.5.0.9", true),
        ("blackhole 10.6.0.0/26 proto bird", "10.6.0.9", true),
        ("10.7.0.0/26 via 10.1.0.2 proto bird", "10.7.0.9", true),
        ("10.8.0.0/16 via 10.1.0.2 proto bird", "10.8.0.9", false),
        ("198.51.100.0/24 via 10.1.0.2 proto bird", "198.51.100.9", false),
        ("10.9.0.0/26 dev california proto bird", "10.9.0.9", false),
        ("10.10.0.0/24 dev california", "10.10.0.9", false),
        ("10.11.0.0/24 dev lxcbr0", "10.11.0.9", false),
        ("blackhole 10.12.0.0/26", "10.12.0.9", false),
        ("10.13.0.0/24 dev cilium_host table 200", "10.13.0.9", false),
        ("10.0.0.0/8 via 10.1.0.2", "10.14.0.9", false),
        ("default dev cilium_host", "192.0.2.9", false),
        // It comes last because, in one batch, `ip` takes a later `bird` for this number.
        ("blackhole fd10:6::/122 proto 80", "[fd10:6::9]", true),
    ];
    lab.node.ip(&routes.map(|(route, ..)| format!("route add {route}\n")).concat());

    for (route, target, counts) in routes {
        let answer = explain(&lab.node, "root", target);
        assert_eq!(answer["route"] == "direct", counts, "{route}: {answer}");
    }
    let in_pod = lab.node.firsthop().env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    let flags = ["explain", "--upstream", CORP_IP, "--root", &lab.node.path("root"), "10.14.0.9"];
    let said = in_pod.args(flags).run().stdout();
    assert!(said.contains("route to-worker"), "{said}");
}

#[test]
fn blocks_are_followed_and_a_pod_that_starts_makes_no_new_table() {
    let lab = Lab::new();
    let (_origin, squid, _pod) = (lab.origin(), lab.squid().start(), Origin::http(&lab.worker, 80));
    lab.node.write("root/etc/rancher/k3s/config.yaml", "cluster-cidr: 10.42.0.0/16");
    let listen = format!("listen = [{{ address = '{NODE_IP}:3128', pods = true }}]");
    let (config, root) = (lab.node.write("config.toml", listen), lab.node.path("root"));
    let flags = ["--upstream", &squid.url(), "--root", &root, "--config", &config];
    let firsthop = lab.firsthop(flags.into_iter().chain(["--log-level", "debug"]));
    let as_pod = || {
        let curl = lab.worker.program("curl").args(["--fail", "--interface", WORKER_ROUTED_IP]);
        curl.args(["--proxy", &firsthop.url(), HTTP_ORIGIN]).run()
    };
    let tables = || firsthop.log().matches("discovered rules changed").count();
    assert!(as_pod().failure().contains("403"));

    let before = tables();
    lab.node.ip(&format!("route add 10.2.0.0/26 via {WORKER_IP} proto bird"));
    wait_until("the block's rule", || tables() > before);
    assert_eq!(as_pod().stdout(), GREETING);
    let direct = lab.curl(&firsthop.url(), &format!("http://{WORKER_ROUTED_IP}/"));
    assert_eq!(direct.run().stdout(), GREETING);

    // One pod is in the block, and one in the cluster's own network.
    lab.node.ip(&format!(
        "{}route add 10.2.0.9 dev cali1\nroute add 10.42.0.9 dev cali1",
        link("cali1")
    ));
    // This one is announced later than both, and needs a table.
    lab.node.ip("address add 10.99.0.1/32 dev lo");
    wait_until("the address's rule", || tables() > before + 1);
    let rules = |event: Value| {
        event["rules"].as_u64().filter(|_| event["message"] == "discovered rules changed")
    };
    let sizes: Vec<_> = firsthop.events().into_iter().filter_map(rules).skip(before).collect();
    assert_eq!(sizes, [sizes[0], sizes[0] + 1]);

    lab.node.ip("route delete 10.2.0.0/26");
    wait_until("the block's end", || !as_pod().status.success());
    assert!(squid.finish().iter().all(|access| access.target == HTTP_ORIGIN));
}
