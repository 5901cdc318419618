//! Every kind of upstream, played by squid and dante.

use std::net::TcpListener;

use crate::support::*;

/// Were this not so, the other tests could pass with a firsthop that routes wrongly.
#[test]
fn only_the_corporate_proxies_reach_the_origin_and_they_do_not_reach_the_cluster() {
    let lab = Lab::new();
    let (_origin, _worker) = (lab.origin(), Origin::http(&lab.worker, 80));
    let (squid, dante) = (lab.squid().start(), lab.dante());

    for outside in [ORIGIN_NAME, ORIGIN_IP] {
        lab.curl("", &format!("http://{outside}/")).run().failure();
    }
    for inside in ["worker", WORKER_NAME, WORKER_IP, WORKER_ROUTED_IP] {
        let url = format!("http://{inside}/");
        assert_eq!(lab.curl("", &url).run().stdout(), GREETING);
        assert!(lab.curl(&squid.url(), &url).run().failure().contains("error: 503"));
        lab.curl(&dante.url(), &url).run().failure();
    }
    for proxy in [squid.url(), squid.tls_url(), dante.url()] {
        let curl = lab.curl(&proxy, HTTPS_ORIGIN).args(["--proxy-cacert", &lab.corp_ca.path]);
        assert_eq!(curl.run().stdout(), GREETING);
    }
}

#[test]
fn every_client_protocol_works_over_every_upstream_kind() {
    let lab = Lab::new();
    let (origin, squid, dante) = (lab.origin(), lab.squid().start(), lab.dante());
    let page: String = (0..200_000).map(|line| format!("{line}\n")).collect();
    origin.publish("/page", page.clone());
    let upload = format!("@{}", lab.node.write("upload", &page));
    let listener_ca = format!("{}/ca.crt", lab.node.state_dir());

    let upstreams = [squid.url(), squid.tls_url(), dante.url(), dante.url().replace("5h:", "5:")];
    for upstream in upstreams {
        let firsthop = lab.firsthop(["--upstream", &upstream, "--upstream-ca", &lab.corp_ca.path]);
        for client in ["http", "https", "socks5h"] {
            for site in [HTTP_ORIGIN, HTTPS_ORIGIN] {
                let case = format!("{site} by {client} over {upstream}");
                let curl = lab
                    .curl(&format!("{client}://{}", firsthop.address()), &format!("{site}page"))
                    .args(["--proxy-cacert", &listener_ca, "--data-binary", &upload]);
                assert!(curl.run().stdout() == page, "a damaged download: {case}");
                let request = origin.requests().pop().unwrap();
                assert_eq!(request.body_sha256, sha256(page.as_bytes()), "{case}");
                assert_eq!(request.headers["host"], ORIGIN_NAME, "{case}");
            }
        }
    }

    assert_eq!(origin.requests().len(), 4 * 6);
    let accesses = squid.finish();
    for port in [3128, 3129] {
        let served = accesses.iter().filter(|access| access.port == port && access.status == 200);
        assert_eq!(served.count(), 6, "{accesses:#?}");
    }
    // Dante logs connections, and plain requests may share one.
    for port in [80, 443] {
        dante.wait_for_log(&format!("{ORIGIN_IP}.{port}"));
    }
}

#[test]
fn name_whose_address_is_in_a_bypassed_range_goes_direct() {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().start());
    let _database = Origin::http(&lab.worker, 5432);
    lab.node.add_name("db.lab.example", WORKER_ROUTED_IP);
    let url = "http://db.lab.example:5432/";
    let flags = ["--upstream", &squid.url(), "--bypass", "10.0.0.0/8", "--no-discovery"];

    let firsthop = lab.firsthop(flags);
    assert_eq!(lab.curl(&firsthop.url(), url).run().stdout(), GREETING);
    assert_eq!(lab.curl(&firsthop.url(), url).arg("--proxytunnel").run().stdout(), GREETING);
    let record = firsthop.connection("db.lab.example:5432");
    assert_eq!((&record["route"], &record["rule"]), (&"direct".into(), &"10.0.0.0/8".into()));
    assert_reaches_origin(&lab, &firsthop);
    drop(firsthop);

    // Without the lookup the range matches no name, as in NO_PROXY.
    let firsthop = lab.firsthop(flags.into_iter().chain(["--no-resolve"]));
    assert!(lab.curl(&firsthop.url(), url).run().failure().contains("error: 503"));
    let leaked = squid.finish().into_iter().filter(|access| !access.target.contains(ORIGIN_NAME));
    assert_eq!(leaked.map(|access| access.target).collect::<Vec<_>>(), [url]);
}

#[test]
fn basic_credentials_open_squid_and_never_reach_the_origin() {
    let lab = Lab::new();
    let (origin, squid) = (lab.origin(), lab.squid().basic("ann", "p@ss#1").start());
    let in_url = squid.url().replace("://", "://ann:p@ss#1@");
    let file = lab.node.write("password", "p@ss#1\n");
    let in_file = format!("username = 'ann'\npassword_file = '{file}'\n{}", trust(&lab.corp_ca));

    for (url, keys) in [(in_url, ""), (squid.tls_url(), &in_file)] {
        let firsthop = through(&lab, &url, keys);
        assert_reaches_origin(&lab, &firsthop);
        assert!(!firsthop.log().contains("p@ss"));
    }

    let served = squid.finish().into_iter().filter(|access| access.status == 200);
    assert_eq!(served.map(|access| access.user.unwrap()).collect::<Vec<_>>(), ["ann"; 4]);
    for request in origin.requests() {
        assert!(!request.headers.contains_key("proxy-authorization"), "{request:?}");
    }
}

#[test]
fn wrong_or_missing_password_is_a_502_that_says_so() {
    let lab = Lab::new();
    let (origin, squid) = (lab.origin(), lab.squid().basic("ann", "right").start());

    for keys in ["username = 'ann'\npassword = 'mistyped'", ""] {
        let firsthop = through(&lab, &squid.url(), keys);
        assert_bad_gateway(&lab, &firsthop, &["proxy.corp.example:3128", "credentials"]);
        assert!(!firsthop.log().contains("mistyped"));
    }

    assert!(origin.requests().is_empty());
    assert!(squid.finish().iter().any(|access| access.user.as_deref() == Some("ann")));
}

#[test]
fn scheme_mismatch_is_named_with_its_fix() {
    let lab = Lab::new();
    let (origin, _squid) = (lab.origin(), lab.squid().start());

    for (url, words) in [
        ("https://proxy.corp.example:3128", ["speaks plain HTTP", "write http://"]),
        ("http://proxy.corp.example:3129", ["speaks TLS", "write https://"]),
    ] {
        assert_bad_gateway(&lab, &through(&lab, url, ""), &words);
    }
    assert!(origin.requests().is_empty());

    let lenient = through(&lab, "https://proxy.corp.example:3128", "allow_plaintext = true");
    assert_reaches_origin(&lab, &lenient);
}

#[test]
fn upstream_certificate_needs_a_trusted_root_or_its_pin() {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().start());
    let pin = |identity: &Identity| format!("pin_sha256 = '{}'", identity.fingerprint());
    let sibling = lab.corp_ca.server(&[PROXY_NAME]);

    // A pin is not a second chance: a certificate of the trusted CA must still match it.
    let trusted_but_not_pinned = format!("{}\n{}", trust(&lab.corp_ca), pin(&sibling));
    for keys in [String::new(), trust(&lab.web_ca), pin(&sibling), trusted_but_not_pinned] {
        assert_bad_gateway(&lab, &through(&lab, &squid.tls_url(), &keys), &["certificate"]);
    }
    for keys in [trust(&lab.corp_ca), pin(&squid.identity)] {
        assert_reaches_origin(&lab, &through(&lab, &squid.tls_url(), &keys));
    }

    let system_roots = lab.node.firsthop().env("SSL_CERT_FILE", &lab.corp_ca.path);
    let firsthop = Firsthop::start(system_roots.args(["run", "--upstream", &squid.tls_url()]));
    assert_reaches_origin(&lab, &firsthop);
}

#[test]
fn certificate_that_openssl_makes_by_default_is_explained_and_can_be_pinned() {
    // This is Debian's. The one that comes with npm is first on PATH, and makes only version 3.
    let openssl = "/usr/bin/openssl";
    let request = format!("{openssl} req -newkey rsa:2048 -nodes -keyout own.key -subj /CN=proxy");
    let of_version_1 =
        format!("{request} -out csr && {openssl} x509 -req -in csr -key own.key -out own.crt");
    for (script, flaw, tls_options) in [
        (&of_version_1, "version 1", ""),
        (&of_version_1, "version 1", "options=NO_TLSv1_3"),
        (&format!("{request} -x509 -out own.crt"), "a CA's own", ""),
    ] {
        let lab = Lab::new();
        lab.node
            .program("sh")
            .args(["-c", &format!("{script} && chmod +r own.key")])
            .run()
            .stdout();
        let own = Identity { cert: lab.node.path("own.crt"), key: lab.node.path("own.key") };
        let squid = lab.squid().identity(own.clone()).tls_options(tls_options).start();
        let (_origin, url) = (lab.origin(), squid.tls_url());

        let trusted = through(&lab, &url, &format!("ca_file = '{}'", own.cert));
        assert_bad_gateway(&lab, &trusted, &[flaw, "set pin_sha256"]);
        drop(trusted);
        let keys = format!(
            "pin_sha256 = '{}'\nclient_cert = '{}'\nclient_key = '{}'",
            own.fingerprint(),
            own.cert,
            own.key
        );
        assert_reaches_origin(&lab, &through(&lab, &url, &keys));
    }
}

#[test]
fn server_name_replaces_the_name_that_the_certificate_must_hold() {
    let lab = Lab::new();
    let (_origin, _squid) = (lab.origin(), lab.squid().start());
    let (url, trust) = (format!("https://{CORP_IP}:3129"), trust(&lab.corp_ca));

    for keys in [trust.clone(), format!("{trust}\nserver_name = 'other.corp.example'")] {
        assert_bad_gateway(&lab, &through(&lab, &url, &keys), &["certificate"]);
    }
    let keys = format!("{trust}\nserver_name = '{PROXY_NAME}'");
    assert_reaches_origin(&lab, &through(&lab, &url, &keys));
}

#[test]
fn client_certificate_opens_a_squid_that_demands_one() {
    let lab = Lab::new();
    let origin = lab.origin();
    let squid = lab.squid().tls_options(&format!("clientca={}", lab.corp_ca.path)).start();
    let trust = trust(&lab.corp_ca);
    let issued_by = |ca: &Authority| {
        let Identity { cert, key } = ca.client("node", "nodes");
        format!("{trust}\nclient_cert = '{cert}'\nclient_key = '{key}'")
    };

    for keys in [trust.clone(), issued_by(&lab.web_ca)] {
        assert_bad_gateway(&lab, &through(&lab, &squid.tls_url(), &keys), &["certificate"]);
    }
    assert!(origin.requests().is_empty());
    assert_reaches_origin(&lab, &through(&lab, &squid.tls_url(), &issued_by(&lab.corp_ca)));
}

/// firsthop with one `[[upstream]]`.
fn through(lab: &Lab, url: &str, keys: &str) -> Firsthop {
    let config = lab.node.write("config.toml", format!("[[upstream]]\nurl = '{url}'\n{keys}\n"));
    lab.firsthop(["--config", &config])
}

fn trust(ca: &Authority) -> String {
    format!("ca_file = '{}'", ca.path)
}

/// Both a plain request and a tunnel.
#[track_caller]
fn assert_reaches_origin(lab: &Lab, firsthop: &Firsthop) {
    for url in [HTTP_ORIGIN, HTTPS_ORIGIN] {
        assert_eq!(lab.curl(&firsthop.url(), url).run().stdout(), GREETING);
    }
}

/// Both a tunnel and a plain request get a 502 with these words in its reason phrase.
#[track_caller]
fn assert_bad_gateway(lab: &Lab, firsthop: &Firsthop, words: &[&str]) {
    for url in [HTTPS_ORIGIN, HTTP_ORIGIN] {
        let answer = lab.curl(&firsthop.url(), url).args(["--dump-header", "-"]).run().stdout;
        let status = answer.lines().next().unwrap_or_default();
        assert!(status.starts_with("HTTP/1.1 502 firsthop: "), "{url}: {answer}");
        assert!(words.iter().all(|word| status.contains(word)), "{url}: no {words:?} in {status}");
    }
}

/// A daemon on the node with `upstream` and then `direct`, and an origin that only `direct` reaches.
fn with_direct_after(lab: &Lab, upstream: &str) -> (Firsthop, Origin) {
    let flags = ["--upstream", upstream, "--upstream", "direct", "--no-discovery"];
    (lab.firsthop(flags), Origin::http(&lab.worker, 80))
}

fn set_sysctl(host: &Host, name: &str, value: &str) {
    host.enter(|| std::fs::write(format!("/proc/sys/net/{name}"), value)).unwrap();
}

#[test]
fn shortage_of_local_ports_does_not_let_direct_take_over() {
    let lab = Lab::new();
    let _upstream = lab.node.enter(|| TcpListener::bind("127.0.0.1:3999")).unwrap();
    let (firsthop, origin) = with_direct_after(&lab, "http://127.0.0.1:3999");
    set_sysctl(&lab.node, "ipv4/ip_local_port_range", "20000 20007");
    let _all_ports = [(); 8].map(|()| lab.node.connect("127.0.0.1:3999"));

    let failure = lab.curl(&firsthop.url(), &format!("http://{WORKER_IP}/")).run().failure();

    assert!(failure.contains("503"), "{failure}");
    firsthop.wait_for_log("out of local ports");
    assert!(origin.requests().is_empty() && !firsthop.log().contains("upstream is down"));
}

#[test]
fn ipv6_upstream_is_down_for_a_host_without_ipv6() {
    let lab = Lab::new();
    set_sysctl(&lab.node, "ipv6/conf/all/disable_ipv6", "1");
    let (firsthop, _origin) = with_direct_after(&lab, "http://[::1]:3999");

    let page = lab.curl(&firsthop.url(), &format!("http://{WORKER_IP}/")).run().stdout();

    assert_eq!(page, GREETING);
    firsthop.wait_for_log("upstream is down");
}
