//! Names and addresses of Services, which only the cluster's DNS knows. That is CoreDNS, with a
//! file of hosts in place of an API server.

use super::*;

/// A node whose own DNS is dnsmasq, and web servers that play a Service and the corporate proxy.
struct Site {
    lab: Lab,
    parent: Origin,
    cluster_dns: Option<Process>,
    _site_dns: Process,
    _service: Origin,
}

impl Site {
    fn new() -> Self {
        let lab = Lab::new();
        let names = ["web.default", "docker.io", "git.acme", "many.default"];
        let mut hosts =
            names.map(|name| format!("{WORKER_ROUTED_IP} {name}.svc.k.example\n")).concat();
        // These do not fit a datagram.
        hosts.extend((1..=100).map(|it| format!("10.2.9.{it} many.default.svc.k.example\n")));
        let hosts = lab.worker.write("services", hosts);
        let known =
            format!(".:53 {{\nlog\nhosts {hosts} {{\nfallthrough\n}}\nforward . 127.0.0.1:54\n}}");
        let corefile = format!("{known}\n.:54 {{\ntemplate ANY ANY {{\nrcode NXDOMAIN\n}}\n}}\n");
        let corefile = lab.worker.write("Corefile", corefile);
        let cluster_dns = lab.worker.program("coredns").args(["-conf", &corefile]).spawn();
        let site_dns =
            lab.node.program("dnsmasq").args(["--no-daemon", "--no-resolv", "--no-hosts"]);
        let site_dns = (site_dns.args(["--conf-file=/dev/null", "--local=/#/"]))
            .arg(format!("--host-record=git.acme,{ORIGIN_IP}"))
            .spawn();
        cluster_dns.wait_for_port(53);
        site_dns.wait_for_port(53);
        lab.node.write("config.toml", "timeouts.lookup = '10s'");
        let (parent, _service) = (Origin::http(&lab.corp, 3128), Origin::http(&lab.worker, 80));
        Self { lab, parent, cluster_dns: Some(cluster_dns), _site_dns: site_dns, _service }
    }

    fn command(&self, command: &str) -> Program {
        let (config, root) = (self.lab.node.path("config.toml"), self.lab.node.path("root"));
        let flags =
            ["--config", &config, "--root", &root, "--upstream", &format!("{CORP_IP}:3128")];
        self.lab.node.firsthop().arg(command).args(flags)
    }

    #[track_caller]
    fn assert_ways(&self, way: &str, hosts: &[&str]) {
        for host in hosts {
            let before = self.parent.requests().len();
            let output = self.lab.curl("http://127.0.0.1:3128", &format!("http://{host}/")).run();
            let taken = match output.status.success() {
                _ if self.parent.requests().len() > before => "upstream",
                true => "direct",
                false => "nowhere",
            };
            assert_eq!(taken, way, "{host}: {output:?}");
        }
    }
}

#[test]
fn a_node_asks_the_clusters_dns_for_its_names_and_for_no_public_one() {
    let mut site = Site::new();
    site.lab.node.write("resolv.conf", "nameserver 127.0.0.1\n");
    site.lab.node.write("root/etc/kubernetes/kubelet.conf", "");
    let kubelet = format!("clusterDNS: [{WORKER_IP}]\nclusterDomain: k.example\n");
    site.lab.node.write("root/var/lib/kubelet/config.yaml", kubelet);
    let firsthop = Firsthop::start(site.command("run"));

    site.assert_ways("direct", &["web.default.svc.k.example", "web.default.svc", "web.default"]);
    site.assert_ways("upstream", &["docker.io", "git.acme", "registry.corp", "other.default"]);
    site.assert_ways("nowhere", &["other.default.svc"]);
    let explained = site.command("explain").args(["--json", "many.default"]).run().stdout();
    assert!((1..=100).all(|it| explained.contains(&format!("\"10.2.9.{it}\""))), "{explained}");
    let cluster_dns = site.cluster_dns.take().unwrap();
    let asked = || cluster_dns.stdout();
    wait_until("the last query in the log", || asked().contains("many.default"));
    assert!(["docker", "acme", "corp"].iter().all(|it| !asked().contains(it)), "{}", asked());

    firsthop.stop();
    drop(cluster_dns);
    wait_until("the end of CoreDNS", || !site.lab.worker.listens_on(53));
    let _firsthop = Firsthop::start(site.command("run"));
    site.assert_ways("direct", &["web.default", "web.default.svc"]);
    site.assert_ways("nowhere", &["new.default"]);
    site.assert_ways("upstream", &["docker.io", "git.acme", "registry.corp"]);
}

#[test]
fn a_sidecar_that_knows_no_network_asks_about_names_and_addresses() {
    let site = Site::new();
    let search = "search default.svc.k.example svc.k.example k.example\noptions ndots:5";
    for file in ["resolv.conf", "root/etc/resolv.conf"] {
        site.lab.node.write(file, format!("nameserver {WORKER_IP}\n{search}\n"));
    }
    let _firsthop = Firsthop::start(site.command("run").env("KUBERNETES_SERVICE_HOST", NODE_IP));

    site.assert_ways("direct", &["web", "web.default", "web.default.svc", WORKER_ROUTED_IP]);
    site.assert_ways("upstream", &["docker.io", "other.default", "10.2.0.6"]);
}
