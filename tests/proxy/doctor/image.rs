//! `doctor --image` against a scripted registry. The lab has a real one behind squid.

use super::*;

/// A registry on loopback with a token, an index, and a blob of 5 bytes that lies at `cdn`.
fn registry(cdn: &Server) -> Server {
    let location = format!("Location: {}", cdn.at("/blob?signature=hunter2"));
    let digest = |digit: &str| format!("sha256:{}", digit.repeat(64));
    let entry = |digit, architecture| {
        let platform = json!({"os": "linux", "architecture": architecture});
        json!({"digest": digest(digit), "size": 1, "platform": platform})
    };
    let index =
        json!({"manifests": [entry("0", "mips"), entry("1", "amd64"), entry("1", "arm64")]});
    let manifest = json!({"layers": [{"digest": digest("2"), "size": 5}]});
    Server::scripted(move |mut wire| {
        while let Some(request) = wire.request() {
            let host = request.field("host").unwrap();
            let challenge = format!("WWW-Authenticate: Bearer realm=\"http://{host}/token\"");
            let has_token = request.field("authorization") == Some("Bearer hunter2");
            match request.target.split("?ns=").next().unwrap().replace("/v2/team/app/", "") {
                it if it == "/token?scope=repository%3Ateam%2Fapp%3Apull" => {
                    wire.respond("200 OK", &[], r#"{"token": "hunter2"}"#)
                }
                it if it.starts_with("/token") => wire.respond("200 OK", &[], r#"{"token": "x"}"#),
                _ if !has_token => wire.respond("401 Unauthorized", &[&challenge], ""),
                it if it == "manifests/1" => wire.respond("200 OK", &[], index.to_string()),
                it if it.ends_with("1111") => wire.respond("200 OK", &[], manifest.to_string()),
                it if it.ends_with("2222") => wire.respond("307 Elsewhere", &[&location], ""),
                _ => wire.respond("404 Not Found", &[], ""),
            };
        }
    })
}

fn cdn(body: &'static str) -> Server {
    Server::scripted(move |mut wire| {
        while wire.request().is_some() {
            wire.respond("200 OK", &[], body);
        }
    })
}

/// A host whose containerd gets the images of `FAR` from `server`, after these mirrors.
fn pulling(server: &Server, mirrors: &str) -> Builder {
    let hosts = format!("server = '{}'\n{mirrors}", server.at(""));
    host().file(&format!("root/etc/containerd/certs.d/{FAR}/hosts.toml"), hosts)
}

fn pull(host: &Builder, image: &str) -> Report {
    doctor(host, &["--image", &format!("{FAR}/{image}")])
}

#[test]
fn walk_takes_a_token_and_keeps_it_from_the_cdn() {
    let cdn = cdn("layer");
    let registry = registry(&cdn);
    let report = pull(&pulling(&registry, ""), "team/app:1");

    report.is_healthy().has("ok", "image.pull", &[&registry.to_string(), &cdn.to_string()]);
    report.has("ok", "image.host", &["token from", "directly"]);
    assert_eq!(cdn.targets(), ["/blob?signature=hunter2"]);
    assert_eq!(cdn.requests()[0].field("authorization"), None);
}

#[test]
fn dead_mirror_is_a_warning_once_and_the_next_endpoint_serves() {
    let (cdn, dead) = (cdn("layer"), closed_port());
    let registry = registry(&cdn);
    let report = pull(&pulling(&registry, &format!("[host.'http://{dead}']")), "team/app:1");

    report.has("warning", "image.host", &[&dead.to_string(), "refused"]);
    assert_eq!(report.of("image.host").filter(|it| it["severity"] != "ok").count(), 1);
    assert!(!report.has("ok", "image.pull", &["works"]).contains(&dead.to_string()));
}

#[test]
fn pull_that_is_not_seen_to_work_is_not_green() {
    let cdn = cdn("<html>Blocked by policy</html>");
    let registry = registry(&cdn);
    let host = pulling(&registry, "");

    pull(&host, "team/app:1").has("error", "image.host", &[&cdn.to_string(), "block page"]);
    pull(&host, "team/app:2").has("error", "image.host", &["404"]);
    pull(&host, "team/private:1").has("warning", "image.pull", &["private"]);
    host.run(&["doctor", "--image", "Bad/Name"]).assert_rejected(&["--image", "lower-case"]);
}

#[test]
fn runtime_that_would_go_another_way_is_named() {
    // Go takes only `localhost` itself for loopback.
    let (parent, image) =
        (Parent::accepting(), format!("r.localhost:{}/app", closed_port().port()));
    let with = |list| {
        let variables = format!("HTTPS_PROXY={} NO_PROXY={list}", parent.url());
        doctor(&docker(host(), variables), &["--image", &image])
    };

    with("127.0.0.0/8").has("warning", "target.service", &["docker", "r.localhost"]);
    with(".localhost").lacks("target.service");
}
