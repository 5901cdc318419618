//! Discovery from an API server that a test plays by hand.

use std::io::Write as _;
use std::sync::{Arc, mpsc};

use super::publisher::Publisher;
use super::*;

/// Hands each request for Nodes to the test, and has no other resource.
struct Api {
    server: Server,
    requests: mpsc::Receiver<(Request, Wire)>,
}

impl Api {
    fn start(tls: Option<Arc<rustls::ServerConfig>>) -> Self {
        let (sender, requests) = mpsc::channel();
        let server = Server::scripted(move |wire| {
            let wire = match &tls {
                Some(config) => wire.tls_server(config.clone()),
                None => Ok(wire),
            };
            let Ok(mut wire) = wire else { return };
            while let Some(request) = wire.request() {
                if request.target.starts_with("/api/v1/nodes") {
                    return drop(sender.send((request, wire)));
                }
                wire.respond("404 Not Found", &[], "");
            }
        });
        Self { server, requests }
    }

    fn kubeconfig(&self) -> String {
        kubeconfig(json!({"server": self.server.at("")}), json!({"tokenFile": "token"}))
    }

    #[track_caller]
    fn expect(&self, query: &str) -> (Request, Wire) {
        let (request, wire) = self.requests.recv_timeout(PATIENCE).expect(query);
        assert_mentions(&request.target, &[query]);
        (request, wire)
    }

    #[track_caller]
    fn answer(&self, query: &str, status: &str, body: Value) -> Request {
        let (request, mut wire) = self.expect(query);
        wire.respond(status, &["Connection: close"], body.to_string());
        request
    }

    #[track_caller]
    fn list(&self, networks: &[u8]) -> Request {
        let items: Vec<_> = networks.iter().map(|&network| node_object(network)).collect();
        self.answer(
            "limit=",
            "200 OK",
            json!({"metadata": {"resourceVersion": "1"}, "items": items}),
        )
    }

    #[track_caller]
    fn watch(&self, from: u8) -> Wire {
        let (request, mut wire) = self.expect("watch=true");
        assert!(request.target.ends_with(&format!("resourceVersion={from}")), "{}", request.target);
        wire.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
        wire
    }

    /// A proxy that has listed the Node with 127.1.0.0/16, and its watch.
    fn followed(&self, parent: &Parent) -> (Proxy, Wire) {
        let node = node(parent).file("kubeconfig", self.kubeconfig()).file("token", "token-one\n");
        let proxy = node.flag("--kubeconfig", "kubeconfig").flag("--log-level", "debug").start();
        self.list(&[1]);
        let watch = self.watch(1);
        eventually("the Node counts", || is_direct(&proxy, 1));
        (proxy, watch)
    }
}

fn node_object(network: u8) -> Value {
    json!({
        "metadata": {"name": format!("n{network}.example"), "resourceVersion": network.to_string()},
        "spec": {"podCIDRs": [format!("127.{network}.0.0/16")]},
    })
}

fn event(change: &str, object: Value) -> String {
    format!("{}\n", json!({"type": change, "object": object}))
}

#[test]
fn credentials_that_appear_later_are_used_and_every_page_is_read() {
    let (parent, ca) = (Parent::accepting(), Authority::new("cluster"));
    let api = Api::start(Some(ca.issue("api.example").server_for(Some(&ca))));
    let proxy = node(&parent).file(K3S_CONFIG, "").start();

    let client = ca.issue("kube-proxy");
    let cluster = json!({
        "server": format!("https://{}", api.server),
        "tls-server-name": "api.example",
        "certificate-authority": "/var/lib/rancher/k3s/agent/server-ca.crt",
    });
    let user = json!({"client-certificate": "client.crt", "client-key": "client.key"});
    proxy.write(K3S_KUBECONFIG, kubeconfig(cluster, user));
    for (name, text) in [
        ("server-ca.crt", ca.pem()),
        ("client.crt", client.certificate),
        ("client.key", client.key),
    ] {
        proxy.write(&format!("root/var/lib/rancher/k3s/agent/{name}"), text);
    }
    api.answer(
        "limit=",
        "200 OK",
        json!({"metadata": {"continue": "a+b"}, "items": [node_object(1)]}),
    );
    let last = json!({"metadata": {"resourceVersion": "7"}, "items": [node_object(2)]});
    api.answer("continue=a%2Bb", "200 OK", last);
    let _watch = api.watch(7);

    eventually("both Nodes count", || is_direct(&proxy, 1) && is_direct(&proxy, 2));
    assert!(!parent.targets().contains(&api.server.to_string()));
}

#[test]
fn server_that_the_authority_did_not_sign_gets_no_token_unless_the_kubeconfig_says_so() {
    let parent = Parent::accepting();
    let api = Api::start(Some(Authority::new("other").issue("127.0.0.1").server()));
    let config = |skip: bool| {
        let server = format!("https://{}", api.server);
        let cluster = json!({"server": server, "certificate-authority": "ca", "insecure-skip-tls-verify": skip});
        kubeconfig(cluster, json!({"token": "t"}))
    };
    let node =
        node(&parent).file("ca", Authority::new("cluster").pem()).file("kubeconfig", config(false));
    let proxy = node.flag("--kubeconfig", "kubeconfig").start();
    proxy.wait_for(|line| line.mentions("Nodes") && line.mentions("certificate"));
    assert!(api.requests.try_recv().is_err());

    proxy.write("kubeconfig", config(true));
    assert_eq!(api.list(&[]).head.field("authorization"), Some("Bearer t"));
}

#[test]
fn watch_adds_and_removes_nodes_and_a_heartbeat_rebuilds_nothing() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let (mut proxy, mut watch) = api.followed(&parent);

    let mut heartbeat = node_object(1);
    heartbeat["status"] = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    watch.send_chunk(event("MODIFIED", heartbeat));
    watch.send_chunk(event("BOOKMARK", json!({"metadata": {"resourceVersion": "9"}})));
    watch.send("0\r\n\r\n");
    drop(watch);
    let mut watch = api.watch(9);

    let added = event("ADDED", node_object(2));
    watch.send_chunk(&added[..20]);
    watch.send_chunk(&added[20..]);
    eventually("the new Node counts", || is_direct(&proxy, 2));
    watch.send_chunk(event("DELETED", node_object(1)));
    eventually("the deleted Node goes", || !is_direct(&proxy, 1));
    // The host's own addresses may change at any time, so only the Nodes' changes are counted.
    assert_eq!(proxy.stop().matches("Nodes changed").count(), 3);
}

#[test]
fn no_failure_of_the_api_empties_the_table() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let (proxy, mut watch) = api.followed(&parent);

    watch.send_chunk(event("ERROR", json!({"kind": "Status", "status": "Failure", "code": 410})));
    api.answer("limit=", "403 Forbidden", json!({"message": "nodes is forbidden\u{1b}[2J"}));
    proxy.wait_for(|line| line.mentions("nodes is forbidden?[2J"));
    api.answer("limit=", "200 OK", json!({"error": "this is a login page"}));
    api.answer("limit=", "200 OK", json!({"metadata": {"continue": "next"}, "items": []}));
    api.answer("continue=next", "410 Gone", json!({}));
    assert!(is_direct(&proxy, 1));

    api.list(&[2]);
    eventually("the list replaces the Nodes", || is_direct(&proxy, 2) && !is_direct(&proxy, 1));
}

#[test]
fn failed_watch_is_resumed_and_only_a_version_that_is_gone_costs_a_list() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let (proxy, mut watch) = api.followed(&parent);
    watch.send_chunk(event("ADDED", node_object(2)));
    eventually("the new Node counts", || is_direct(&proxy, 2));

    watch.reset();
    api.answer("watch=true", "503 Service Unavailable", json!({}));
    api.answer("watch=true", "403 Forbidden", json!({}));
    // A cluster that has been restored takes a watch from its future, and then says nothing.
    let _silent = api.watch(2);
    let future = json!({"details": {"causes": [{"reason": "ResourceVersionTooLarge"}]}});
    api.answer("NotOlderThan&resourceVersion=2", "504 Gateway Timeout", future);
    api.list(&[1, 3]);
    eventually("it is in step again", || is_direct(&proxy, 3) && !is_direct(&proxy, 2));
}

#[test]
fn retry_after_is_waited_out_and_the_same_request_follows() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let (proxy, mut watch) = api.followed(&parent);
    let waits = |query: &str, refuse: &mut dyn FnMut()| {
        let began = Instant::now();
        refuse();
        let next = api.expect(query).1;
        assert!(began.elapsed() >= Duration::from_secs(3), "{query} came too soon");
        next
    };
    let busy = |wire: &mut Wire| _ = wire.respond("429 Too Many Requests", &["Retry-After: 3"], "");

    let in_watch = event("ERROR", json!({"code": 429, "details": {"retryAfterSeconds": 3}}));
    let mut next = waits("watch=true", &mut || _ = watch.send_chunk(&in_watch));
    waits("watch=true", &mut || busy(&mut next)).respond("410 Gone", &[], "");
    let first = json!({"metadata": {"continue": "next"}, "items": [node_object(2)]});
    api.answer("limit=", "200 OK", first);
    let mut next = api.expect("continue=next").1;
    let last = json!({"items": [node_object(3)]}).to_string();
    waits("continue=next", &mut || busy(&mut next)).respond("200 OK", &[], last);

    eventually("both pages count", || is_direct(&proxy, 2) && is_direct(&proxy, 3));
}

#[test]
fn list_comes_compressed_from_the_watch_cache_and_inflates_only_so_far() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let (proxy, mut watch) = api.followed(&parent);
    let answer = |items: &[String]| {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        write!(gzip, r#"{{"items":[{}]}}"#, items.join(",")).unwrap();
        let (request, mut wire) = api.expect("limit=100&resourceVersion=0");
        assert_eq!(request.head.field("accept-encoding"), Some("gzip"));
        wire.respond("200 OK", &["Content-Encoding: gzip"], gzip.finish().unwrap());
        wire
    };
    let padded = |network, mib: usize| format!("{}{}", " ".repeat(mib << 20), node_object(network));

    watch.send_chunk(event("ERROR", json!({"code": 410})));
    let _wire = answer(&[padded(2, 17)]);
    proxy.wait_for(|line| line.mentions("an object of more than 16 MiB"));
    assert!(is_direct(&proxy, 1) && !is_direct(&proxy, 2));
    let _wire = answer(&[padded(2, 9), padded(3, 9)]);
    eventually("the list counts", || is_direct(&proxy, 2) && is_direct(&proxy, 3));
}

#[test]
fn rotated_token_is_read_again() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let (proxy, watch) = api.followed(&parent);
    proxy.write("token", "token-two\n");
    drop(watch);
    eventually("the new token is sent", || {
        let request = api.answer("nodes", "401 Unauthorized", json!({}));
        request.head.field("authorization") == Some("Bearer token-two")
    });
    assert!(!proxy.log().contains("token-two"));
}

#[test]
fn nodes_outlast_a_restart_with_no_api_and_no_credentials() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let (mut proxy, _watch) = api.followed(&parent);
    let stored = || fs::read_to_string(proxy.path("state/cluster.json")).unwrap_or_default();
    eventually("the Node is stored", || stored().contains("n1.example"));
    assert!(!stored().contains("token-one"), "the token is stored");
    proxy.stop();

    api.server.stop();
    assert!(is_direct(&proxy.start(), 1));
    fs::remove_file(proxy.path("kubeconfig")).unwrap();
    assert!(is_direct(&proxy.start(), 1));
}

#[test]
fn pod_follows_nodes_with_its_service_account() {
    let (parent, ca) = (Parent::accepting(), Authority::new("cluster"));
    let api = Api::start(Some(ca.issue("127.0.0.1").server()));
    let _proxy = node(&parent)
        .file("root/var/run/secrets/kubernetes.io/serviceaccount/token", "pod")
        .file("root/var/run/secrets/kubernetes.io/serviceaccount/ca.crt", ca.pem())
        .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .env("KUBERNETES_SERVICE_PORT", api.server.address().port())
        .start();
    assert_eq!(api.list(&[]).head.field("authorization"), Some("Bearer pod"));
}

#[test]
fn daemon_follows_the_file_of_firsthop_discover() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let proxy = node(&parent).start();
    let discover = Builder::clone(&proxy).file("kubeconfig", api.kubeconfig()).file("token", "t");
    let discover = Publisher::start(&discover.flag("--kubeconfig", "kubeconfig"));

    api.list(&[1]);
    let mut watch = api.watch(1);
    eventually("the Node counts", || is_direct(&proxy, 1));
    watch.send_chunk(event("ADDED", node_object(2)) + &event("DELETED", node_object(1)));
    eventually("the changes count", || is_direct(&proxy, 2) && !is_direct(&proxy, 1));

    drop(discover);
    proxy.write(PUBLISHED, "{");
    proxy.wait_for(|line| line.mentions("cluster.json: damaged"));
    assert!(is_direct(&proxy, 2));
}

/// A write to a file that stays open is as silent as a mount, and needs no privilege.
#[test]
fn awaited_credentials_are_found_unannounced() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let node = node(&parent).file(K3S_CONFIG, "cluster-cidr: 127.1.0.0/16");
    let node = node.file(K3S_KUBECONFIG, "");
    let mut file = fs::File::create(node.path(K3S_KUBECONFIG)).unwrap();
    let proxy = node.start();
    // The look that forgets a rule is the last that anything calls for.
    proxy.write(K3S_CONFIG, "cluster-cidr: 127.2.0.0/16");
    eventually("the old rule goes", || !is_direct(&proxy, 1));

    let config = kubeconfig(json!({"server": api.server.at("")}), json!({}));
    file.write_all(config.as_bytes()).unwrap();
    api.requests.recv_timeout(Duration::from_secs(40)).expect("a list before the minute's look");
}

#[test]
fn reload_keeps_the_nodes_and_binds_the_api_client() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let node = node(&parent).file("kubeconfig", api.kubeconfig()).file("token", "t");
    let proxy = node.without("--state-dir").flag("--kubeconfig", "kubeconfig");
    let proxy = proxy.config("state_dir = 'old'").start();
    api.list(&[1]);
    let _watch = api.watch(1);
    eventually("the Node counts", || is_direct(&proxy, 1));

    proxy.write("config.toml", format!("state_dir = 'new'\nblock = ['{}']", api.server));
    proxy.reload();
    proxy.wait_for(|line| line.mentions("Nodes") && line.mentions("is blocked"));
    assert!(is_direct(&proxy, 1));
    let stored = || fs::read_to_string(proxy.path("new/cluster.json")).unwrap_or_default();
    eventually("the Node is stored anew", || stored().contains("n1.example"));
}

#[test]
fn only_a_workers_own_api_displaces_its_default_networks() {
    let parent = Parent::accepting();
    let api = Server::scripted(|mut wire| {
        while let Some(request) = wire.request() {
            let object = json!({
                "metadata": {"name": if request.target.contains("configmaps") { "kubeadm-config" } else { "kubernetes" }},
                "spec": {"podCIDRs": ["127.1.0.0/24"], "cidrs": ["127.2.0.0/16"]},
                "data": {"ClusterConfiguration": "networking: {serviceSubnet: 127.2.0.0/16}"},
            });
            let is_get = request.target.contains("configmaps/");
            let body = if is_get { object } else { json!({"items": [object]}) };
            wire.respond("200 OK", &[], body.to_string());
        }
    });
    let config = kubeconfig(json!({"server": api.at("")}), json!({}));
    let (agent, kubelet) = ("server: https://127.0.0.1:9", "root/etc/kubernetes/kubelet.conf");
    let k3s = |settings| node(&parent).file(K3S_CONFIG, settings).file(K3S_KUBECONFIG, &config);

    assert_not_discovered(&k3s(agent), &["10.42.5.5", "10.43.5.5"]);
    assert_not_discovered(&node(&parent).file(kubelet, &config), &["10.100.5.5"]);
    for doubtful in [
        k3s("").file("root/var/lib/rancher/k3s/server/token", ""),
        k3s(agent).file("other", &config).flag("--kubeconfig", "other"),
        k3s(agent).file(kubelet, &config),
    ] {
        assert_discovered(&doubtful, &[("10.42.5.5", "k3s default"), ("10.43.5.5", "k3s default")]);
    }
}

#[test]
fn a_stored_network_that_the_api_no_longer_gives_displaces_no_default() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let former = json!({"ServiceCIDR kubernetes": [{"services": "127.2.0.0/16"}]});
    let state = json!({"version": 1, "sources": {"ServiceCIDRs": former}});
    let node = node(&parent).file(K3S_CONFIG, "server: https://127.0.0.1:9");
    let node = node.file("state/cluster.json", state.to_string());
    assert_not_discovered(&node, &["10.43.5.5"]);

    drop(api.requests);
    let node =
        node.file(K3S_KUBECONFIG, kubeconfig(json!({"server": api.server.at("")}), json!({})));
    assert_discovered(&node, &[("10.43.5.5", "provisional"), ("127.2.0.1", "unconfirmed")]);
}

#[test]
fn list_without_end_is_given_up_with_a_warning_and_the_nodes_stay() {
    let (parent, api) = (Parent::accepting(), Api::start(None));
    let (proxy, mut watch) = api.followed(&parent);
    watch.send_chunk(event("ERROR", json!({"code": 410})));

    // Each page counts for 25,000 of the 500,000 objects and addresses that are kept.
    let addresses: Vec<_> = (0..248).map(|n| json!({"address": format!("10.0.0.{n}")})).collect();
    let status = json!({"addresses": addresses});
    for page in 0..=20 {
        let node = |n| format!(r#"{{"metadata":{{"name":"n{page}-{n}"}},"status":{status}}}"#);
        let items = (0..100).map(node).collect::<Vec<_>>().join(",");
        let body = format!(r#"{{"metadata":{{"continue":"{page}"}},"items":[{items}]}}"#);
        api.expect("limit=").1.respond("200 OK", &["Connection: close"], body);
    }
    let (next, _wire) = api.expect("limit=");
    assert!(!next.target.contains("continue="), "the list goes on: {}", next.target);
    proxy.wait_for(|line| line.mentions("Nodes") && line.mentions("more than 500000"));
    assert!(is_direct(&proxy, 1));
}

#[test]
fn daemon_and_publisher_reach_the_api_by_the_upstream_when_a_rule_says_so() {
    let api = Api::start(None);
    for is_publisher in [false, true] {
        let parent = Parent::accepting();
        let node = node(&parent).file("kubeconfig", api.kubeconfig()).file("token", "t");
        let node = node.flag("--kubeconfig", "kubeconfig").flag("--never-bypass", &api.server);
        let _publisher = is_publisher.then(|| Publisher::start(&node));
        let _daemon = (!is_publisher).then(|| node.start());
        eventually("the upstream is asked", || parent.targets().contains(&api.server.to_string()));
    }
    assert_eq!(api.server.connections(), 0);
}
