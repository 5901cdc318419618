use super::*;

#[test]
fn sound_variables_raise_nothing() {
    let parent = Parent::accepting();
    let url = parent.url_as("CORP%5Cann:p@ss");
    let variables = format!(
        "HTTPS_PROXY={url}\nhttps_proxy={url}/\nNO_PROXY=a.example,[::1]\nno_proxy=b.example"
    );
    let report = doctor(&k3s("server", variables), &[]);

    report.is_healthy().has("ok", "service.proxy", &["k3s uses", "k3s.service.env"]);
    report.has("ok", "node.files", &["k3s"]);
    for check in ["case", "url", "scheme", "localhost", "no-proxy-syntax"] {
        report.lacks(&format!("service.{check}"));
    }
}

#[test]
fn each_faulty_variable_is_named_with_its_file() {
    let parent = Parent::accepting();
    let port = parent.address().port();
    for (variables, severity, id, words) in [
        ("HTTP_PROXY=URL", "warning", "proxy", &["no HTTPS_PROXY"][..]),
        ("HTTPS_PROXY=URL\nhttps_proxy=http://a:hunter2@b", "warning", "case", &["https_proxy"]),
        ("NO_PROXY=a\nno_proxy=a,b", "warning", "case", &["NO_PROXY"]),
        ("HTTPS_PROXY=ftp://ann:hunter2@proxy", "error", "url", &["scheme"]),
        ("HTTPS_PROXY=http://ann:hunter2#1@127.0.0.1:PORT", "error", "url", &["percent"]),
        ("HTTPS_PROXY=http://ann:hunter2%s@127.0.0.1:PORT", "error", "url", &["percent"]),
        ("HTTPS_PROXY='\"URL\"'", "error", "url", &["quotes"]),
        ("https_proxy=127.0.0.1:PORT", "warning", "scheme", &["put http://"]),
        ("HTTPS_PROXY=http://localhost:PORT", "error", "localhost", &["write 127.0.0.1:"]),
        (
            "HTTPS_PROXY=URL\nNO_PROXY=ok,10.*,a;b,http://u:hunter2@c",
            "warning",
            "no-proxy-syntax",
            &["`10.*`", "instead: 10.0.0.0/8,a,b,c"],
        ),
    ] {
        let variables = variables.replace("URL", &parent.url()).replace("PORT", &port.to_string());
        let report = doctor(&k3s("agent", variables), &[]);
        report.has(severity, &format!("service.{id}"), &[words, &["k3s.service.env"]].concat());
    }
}

#[test]
fn localhost_is_harmless_to_docker() {
    let parent = Parent::accepting();
    let url = parent.url().replace("127.0.0.1", "localhost");
    doctor(&docker(host(), format_args!("HTTPS_PROXY={url}")), &[]).is_healthy();
}

#[test]
fn runtime_without_a_proxy_matters_only_behind_one() {
    let (parent, host) = (Parent::accepting(), docker(host(), "A=b"));
    doctor(&host, &[]).is_healthy().has("ok", "service.proxy", &["no proxy"]);
    doctor(&host.upstream(&parent), &[]).has("warning", "service.proxy", &["docker", "setup"]);
}

#[test]
fn the_variable_that_wins_is_the_one_examined() {
    let (parent, loser) = (Parent::accepting(), Parent::accepting());
    let (url, lost) = (parent.url(), loser.url());
    let drop_in = format!("[Service]\nEnvironment=HTTPS_PROXY={lost}\n");
    let host = k3s("agent", format_args!("HTTPS_PROXY={url}\nCONTAINERD_HTTPS_PROXY={url}/"))
        .file("root/etc/systemd/system/k3s.service.d/proxy.conf", drop_in)
        .file("root/etc/docker/daemon.json", json!({"proxies": {"https-proxy": url}}).to_string());
    let report = doctor(&docker(host, format_args!("HTTPS_PROXY={lost}")), &[]);

    report.is_healthy().has("ok", "service.proxy", &["k3s uses", &url, "k3s.service.env"]);
    report.has("ok", "service.proxy", &["k3s's containerd uses", &url]);
    report.has("ok", "service.proxy", &["docker uses", &url, "daemon.json"]);
    assert_eq!(loser.connections(), 0);
}

#[test]
fn file_that_cannot_be_parsed_is_named_but_not_quoted() {
    let report = doctor(&k3s("server", "").file(K3S_CONFIG, "token: [hunter2\n"), &[]);
    report.has("warning", "node.files", &["config.yaml"]);
}

/// Docker with these variables from setup's file, on a host where firsthop runs.
fn behind_firsthop(proxy: &Proxy, variables: impl Display) -> Builder {
    let file = "/etc/firsthop/services/docker.env";
    let host = host().file(&format!("root{file}"), variables.to_string());
    docker(host, format_args!("A=b\nEnvironmentFile={file}")).flag("--listen", proxy.address)
}

#[test]
fn list_that_keeps_targets_from_firsthop_is_named() {
    let (parent, proxy) = (Parent::accepting(), Proxy::builder().start());
    let with = |list| {
        let variables = format!("HTTPS_PROXY=http://{}\nNO_PROXY={list}", proxy.address);
        let host = behind_firsthop(&proxy, variables).upstream(&parent);
        doctor(&host.flag("--never-bypass", "10.200.0.0/16"), &["10.200.0.1:22"])
    };

    for (list, targets) in [("*", "every target"), ("10.0.0.0/8", "10.200.0.0/16")] {
        let report = with(list);
        let text = report.has("warning", "service.bypass", &["docker", targets, "setup"]);
        assert!(!text.contains("docker.env"), "{text}");
        report.has("warning", "target.service", &["docker bypasses", "10.200.0.1:22"]);
    }
    with("10.1.0.0/16").is_healthy().lacks("service.bypass");
}

#[test]
fn dead_entries_are_no_fault_behind_firsthop_or_in_setups_file() {
    let (parent, proxy) = (Parent::accepting(), Proxy::builder().start());
    let own = format!("HTTPS_PROXY=http://{} NO_PROXY=10.*,<local>", proxy.address);
    doctor(&docker(host(), own).flag("--listen", proxy.address), &[]).is_healthy();

    let setups = format!("HTTPS_PROXY={}\nNO_PROXY=10.*,<local>", parent.url());
    doctor(&behind_firsthop(&proxy, setups), &[]).is_healthy();
}

#[test]
fn crio_is_examined() {
    let parent = Parent::accepting();
    let host = host().file("root/lib/systemd/system/crio.service", "[Service]\nExecStart=/x\n");
    doctor(&host.upstream(&parent), &[]).has("warning", "service.proxy", &["crio has no proxy"]);
}

#[test]
fn variable_that_systemd_misreads_is_an_error_with_its_remedy() {
    let parent = Parent::accepting();
    let with = |login| docker(host(), format_args!("\"HTTPS_PROXY={}\"", parent.url_as(login)));
    for (login, words) in [
        ("ann:hunter2%40word", ["drops it", "%%"]),
        ("ann:hunter2%C3%B6", ["replaces", "%%"]),
        ("CORP\\joe:hunter2", ["bad escape", "write"]),
    ] {
        let report = doctor(&with(login), &[]);
        report.has("error", "service.proxy", &[&words[..], &["docker.service"]].concat());
        assert!(report.of("service.proxy").all(|it| it["severity"] != "ok"));
    }
    doctor(&with("ann:hunter2%%40word"), &[]).is_healthy();
}
