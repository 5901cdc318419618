use super::*;

#[test]
fn running_one_is_ready_and_in_step() {
    let parent = Parent::accepting();
    let proxy = discovering().upstream(&parent).flag("--admin", "./admin.sock").start();
    let host = docker(Builder::clone(&proxy), format_args!("HTTPS_PROXY=http://{}", proxy.address));
    let report = doctor(&host.flag("--listen", proxy.address), &[]);

    for check in ["running", "ready", "upstream", "discovery"] {
        report.is_healthy().has("ok", &format!("daemon.{check}"), &[]);
    }
    report.has("ok", "service.proxy", &["docker uses firsthop"]);
    assert!(!proxy.log().contains("malformed"), "it left a failure in the daemon's log");
}

#[test]
fn stopped_one_is_an_error_once_a_service_depends_on_it() {
    let host = host().flag("--listen", closed_port());
    doctor(&host, &[]).has("warning", "daemon.running", &["does not listen"]);

    let host = docker(host, format_args!("HTTPS_PROXY=http://{}", closed_port()));
    doctor(&host, &[]).has("error", "daemon.running", &["docker"]);
}

#[test]
fn another_proxy_on_its_port_is_not_taken_for_it() {
    let parent = Parent::accepting();
    let report = doctor(&host().flag("--listen", parent.address()), &[]);
    report.has("warning", "daemon.running", &["another program"]);
}

#[test]
fn unready_or_unreachable_admin_is_reported() {
    let unready = Server::scripted(|mut wire| {
        if wire.request().is_some() {
            wire.respond("503 Service Unavailable", &[], "draining");
        }
    });
    doctor(&host().flag("--admin", &unready), &[]).has("error", "daemon.ready", &["draining"]);
    doctor(&host().flag("--admin", closed_port()), &[]).has(
        "warning",
        "daemon.ready",
        &["refused"],
    );
}

#[test]
fn its_own_troubles_are_passed_on() {
    let daemon = discovering().flag("--upstream", closed_port()).flag("--kubeconfig", "missing");
    let proxy = daemon.flag("--admin", "./admin.sock").start();
    proxy.connect(OUTSIDE).assert_failure(502, &["refused"]);
    proxy.write("config.toml", "bypas = []");
    proxy.try_reload();
    let report = doctor(&host().flag("--admin", proxy.path("admin.sock").display()), &[]);

    report.has("warning", "daemon.upstream", &["refused"]);
    report.has("warning", "daemon.discovery", &["missing"]);
    report.has("warning", "daemon.ready", &["reload failed", "bypas"]);
}

#[test]
fn its_rejected_login_is_not_reported_as_ok() {
    let parent = Parent::with_login("ann", "right");
    let daemon = host().flag("--upstream", parent.url_as("ann:hunter2"));
    let proxy = daemon.flag("--admin", "./admin.sock").start();
    proxy.connect(OUTSIDE).assert_failure(502, &[]);
    let report = doctor(&host().flag("--admin", proxy.path("admin.sock").display()), &[]);

    report.has("warning", "daemon.upstream", &["cannot log in"]);
}

#[test]
fn https_toward_it_gets_a_warning() {
    let proxy = Proxy::builder().start();
    let host = k3s("agent", format_args!("HTTPS_PROXY=https://{}", proxy.address));
    let report = doctor(&host.flag("--listen", proxy.address), &[]);

    report.has("warning", "service.scheme", &[&format!("write http://{}", proxy.address)]);
}

#[test]
fn loopback_proxy_is_an_error_only_with_a_chart_from_outside() {
    let parent = Parent::accepting();
    let chart = |spec| format!("kind: Namespace\n---\nkind: HelmChart\nspec: {{{spec}}}\n");
    let host = k3s("server", format_args!("HTTPS_PROXY={}", parent.url())).file(
        &format!("{MANIFESTS}/packaged.yaml"),
        chart("chart: 'https://%{KUBERNETES_API}%/static/a.tgz'"),
    );
    doctor(&host, &[]).is_healthy().has("ok", "daemon.pods", &["--pods"]);

    let host = host.file(&format!("{MANIFESTS}/own.yaml"), chart("repo: 'https://charts.example'"));
    doctor(&host, &[]).has("error", "daemon.pods", &["own.yaml", "--pods"]);
}
