//! `setup --corporate-ca` on each family's files under `--root`. The lab runs the system's own tool.

use std::fs;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject as _;

use crate::support::*;

const DEBIAN: &str = "usr/local/share/ca-certificates";

/// A node that has this tool and this directory of anchors.
fn node(tool: &str, anchors: &str) -> Builder {
    let flags = ["--config", "--state-dir", "--listen", "--log-format", "--no-discovery"];
    let node = flags.into_iter().fold(Proxy::builder(), Builder::without).flag("--root", "node");
    fs::create_dir_all(node.path(&format!("node/{anchors}"))).unwrap();
    node.file(&format!("node/{tool}"), "")
}

fn debian() -> Builder {
    node("usr/sbin/update-ca-certificates", DEBIAN)
}

fn trust(node: &Builder, file: impl AsRef<[u8]>) -> Finished {
    node.write("ca", file);
    node.run(&["setup", "--upstream", "direct", "--no-probe", "--shells", "--corporate-ca", "ca"])
}

fn installed(node: &Builder, anchors: &str) -> Vec<String> {
    let files = fs::read_dir(node.path(&format!("node/{anchors}"))).unwrap();
    files.map(|it| fs::read_to_string(it.unwrap().path()).unwrap()).collect()
}

#[test]
fn each_family_gets_it_in_its_own_place() {
    let pem = Authority::new("Corp CA").pem().to_string();
    let der = CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    for (tool, anchors, bundle) in [
        ("usr/sbin/update-ca-certificates", DEBIAN, "/etc/ssl/certs/ca-certificates.crt"),
        ("usr/sbin/update-ca-certificates", "etc/pki/trust/anchors", "/etc/ssl/ca-bundle.pem"),
        ("usr/bin/update-ca-trust", "etc/pki/ca-trust/source/anchors", "/tls-ca-bundle.pem"),
    ] {
        let node = node(tool, anchors);
        assert!(!node.run(&["env"]).success().contains("SSL_CERT_FILE"));

        let said = trust(&node, &der);

        assert_mentions(said.success(), &["CN=Corp CA", "SHA-256"]);
        assert_mentions(&said.stderr, &[tool.rsplit('/').next().unwrap()]);
        assert_eq!(installed(&node, anchors), [&*pem]);
        assert_mentions(node.run(&["env"]).success(), &["NODE_EXTRA_CA_CERTS", bundle]);
        node.run(&["setup", "--undo"]).success();
        assert_eq!(installed(&node, anchors), [""; 0]);
    }
}

#[test]
fn only_cas_are_taken_and_a_new_file_replaces_the_old() {
    let (node, [old, one, two]) = (debian(), ["Old", "One", "Two"].map(Authority::new));
    let leaf = one.issue("proxy.example").certificate;
    trust(&node, &leaf).assert_rejected(&["no CA", "CN=One"]);
    trust(&node, "hello").assert_rejected(&["no X.509"]);
    assert!(!node.path("node/etc").exists());

    trust(&node, old.pem()).success();
    node.run(&["setup", "--no-probe"]).success();
    assert_eq!(installed(&node, DEBIAN), [old.pem()]);

    let said = trust(&node, format!("{leaf}{}{}", one.pem(), two.pem()));
    assert_mentions(&said.stderr, &["left out"]);
    let (mut found, mut wanted) = (installed(&node, DEBIAN), [one.pem(), two.pem()]);
    found.sort();
    wanted.sort();
    assert_eq!(found, wanted);
}

#[test]
fn users_own_variable_is_kept() {
    let node = debian().env("SSL_CERT_FILE", "mine");
    trust(&node, Authority::new("Corp CA").pem()).success();
    let show = r#"echo "$SSL_CERT_FILE $REQUESTS_CA_BUNDLE""#;
    let exec = |script: &str| node.run(&["exec", "--no-discovery", "--", "sh", "-c", script]);
    let shell = |script: &str| {
        let mut shell = std::process::Command::new("/bin/sh");
        shell.env_clear().env("SSL_CERT_FILE", "mine").args(["-c", &format!("{script}\n{show}")]);
        String::from_utf8(shell.output().unwrap().stdout).unwrap()
    };
    let profile = fs::read_to_string(node.path("node/etc/profile.d/zz-firsthop.sh")).unwrap();

    for seen in [exec(show).stdout, shell(node.run(&["env"]).success()), shell(&profile)] {
        assert_eq!(seen, "mine /etc/ssl/certs/ca-certificates.crt\n");
    }
}

/// An upstream that answers every tunnel's TLS itself, and the request in it with `status`.
fn inspecting(authority: &Authority, status: &'static str) -> Parent {
    let config = authority.issue("example.com").server();
    Parent::scripted(move |mut wire| {
        if wire.request().is_some()
            && wire.send("HTTP/1.1 200 OK\r\n\r\n")
            && let Ok(mut wire) = wire.tls_server(config.clone())
            && wire.request().is_some()
        {
            wire.respond(status, &[], "");
        }
    })
}

#[test]
fn trial_does_not_count_a_ca_that_this_run_takes_away() {
    let [present, next] = ["Present", "Next"].map(Authority::new);
    let parent = inspecting(&present, "200 OK");
    let node = debian().upstream(&parent).file("present", present.pem()).file("next", next.pem());
    let setup = |flags: &[&str]| {
        assert_mentions(node.run(&["setup", "--corporate-ca", "present"]).success(), &["got thr"]);
        node.write("node/etc/ssl/certs/ca-certificates.crt", present.pem());
        node.run(&[&["setup"], flags].concat())
    };

    assert_mentions(setup(&[]).success(), &["got through"]);
    for flags in [&["--corporate-ca", "next"][..], &["--replace"]] {
        let said = setup(flags);
        assert!(!said.success().contains("got through"), "{said:?}");
        assert_mentions(&said.stderr, &["CN=Present", "a pull would fail"]);
    }
    node.write(&format!("node/{DEBIAN}/own.crt"), present.pem());
    assert_mentions(setup(&["--replace"]).success(), &["got through"]);
}

#[test]
fn block_page_without_a_mark_is_not_green() {
    let corp = Authority::new("Corp CA");
    for (status, flags) in [
        ("302 Found", &[][..]),
        ("503 Service Unavailable", &[]),
        ("503 Service Unavailable", &["--probe", "example.com"]),
    ] {
        let parent = inspecting(&corp, status);
        let node = debian().upstream(&parent).file("ca", corp.pem());

        let said = node.run(&[&["setup", "--corporate-ca", "ca"], flags].concat());

        assert!(!said.success().contains("got through"), "{said:?}");
        assert_mentions(&said.stderr, &[status, "may be blocked"]);
        node.write("node/etc/ssl/certs/ca-certificates.crt", corp.pem());
        let said = node.run(&["doctor", "--no-discovery", "--listen", "127.0.0.1:0"]).stdout;
        let answer = said.lines().find(|line| line.contains("target.answer"));
        assert!(answer.is_some_and(|it| it.starts_with("warning")), "{said}");
    }
}
