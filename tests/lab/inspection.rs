//! A node behind a squid that wants a login and re-signs TLS.

use std::fs;
use std::io::{Read as _, Write as _};
use std::net::TcpListener;

use serde_json::json;

use crate::support::*;

const CDN: &str = "cdn.web.example";

fn upstream(squid: &Squid) -> String {
    squid.url().replace("://", "://ann:secret@")
}

#[test]
fn finished_transfers_are_not_logged_as_failures() {
    let lab = Lab::new();
    let (origin, squid) =
        (lab.origin(), lab.squid().basic("ann", "secret").inspecting(&lab).start());
    origin.publish("/chart", vec![b'x'; 1 << 20]);
    let firsthop = lab.firsthop(["--upstream", &upstream(&squid), "--log-level", "debug"]);

    for round in 0..20 {
        let curl = lab.node.program("curl").args(["-sSf", "--cacert", &lab.corp_ca.path]);
        // With `close`, squid says goodbye while curl is already leaving.
        let field = ["Connection: close", "Connection: keep-alive"][round % 2];
        let url = format!("{HTTPS_ORIGIN}{}", ["", "chart"][round / 10]);
        curl.args(["-H", field, "-x", &firsthop.url(), &url]).run().stdout();
    }

    let ends = firsthop.wait_for("every connection's line", || {
        let ends = firsthop.events().into_iter().filter(|it| it["outcome"].is_string());
        Some(ends.collect::<Vec<_>>()).filter(|ends| ends.len() == 20)
    });
    assert!(ends.iter().all(|it| it["outcome"] == "ok"), "{ends:#?}");
}

/// Squid does this only when it wins a race, so a server does it here on demand.
#[test]
fn server_that_closes_over_a_tls_goodbye_has_not_failed_but_over_a_request_it_has() {
    let lab = Lab::new();
    let firsthop = lab.firsthop(["--upstream", "direct"]);
    for (port, length, outcome) in [(7001, 19, "ok"), (7002, 90, "reset")] {
        let target = format!("{WORKER_IP}:{port}");
        let listener = lab.worker.enter(|| TcpListener::bind(&target)).unwrap();
        let mut client = lab.node.connect(&firsthop.address());
        write!(client, "CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n").unwrap();
        let (server, _) = listener.accept().unwrap();
        client.read_exact(&mut [0; 12]).unwrap();

        client.write_all(&[vec![23, 3, 3, 0, length], vec![0; length.into()]].concat()).unwrap();
        server.peek(&mut [0]).unwrap();
        drop(server);

        assert!(client.read_to_end(&mut Vec::new()).is_err(), "the reset is passed on");
        assert_eq!(firsthop.connection(&target)["outcome"], outcome);
    }
}

#[test]
fn refusal_inside_tls_is_the_proxys_and_a_servers_own_is_not() {
    let lab = Lab::new();
    lab.corp.add_name(CDN, ORIGIN_IP);
    let identity = lab.web_ca.server(&[ORIGIN_NAME, CDN]);
    let forbid = |_, _| async { http::Response::builder().status(403).body("no".into()).unwrap() };
    let _site = Server::start(&lab.internet, 443, Some(&identity), forbid);
    let deny = format!("acl cdn dstdomain {CDN}\nhttp_access deny cdn");
    let squid = lab.squid().basic("ann", "secret").config(&deny).inspecting(&lab).start();
    lab.node.write("root/etc/hostname", "");
    let run = |args: &[&str]| {
        let firsthop = lab.node.firsthop().env("SSL_CERT_FILE", &lab.corp_ca.path).args(args);
        firsthop.args(["--root", "root", "--upstream", &upstream(&squid)]).run()
    };

    let said = run(&["doctor", CDN]);
    assert!(!said.status.success() && said.stdout.contains("the proxy itself"), "{said:#?}");
    let said = run(&["setup", "--probe", CDN]).failure();
    assert!(said.contains("the proxy itself") && said.contains("as it was"), "{said}");

    let said = run(&["doctor", ORIGIN_NAME]).stdout();
    assert!(said.contains(": the server answered") && said.contains("403"), "{said}");
    assert!(run(&["setup", "--probe", ORIGIN_NAME]).stdout().contains("got through"));
}

#[test]
fn doctor_names_the_cdn_that_the_proxy_denies() {
    let lab = Lab::new();
    lab.corp.add_name(CDN, ORIGIN_IP);
    let registry = Registry::redirecting(&lab, &format!("https://{CDN}:8443"));
    registry.push("app:1", "echo hello >root/greeting", &json!({}));
    let deny = format!("acl cdn dstdomain {CDN}\nhttp_access deny cdn");
    let squid = lab.squid().basic("ann", "secret").config(&deny).inspecting(&lab).start();
    lab.node.write("root/etc/hostname", "");

    let doctor = lab.node.firsthop().env("SSL_CERT_FILE", &lab.corp_ca.path).arg("doctor");
    let doctor = doctor.args(["--root", "root", "--upstream", &upstream(&squid)]);
    let said = doctor.args(["--image", &format!("{REGISTRY}/app:1")]).run().stdout;

    println!("{said}");
    let errors: Vec<_> = said.lines().filter(|line| line.starts_with("error")).collect();
    assert!(errors.len() == 2 && errors.iter().all(|line| line.contains(CDN)), "{said}");
    assert!(errors[0].contains("through") && errors[0].contains("the proxy itself"), "{said}");
    assert!(said.contains(&format!("blob from {REGISTRY}:443")), "{said}");
}

/// This boots systemd, which needs root.
mod service {
    use super::*;
    use crate::setup::service::sh;

    /// What decides whom the machine trusts.
    const TRUST_STORE: &str = "find /etc/ssl/certs /usr/local/share/ca-certificates \
        -printf '%p %l\n' | sort; sha256sum /etc/ssl/certs/ca-certificates.crt";
    const CONTAINERD: &str = "[Service]\nType=notify\nExecStart=/usr/bin/containerd\n";
    const CONFIG: &str = "version = 2\ndisabled_plugins = ['io.containerd.internal.v1.opt']\n";

    /// A request to the CRI's `PullImage`, as the kubelet makes it. `ctr` would pull by itself.
    fn pull(machine: &Systemd, image: &str) -> String {
        let field = |bytes: &[u8]| [&[0x0a, bytes.len() as u8], bytes].concat();
        let message = field(&field(image.as_bytes()));
        let frame = [&[0, 0, 0, 0, message.len() as u8], &message[..]].concat();
        let curl =
            machine.program("curl").args(["-sS", "--http2-prior-knowledge", "-D-", "-o/dev/null"]);
        curl.args(["--unix-socket", "/run/containerd/containerd.sock", "--data-binary", "@-"])
            .args(["-H", "Content-Type: application/grpc", "-H", "TE: trailers"])
            .arg("http://localhost/runtime.v1.ImageService/PullImage")
            .stdin(frame)
            .run()
            .stdout()
    }

    /// Publishes a git repository, a Python package and an npm package, each named `demo`.
    fn publish_packages(lab: &Lab, origin: &Origin) {
        let make = "git init -q demo; cd demo
            git -c user.name=a -c user.email=a@a.example commit -q --allow-empty -m a
            git update-server-info";
        lab.internet.program("sh").args(["-ec", make]).run().stdout();
        for file in ["info/refs", "HEAD"] {
            let bytes = fs::read(lab.internet.path(&format!("demo/.git/{file}"))).unwrap();
            origin.publish(&format!("/demo.git/{file}"), bytes);
        }
        origin.publish("/demo-1.0-py3-none-any.whl", wheel(lab));
        let version = json!({"name": "demo", "version": "1.2.3"});
        let package = json!({"name": "demo", "dist-tags": {"latest": "1.2.3"}, "versions": {"1.2.3": version}});
        origin.publish("/demo", package.to_string());
    }

    fn wheel(lab: &Lab) -> Vec<u8> {
        let host = &lab.internet;
        host.write(
            "demo-1.0.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n",
        );
        host.write("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n");
        let zip = ["-m", "zipfile", "-c", "demo.whl", "demo-1.0.dist-info"];
        host.program("/usr/bin/python3").args(zip).run().stdout();
        fs::read(host.path("demo.whl")).unwrap()
    }

    #[test]
    fn one_setup_with_the_ca_makes_pulls_and_tools_work_and_undo_takes_it_back() {
        let lab = Lab::new();
        let registry = Registry::start(&lab);
        registry.push("app:1", "echo hello >root/greeting", &json!({}));
        let identity = lab.web_ca.server(&[ORIGIN_NAME]);
        let origin = Origin::default().with_https(&lab.internet, 8443, &identity);
        publish_packages(&lab, &origin);
        let squid = lab.squid().basic("ann", "secret").inspecting(&lab).start();
        let machine = Systemd::boot(&lab.node);
        machine.write("/etc/containerd/config.toml", 0o644, CONFIG);
        machine.write("/etc/systemd/system/containerd.service", 0o644, CONTAINERD);
        machine.write("/tmp/corp.pem", 0o644, fs::read(&lab.corp_ca.path).unwrap());
        machine.systemctl("start containerd");
        // A login shell would take this machine's own settings for those tools.
        sh(
            &machine,
            "rm -rf /etc/profile.d/* /etc/pip.conf /etc/gitconfig; update-ca-certificates",
        );
        let before = sh(&machine, TRUST_STORE);
        let (image, fingerprint) =
            (format!("{REGISTRY}/app:1"), lab.corp_ca.identity().fingerprint());
        let firsthop = |args: &str| machine.program("firsthop").args(args.split(' ')).run();

        let setup = format!("setup --probe {REGISTRY} --shells --restart");
        let said = firsthop(&format!("{setup} --upstream {}", upstream(&squid)));
        assert!(said.status.success() && !said.stdout.contains("got through"), "{said:#?}");
        let doctor = firsthop(&format!("doctor --image {image}"));
        assert!(!doctor.status.success(), "{doctor:#?}");
        for said in [said.stderr, doctor.stdout] {
            let words = ["CN=corp CA", &fingerprint, "setup --corporate-ca"];
            assert!(words.iter().all(|word| said.contains(word)), "{said}");
        }
        // The shell's own roots are not containerd's.
        let doctor = format!("SSL_CERT_FILE=/tmp/corp.pem firsthop doctor {REGISTRY}");
        assert!(sh(&machine, &doctor).contains("not in the node's trust store"));
        sh(&machine, &format!("if {doctor} --image {image}; then false; fi"));
        let refused = pull(&machine, &image);
        assert!(refused.contains("unknown authority"), "{refused}");

        let said = firsthop(&format!("{setup} --corporate-ca /tmp/corp.pem"));
        assert_eq!(said.stderr, "");
        for words in [&fingerprint, "got through", "restarted containerd"] {
            assert!(said.stdout.contains(words), "{said:#?}");
        }
        let pulled = pull(&machine, &image);
        assert!(pulled.contains("grpc-status: 0"), "{pulled}");
        assert!(firsthop(&format!("doctor --image {image}")).stdout().contains("works"));
        let said =
            sh(&machine, "touch /usr/local/share/ca-certificates/firsthop-*; firsthop doctor");
        assert!(said.contains("containerd was started before the CA"), "{said}");
        let site = format!("https://{ORIGIN_NAME}:8443");
        for (command, sign) in [
            (format!("curl -sSf {site}"), GREETING),
            (format!("git ls-remote {site}/demo.git"), "refs/heads/"),
            (
                format!(
                    "/usr/bin/pip download --no-index --retries 0 {site}/demo-1.0-py3-none-any.whl"
                ),
                "Saved",
            ),
            (format!("npm view --fetch-retries 0 --registry {site} demo version"), "1.2.3"),
        ] {
            let script = format!("cd; PATH='{}'; {command}", std::env::var("PATH").unwrap());
            let login = ["-i", "HOME=/tmp", "sh", "-lc", &script];
            let said = machine.program("env").args(login).run().stdout();
            assert!(said.contains(sign), "{command}: {said}");
        }

        firsthop("setup --undo --restart").stdout();
        assert_eq!(sh(&machine, TRUST_STORE), before);
    }
}
