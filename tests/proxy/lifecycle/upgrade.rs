//! What a hand-over refuses, and how the old process serves afterwards.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt as _, symlink};

use crate::support::*;

const CONFIG: &str = "root/etc/firsthop/config.toml";

/// A daemon that finds its file in the usual place, where a missing one is no error.
fn configured(builder: Builder, parent: &Parent) -> Proxy {
    let builder = builder.without("--config").flag("--root", "root");
    builder.file(CONFIG, format!("upstream = '{}'", parent.url())).start()
}

#[track_caller]
fn assert_refused(proxy: &Proxy, parent: &Parent) {
    proxy.signal(Signal::USR2);

    let is_outcome =
        |line: &Line| line.message().starts_with("upgrade failed") || line.mentions("handed over");
    assert_mentions(proxy.wait_for(is_outcome).message(), &["upgrade failed"]);
    assert_mentions(&proxy.log(), &["has no upstream"]);
    proxy.tunnel(OUTSIDE).assert_echoes();
    assert_eq!(parent.targets().last().unwrap(), OUTSIDE);
}

#[test]
fn hand_over_sends_everything_direct_only_when_it_is_told_to() {
    let parent = Parent::accepting();
    let mut proxy = configured(Proxy::builder(), &parent);

    fs::remove_file(proxy.path(CONFIG)).unwrap();
    assert_refused(&proxy, &parent);
    proxy.write(CONFIG, "# half written");
    assert_refused(&proxy, &parent);

    proxy.write(CONFIG, "upstream = 'direct'");
    proxy.hand_over();
}

#[test]
fn successor_refuses_a_file_that_goes_while_it_starts() {
    let (parent, binary) = (Parent::accepting(), env!("CARGO_BIN_EXE_firsthop"));
    let builder = Proxy::builder().program("firsthop");
    symlink(binary, builder.path("firsthop")).unwrap();
    let proxy = configured(builder, &parent);

    proxy.write("firsthop", format!("#!/bin/sh\nrm {CONFIG}\nexec '{binary}' \"$@\"\n"));
    fs::set_permissions(proxy.path("firsthop"), Permissions::from_mode(0o755)).unwrap();

    assert_refused(&proxy, &parent);
}

#[test]
fn old_process_follows_the_cluster_and_leaves_the_state_to_its_successor() {
    let parent = Parent::accepting();
    let builder = Proxy::builder().without("--no-discovery").flag("--root", "root");
    let builder = builder.upstream(&parent).flag("--bypass", "<-loopback>");
    let builder = builder.file("root/etc/rancher/k3s/config.yaml", "cluster-cidr: 127.1.0.0/16");
    let mut proxy = builder.config("[timeouts]\nidle = '1h'\nhead = '1h'").start();
    // The old process serves one more request on each of these.
    let mut clients = Vec::from_iter((0..100).map(|_| proxy.dial()));
    for client in &mut clients {
        assert_eq!(client.get("http://a.example/", &[]).status, 200);
    }
    proxy.hand_over();
    // With the successor gone, any write is the old process's.
    proxy.signal(Signal::KILL);

    proxy.write("root/etc/rancher/k3s/config.yaml", "cluster-cidr: 127.2.0.0/16");

    // Nothing listens there, so the request fails if it goes direct. The parent would answer it.
    let url = format!("http://127.2.0.1:{}/", closed_port().port());
    let goes_direct = |mut client: Wire| {
        std::thread::sleep(PATIENCE / 300);
        client.get(&url, &[]).status == 502
    };
    assert!(clients.into_iter().any(goes_direct));
    assert!(proxy.wait().success());
    let state = fs::read_to_string(proxy.path("state/cluster.json")).unwrap_or_default();
    assert!(!state.contains("127.2.0.0"), "{state}");
}
