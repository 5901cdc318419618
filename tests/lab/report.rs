//! `firsthop report` on a node whose corporate proxy can also reach what is internal.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn internal_registry_that_went_upstream_is_flagged_and_its_line_keeps_it_at_home() {
    let lab = Lab::new();
    let _registry = Registry::start(&lab);
    let _origin = Origin::http(&lab.internet, 80);
    // The node knows the registry by a private address that no rule covers.
    lab.node.add_name(REGISTRY, WORKER_ROUTED_IP);
    lab.corp.add_name("wiki.site.example", ORIGIN_IP);
    lab.node.write("resolv.conf", "nameserver 127.0.0.1\nsearch site.example\n");
    lab.node.add_name("wiki.site.example", ORIGIN_IP);
    let squid = lab.squid().basic("ann", "secret").inspecting(&lab).start();
    let upstream = squid.url().replace("://", "://ann:secret@");
    let firsthop = lab.firsthop(["--upstream", &upstream]);
    for url in [&format!("https://{REGISTRY}/v2/"), "http://wiki.site.example/", HTTP_ORIGIN] {
        lab.curl(&firsthop.url(), url).args(["--cacert", &lab.corp_ca.path]).run().stdout();
    }
    firsthop.stop();

    let text = lab.node.firsthop().arg("report").run().stdout();
    let json = lab.node.firsthop().args(["report", "--json"]).run().stdout();

    let json: Value = serde_json::from_str(&json).unwrap();
    let why = json["hosts"].as_array().unwrap().iter().map(|it| json!([it["target"], it["why"]]));
    let expected = json!([
        ["registry.web.example:443", "it resolves to the private address 10.2.0.5"],
        ["wiki.site.example:80", "it lies in one of this host's domains"],
        ["origin.web.example:80", null],
    ]);
    assert_eq!(why.collect::<Value>(), expected);
    let line = text.lines().last().unwrap();
    let config = lab.node.write("home.toml", format!("upstream = '{}'\n{line}", squid.url()));
    let explain = lab.node.firsthop().args(["explain", "--json", "--config", &config, REGISTRY]);
    assert!(explain.run().stdout().contains(r#""route":"direct""#), "{line}");
}
