//! `firsthop doctor` against real squid, a real API server, and Go's own reading of the variables.
//! k3s is stood in for by its files.

use std::fs;
use std::os::unix::fs::PermissionsExt as _;
use std::path::Path;

use crate::support::*;

const K3S_ENV: &str = "etc/systemd/system/k3s.service.env";

/// What `doctor` printed, whatever its exit status. Each fix is on its finding's line.
struct Report(String);

impl Report {
    #[track_caller]
    fn has(&self, severity: &str, id: &str, words: &[&str]) -> &Self {
        let is_it = |line: &str| {
            line.split_whitespace().take(2).eq([severity, id])
                && words.iter().all(|word| line.contains(word))
        };
        assert!(self.0.lines().any(is_it), "no {severity} {id} with {words:?} in:\n{}", self.0);
        self
    }

    #[track_caller]
    fn is_healthy(&self) -> &Self {
        assert!(self.0.ends_with("no errors, no warnings\n"), "{}", self.0);
        self
    }
}

fn report(doctor: Program) -> Report {
    let Output { stdout, stderr, .. } = doctor.run();
    println!("{stderr}{stdout}");
    Report(stdout.replace("\n ", " "))
}

/// The node's files are under `root`, and its roots are the web CA alone.
fn doctor(lab: &Lab, args: &[&str]) -> Program {
    let root = lab.node.path("root");
    fs::create_dir_all(&root).unwrap();
    let doctor = lab.node.firsthop().args(["doctor", "--root", &root]).args(args);
    doctor.env("SSL_CERT_FILE", &lab.web_ca.path)
}

fn write(lab: &Lab, file: &str, contents: impl AsRef<[u8]>) -> String {
    let path = lab.node.path(&format!("root/{file}"));
    fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    path
}

fn install_k3s(lab: &Lab, arguments: &str, variables: &str) {
    let unit = format!(
        "[Service]\nEnvironmentFile=-/{K3S_ENV}\nExecStart=/usr/local/bin/k3s {arguments}\n"
    );
    write(lab, "etc/systemd/system/k3s.service", unit);
    write(lab, K3S_ENV, variables);
}

#[test]
fn node_that_squid_breaks_is_diagnosed_and_is_healthy_behind_firsthop() {
    let lab = Lab::new();
    lab.corp.add_name("example.com", ORIGIN_IP);
    let (_origin, _squid) = (lab.origin(), lab.squid().basic("ann", "hunter2").start());
    let cluster = lab.cluster(&[], &[]);
    cluster.add_node("worker", &[("Hostname", "worker")]);
    write(&lab, "etc/rancher/k3s/k3s.yaml", fs::read(&cluster.kubeconfig).unwrap());
    let proxy = format!("http://ann:hunter2@{PROXY_NAME}:3128");
    install_k3s(&lab, "server", &format!("HTTPS_PROXY={proxy}\nNO_PROXY=10.0.0.0/8\n"));

    let before = report(doctor(&lab, &[ORIGIN_NAME]));
    before
        .has("error", "service.no-proxy", &["misses worker (Node worker)", "add worker to"])
        .has("ok", "upstream.auth-schemes", &["Basic"])
        .has("ok", "upstream.credentials", &["accepted `ann`"])
        .has("ok", "api.certificate", &[NODE_IP, "cluster CA"])
        .has("ok", "target.certificate", &["web CA"]);
    assert!(before.0.ends_with("1 error, no warnings\n") && !before.0.contains("hunter2"));

    let config = format!("admin = \"127.0.0.1:9900\"\n[[upstream]]\nurl = \"{proxy}\"\n");
    write(&lab, "etc/firsthop/config.toml", config);
    install_k3s(&lab, "server", "HTTPS_PROXY=http://127.0.0.1:3128\nNO_PROXY=10.0.0.0/8,worker\n");
    report(doctor(&lab, &[])).has("error", "daemon.running", &["k3s"]);

    let _firsthop = lab.firsthop(["--root", &lab.node.path("root")]);
    let is_settled = |it: &Report| !it.0.contains("waiting for the API");
    let after = || Some(report(doctor(&lab, &[HTTPS_ORIGIN, HTTP_ORIGIN]))).filter(is_settled);
    wait_for("the daemon's first list of Nodes", after)
        .is_healthy()
        .has("ok", "daemon.discovery", &["Nodes"])
        .has("ok", "target.answer", &[HTTPS_ORIGIN, "200 OK"])
        .has("ok", "target.answer", &[HTTP_ORIGIN, "Via: ", "squid"]);
}

#[test]
fn address_that_changes_at_boot_is_met_with_its_subnet() {
    let lab = Lab::new();
    let squid = lab.squid().start();
    lab.node.ip("address add 172.28.77.5/16 dev to-worker");
    // Under --root the routing table is a file like any other.
    let routes = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\n\
        to-worker\t00000000\t01001CAC\t0003\t0\t0\t100\t00000000\t0\n";
    write(&lab, "proc/net/route", routes);
    let with = |list: &str| {
        install_k3s(&lab, "server", &format!("HTTPS_PROXY={}\nNO_PROXY={list}\n", squid.url()));
        report(doctor(&lab, &[]))
    };

    let words = ["misses 172.28.77.5 (interface to-worker), which", "add 172.28.0.0/16 to"];
    with("10.0.0.0/8,172.28.1.1").has("error", "service.no-proxy", &words);
    with("10.0.0.0/8,172.28.0.0/16").has("ok", "service.no-proxy", &["covers"]);
}

#[test]
fn each_step_toward_squid_can_fail() {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().basic("ann", "hunter2").start());
    let at = |url: &str| {
        let url = url.replace("HOST", &format!("ann:hunter2@{PROXY_NAME}"));
        report(doctor(
            &lab,
            &["--no-probe", "--upstream", &url, "--upstream-ca", &lab.corp_ca.path],
        ))
    };

    at("https://HOST:3129").is_healthy().has("ok", "upstream.certificate", &["corp CA"]);
    at("http://typo.corp.example:3128").has("error", "upstream.name", &["typo.corp.example"]);
    at("http://HOST:8080").has("error", "upstream.connection", &["refused"]);
    at("https://HOST:3128").has("error", "upstream.scheme", &["write http://"]);
    at("http://HOST:3129").has("error", "upstream.scheme", &["write https://"]);
    at(&format!("https://{CORP_IP}:3129")).has("error", "upstream.certificate", &[PROXY_NAME]);
    at(&format!("http://bob:wrong@{PROXY_NAME}:3128")).has("error", "upstream.credentials", &[]);
    assert_eq!(
        squid.finish().iter().filter(|access| access.user.as_deref() == Some("bob")).count(),
        1
    );
}

#[test]
fn name_that_is_refused_for_want_of_dns_is_not_blamed_on_a_rule() {
    let lab = Lab::new();
    let flags = ["--upstream", "http://127.0.0.1:9", "--unresolved", "refuse"];
    let doctor = doctor(&lab, &flags).args(["--bypass", "10.0.0.0/8", "wiki.example"]);

    report(doctor).has("error", "target.route", &["this host's DNS", "never_bypass"]);
}

#[test]
fn never_bypass_is_advised_only_where_it_could_help_and_leaks_nothing() {
    let lab = Lab::new();
    let advises = |flags: &[&str], host: &str| {
        let report = report(doctor(&lab, flags).args(["--bypass", host, host]));
        report.has("error", "target.connection", &[host]).0.contains("never_bypass")
    };
    let upstream = ["--upstream", "http://127.0.0.1:9"];
    lab.node.add_name(ORIGIN_NAME, ORIGIN_IP);
    lab.node.add_name("web.default.svc", ORIGIN_IP);

    assert!(advises(&upstream, ORIGIN_NAME));
    assert!(!advises(&[], ORIGIN_NAME));
    assert!(!advises(&upstream, "web.default.svc"));
    assert!(!advises(&upstream, "gone.default.svc.cluster.local"));
}

#[test]
fn host_with_no_way_out_is_not_healthy() {
    let lab = Lab::new();
    let words = ["example.com:443, directly", "setup --upstream"];
    report(doctor(&lab, &[])).has("error", "target.connection", &words);
}

#[test]
fn squid_that_re_signs_tls_is_named() {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().inspecting(&lab).start());
    let at = |url: String| {
        doctor(&lab, &["--upstream", &url, "--upstream-ca", &lab.corp_ca.path, HTTPS_ORIGIN])
    };

    assert!(!report(at(squid.tls_url())).is_healthy().0.contains("target.re-signed"));
    report(at(squid.url())).has("error", "target.re-signed", &["corp CA", "containerd", "pods"]);

    let pem = fs::read(&lab.corp_ca.path).unwrap();
    let added = write(&lab, "usr/local/share/ca-certificates/corp.crt", pem);
    report(at(squid.url()).env("SSL_CERT_FILE", added)).is_healthy().has(
        "ok",
        "target.re-signed",
        &["corp CA", "pods"],
    );
}

#[test]
fn url_inside_the_cluster_shows_who_answers_on_each_route() {
    let lab = Lab::new();
    let (app, squid) = (Origin::http(&lab.worker, 80), lab.squid().start());
    let url = format!("http://{WORKER_NAME}/ping");
    let with = |rule| report(doctor(&lab, &["--upstream", &squid.url(), "--bypass", rule, &url]));

    with("other.example").has("error", "target.answer", &["the proxy itself", "ERR_DNS_FAIL"]).has(
        "ok",
        "target.other-route",
        &["directly", "200 OK", "to `bypass`"],
    );
    let asked = || squid.accesses().iter().filter(|it| it.target == url).count();
    squid.wait_for("its log", || (asked() == 1).then_some(()));
    let direct = with("10.0.0.0/8");
    direct.is_healthy().has("ok", "target.answer", &["directly", "200 OK"]);
    assert!(!direct.0.contains("target.other-route") && asked() == 1, "{}", direct.0);
    let flags = ["--upstream", &squid.url(), "--bypass", "10.0.0.0/8", "--compare", &url];
    report(doctor(&lab, &flags)).has("ok", "target.other-route", &["503", "squid"]);
    assert!(app.requests().iter().all(|it| it.uri == "/ping" && it.headers["host"] == WORKER_NAME));
}

#[test]
fn helm_jobs_need_a_listener_that_admits_pods() {
    let lab = Lab::new();
    install_k3s(&lab, "server", &format!("HTTPS_PROXY=http://{NODE_IP}:3128\n"));
    let chart = "kind: HelmChart\nspec:\n  chart: oci://charts.example/app\n";
    write(&lab, "var/lib/rancher/k3s/server/manifests/app.yaml", chart);
    let with = |keys: &str| {
        let config = format!("listen = [{{ address = \"{NODE_IP}:3128\", {keys} }}]");
        write(&lab, "etc/firsthop/config.toml", config);
        let _firsthop = lab.firsthop(["--root", &lab.node.path("root")]);
        report(doctor(&lab, &[]))
    };

    with("allow = \"10.1.0.0/24\"").has("error", "daemon.pods", &["admits no pod", "app.yaml"]);
    with("pods = true").has("ok", "daemon.pods", &["admitted"]);
}

#[test]
fn without_root_it_says_what_it_could_not_read() {
    let lab = Lab::new();
    let squid = lab.squid().start();
    install_k3s(&lab, "server", "");
    let url = squid.url();
    let config =
        format!("[[upstream]]\nurl = \"{url}\"\nusername = \"ann\"\npassword_file = \"pw\"");
    write(&lab, "etc/firsthop/config.toml", config);
    for file in [K3S_ENV, "etc/firsthop/pw"] {
        fs::set_permissions(write(&lab, file, "A=b"), fs::Permissions::from_mode(0o000)).unwrap();
    }

    let doctor = lab.node.unprivileged(env!("CARGO_BIN_EXE_firsthop"));
    let report = report(doctor.args(["doctor", "--root", &lab.node.path("root")]));
    report.has("warning", "node.files", &["k3s.service.env", "as root"]);
    report.has("warning", "upstream.credentials", &["as root"]);
    assert!(!report.0.contains("service.proxy"), "{}", report.0);
}

#[test]
fn variables_are_read_as_kubectl_reads_them() {
    let lab = Lab::new();
    lab.node.add_name("a.corp.example", WORKER_IP);
    let stand_in = Origin::http(&lab.node, 9);
    let is_proxied = |target: &str, proxy: &str, list: &str| {
        let (server, before) = (format!("--server=https://{target}"), stand_in.requests().len());
        let kubectl = lab.node.program("kubectl").args([&server, "--token=t", "get", "--raw", "/"]);
        kubectl.envs(&[("HTTPS_PROXY", proxy), ("NO_PROXY", list)]).run().failure();
        stand_in.requests().len() > before
    };
    let doctor = |target: &str, proxy: &str, list: &str| {
        install_k3s(&lab, "agent", &format!("HTTPS_PROXY='{proxy}'\nNO_PROXY='{list}'\n"));
        report(doctor(&lab, &["--no-discovery", "--bypass", "*", target])).0
    };

    let (name, address) = ("a.corp.example:8443", "10.1.0.2:8443");
    let for_name = "corp.example|.corp.example|*.corp.example|x, Corp.Example |corp.example:8443|x,*|\
        .a.corp.example|*corp.example|corp.example.|corp.example:443|x;corp.example|10.0.0.0/8";
    let for_address = "10.9.9.9/8|10.1.0.2:8443|::ffff:10.1.0.2|::ffff:10.0.0.0/104|\
        10.*|.0.2|10/8|10.0.0.0/8:8443|::/0|\"10.1.0.2\"";
    let mut verdicts = Vec::new();
    for (target, lists) in [(name, for_name), (address, for_address)] {
        for list in lists.split('|') {
            let proxy = "http://127.0.0.1:9";
            let is_proxied = is_proxied(target, proxy, list);
            assert_eq!(
                doctor(target, proxy, list).contains("target.service"),
                is_proxied,
                "{list}"
            );
            verdicts.push(is_proxied);
        }
    }
    assert!(verdicts.contains(&true) && verdicts.contains(&false));

    for login in
        ["ann:p@ss", "CORP%5Cann:a!b", r"CORP\ann:pw", "ann:p#1", "ann:100%sure", "ann:a/b"]
    {
        let proxy = format!("http://{login}@127.0.0.1:9");
        let is_understood = is_proxied(name, &proxy, "");
        assert_eq!(!doctor(name, &proxy, "").contains("service.url"), is_understood, "{login}");
    }
}
