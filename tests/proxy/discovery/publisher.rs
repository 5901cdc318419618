//! What the daemon says of `firsthop discover`.

use std::process::Child;

use super::*;

/// `firsthop discover`, which is killed when this is dropped.
pub struct Publisher(Child);

impl Publisher {
    pub fn start(node: &Builder) -> Self {
        Self(node.command(&["discover"]).spawn().unwrap())
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// What `status` says of each source that comes from the publisher, itself included.
fn in_step(proxy: &Proxy) -> Vec<bool> {
    let status = proxy.run(&["status", "--json"]);
    let status: Value = serde_json::from_str(&status.stdout).expect(&status.stderr);
    let sources = status["discovery"].as_array().unwrap().iter();
    let published =
        sources.filter(|it| it["source"].as_str().unwrap().contains("firsthop discover"));
    published.map(|it| it["in_step"] == true).collect()
}

/// A daemon that learns of k3s only from a publisher, and the settings of that publisher.
fn daemon_and_publisher(parent: &Parent) -> (Proxy, Builder) {
    let base =
        Proxy::builder().without("--no-discovery").file(K3S_CONFIG, "cluster-cidr: 127.1.0.0/16");
    let base = base.config(format!("[discovery]\nstate_file = '{PUBLISHED}'"));
    let daemon = base.clone().file("bare/etc/hostname", "").flag("--root", "bare").upstream(parent);
    (
        daemon.flag("--bypass", "<-loopback>").flag("--admin", "./admin.sock").start(),
        base.flag("--root", "root"),
    )
}

#[test]
fn killed_publisher_is_not_in_step_and_its_rules_stay() {
    let parent = Parent::accepting();
    let (proxy, settings) = daemon_and_publisher(&parent);
    let publisher = Publisher::start(&settings);
    // k3s, the Nodes for which there are no credentials, and the publisher itself.
    eventually("it is in step", || in_step(&proxy) == [true, false, true]);

    drop(publisher);
    eventually("nothing of it is in step", || in_step(&proxy) == [false; 3]);
    proxy.wait_for(|line| line.mentions("firsthop discover: has stopped"));
    assert!(is_direct(&proxy, 1));

    let _publisher = Publisher::start(&settings);
    eventually("it is in step again", || in_step(&proxy) == [true, false, true]);
}

#[test]
fn publisher_that_cannot_write_is_not_in_step_until_it_can() {
    let parent = Parent::accepting();
    let (proxy, settings) = daemon_and_publisher(&parent);
    // As on a full disk, a larger file fails. Root is bound by this too.
    let _publisher = Publisher::start(&settings.prelude("trap '' XFSZ; ulimit -f 4"));
    eventually("it is in step", || in_step(&proxy) == [true, false, true]);

    let networks: Vec<_> = (0..=255).map(|n| format!("127.2.{n}.0/24")).collect();
    proxy.write(K3S_CONFIG, format!("cluster-cidr: {}", networks.join(",")));
    eventually("nothing of it is in step", || in_step(&proxy) == [false; 3]);
    assert!(!is_direct(&proxy, 2));

    proxy.write(K3S_CONFIG, "cluster-cidr: 127.2.0.0/16");
    eventually("it is in step again", || in_step(&proxy) == [true, false, true]);
    assert!(is_direct(&proxy, 2));
}

#[test]
fn proxied_server_is_stored_where_the_first_release_passes_over_it() {
    let fixture = include_str!("../../seeds/state/cluster-proxied.json");
    let parent = Parent::accepting();
    let answer = node(&parent).file(PUBLISHED, fixture).explain("192.0.2.1:6443");
    assert_eq!(answer["route"], "upstream", "{answer}");
    assert_mentions(answer["origin"].as_str().unwrap(), &["server in /etc/k3s.env"]);

    let unit = "[Service]\nEnvironmentFile=/etc/k3s.env\nExecStart=/usr/bin/k3s agent";
    let variables = "K3S_URL=https://192.0.2.1:6443\nK3S_AGENT_HTTP_PROXY_ALLOWED=true";
    let agent = node(&parent)
        .file("root/etc/systemd/system/k3s-agent.service", unit)
        .file("root/etc/k3s.env", variables)
        .file(PUBLISHED, r#"{"version":1,"sources":{}}"#);
    let _publisher = Publisher::start(&agent);
    let published = || fs::read_to_string(agent.path(PUBLISHED)).unwrap();
    eventually("the server is published", || published().contains("192.0.2.1"));

    let parse = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let (published, fixture) = (parse(&published()), parse(fixture));
    assert_eq!(published["proxied"], fixture["proxied"]);
    assert!(!published["sources"].to_string().contains("proxied_server"), "{published}");
}
