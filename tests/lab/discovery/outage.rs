//! The worst outage of a real API server: no packet tells of it, and the cluster that returns is an
//! older one.

use super::*;

#[test]
fn a_dead_link_and_a_restored_cluster_are_both_noticed() {
    let lab = Lab::new();
    let cluster = lab.cluster(&[], &[]);
    // Each write takes the version further than the next cluster will get.
    let writes = (0..500).map(|it| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": format!("c{it}")}}));
    let writes = json!({"apiVersion": "v1", "kind": "List", "items": writes.collect::<Vec<_>>()});
    let create = cluster.kubectl(&["create", "--validate=false", "--filename=-"]);
    create.stdin(writes.to_string()).run().stdout();
    cluster.add_node("before.example", &[]);
    lab.node.write("root/etc/hostname", "");
    let (root, kubeconfig) = (lab.node.path("root"), &cluster.kubeconfig);
    let upstream = format!("{CORP_IP}:3128");
    let firsthop =
        lab.firsthop(["--upstream", &upstream, "--root", &root, "--kubeconfig", kubeconfig]);
    firsthop.wait_for_event(|event| {
        event["message"] == "discovery in step" && event["source"] == "Nodes"
    });
    let nft = |rules: &str| lab.node.program("nft").arg(rules).run().stdout();

    // The connections that are open now lose every packet, so only keep-alive can end them.
    let open = || {
        let filter = ["-Htnp", "state", "established", "dport", "=", ":6443"];
        let sockets = lab.node.program("ss").args(filter).run().stdout();
        let own = sockets.lines().filter(|line| line.contains("firsthop"));
        own.filter_map(|line| line.split_whitespace().nth(2)?.rsplit(':').next())
            .collect::<Vec<_>>()
            .join(",")
    };
    let ports = open();
    nft(&format!(
        "add table inet cut; add chain inet cut in {{ type filter hook input priority 0; }}; \
        add rule inet cut in tcp sport {{ {ports} }} drop; add rule inet cut in tcp dport {{ {ports} }} drop"
    ));
    drop(cluster);
    wait_until("the cluster's end", || !lab.node.listens_on(6443) && !lab.node.listens_on(2379));
    lab.node.program("rm").args(["-r", "/run/etcd"]).run().stdout();
    let cluster = lab.cluster(&[], &[]);
    cluster.add_node("after.example", &[]);

    wait_until("a new list", || stored(&lab).contains("after.example"));
    assert!(!stored(&lab).contains("before.example"));
    firsthop.wait_for_log("Too large resource version");
}
