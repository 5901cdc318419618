//! firsthop as a container has it: static, alone in its root, the first process, and not root.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};

use crate::support::*;

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging");
/// tests/run links it: `packaging/static target/debug/firsthop-static`.
const STATIC: &str = concat!(env!("CARGO_BIN_EXE_firsthop"), "-static");
const URL: &str = "http://127.0.0.1:3128";

#[test]
fn static_binary_serves_from_an_empty_root_and_asks_dns() {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().basic("ann", "secret").start());
    // With no resolv.conf, the name server is on loopback. Only it knows this name.
    let dns = lab.node.program("dnsmasq").args(["--no-daemon", "--no-resolv", "--no-hosts"]);
    let dns = dns
        .args(["--conf-file=/dev/null", &format!("--host-record=gate.example,{CORP_IP}")])
        .spawn();
    dns.wait_for_port(53);
    let mut container = Container::of_image(&lab.node, "empty");
    container.set("FIRSTHOP_UPSTREAM", "http://ann:secret@gate.example:3128");
    container.health().failure();

    let firsthop = container.start();

    assert_eq!(lab.curl(URL, HTTPS_ORIGIN).run().stdout(), GREETING);
    squid.wait_for_access(|access| access.user.as_deref() == Some("ann"));
    container.health().stdout();
    firsthop.wait_for_log("this is the static binary: it has no Kerberos");
}

#[test]
fn static_binary_names_what_it_cannot_do_and_the_dynamic_one_does_not() {
    let lab = Lab::new();
    let _worker = Origin::http(&lab.worker, 80);
    let kerberos = "auth_param negotiate program /usr/lib/squid/negotiate_kerberos_auth
        acl account proxy_auth REQUIRED
        http_access deny !account";
    let squid = lab.squid().config(kerberos).start();
    // These would hide /etc/passwd and /etc/hosts, if they were obeyed.
    lab.node.write("nsswitch.conf", "passwd: systemd\nhosts: mdns4_minimal dns\n");
    let run =
        lab.node.program(STATIC).args(["run", "--log-format=json", "--upstream", &squid.url()]);

    let firsthop = Firsthop::start(run.env("FIRSTHOP_ALLOW_USERS", "daemon"));

    firsthop.wait_for_log("the static binary cannot ask mdns4_minimal,");
    assert_eq!(lab.curl(URL, "http://worker/").run().stdout(), GREETING);
    let refusal = lab.curl(URL, HTTP_ORIGIN).run().failure();
    assert!(refusal.contains("this static build cannot load GSSAPI"), "{refusal}");
    assert!(!lab.firsthop(["--listen", "127.0.0.1:0"]).log().contains("static"));
}

#[test]
fn first_process_reaps_orphans_stays_on_sigusr2_and_stops_on_sigterm() {
    let lab = Lab::new();
    let firsthop = Container::of_image(&lab.node, "root").start();
    let init = wait_for("the first process", || children(firsthop.pid()).pop());

    // As `kubectl exec` can leave one behind.
    let enter = lab.node.program("nsenter").args(["--pid", "--target", &init.to_string()]);
    enter.args(["sh", "-c", "sleep 1000 &"]).run().stdout();
    kill_process(wait_for("the orphan", || children(init).pop()), Signal::KILL).unwrap();
    wait_until("the orphan to be reaped", || children(init).is_empty());

    kill_process(init, Signal::USR2).unwrap();
    firsthop.wait_for_log("upgrade failed");
    kill_process(init, Signal::TERM).unwrap();
    assert_eq!(firsthop.wait().status.code(), Some(0));
}

#[test]
fn exec_as_first_process_reaps_orphans_and_keeps_its_commands_status() {
    let lab = Lab::new();
    let script = "orphan=$(sh -c 'sleep 0.1 >/dev/null & echo $!')
        for _ in $(seq 100); do kill -0 $orphan || exit 7; sleep 0.1; done";
    let exec = [STATIC, "exec", "--", "sh", "-c", script];

    let ended = lab.node.program("unshare").args(["--pid", "--fork"]).args(exec).spawn().wait();

    assert_eq!(ended.status.code(), Some(7));
}

#[test]
fn first_process_obeys_sigterm_while_it_starts() {
    let lab = Lab::new();
    let mut container = Container::of_image(&lab.node, "root");
    container.set("FIRSTHOP_CONFIG", "/slow.toml");
    let pipe = lab.node.path("root/slow.toml");
    lab.node.program("mkfifo").arg(&pipe).run().stdout();
    let firsthop = container.run(&["run"]).spawn();
    // This opens only once firsthop has opened the other end.
    let flags = rustix::fs::OFlags::WRONLY | rustix::fs::OFlags::NONBLOCK;
    let _writer = firsthop.wait_for("a read", || rustix::fs::open(&pipe, flags, 0.into()).ok());

    kill_process(children(firsthop.pid())[0], Signal::TERM).unwrap();

    assert_eq!(firsthop.wait().status.code(), Some(143));
}

#[test]
fn every_flag_has_a_variable_that_does_the_same() {
    let lab = Lab::new();
    let Identity { cert, key } = lab.corp_ca.server(&["localhost"]);
    lab.node.write("other/etc/firsthop/config.toml", "threads = 3");
    let list = lab.node.write("list", "a.example");
    let script = lab.node.write("a.pac", "function FindProxyForURL() { return 'DIRECT' }");
    let example = |flag: &str| match flag {
        "no-resolve" | "no-discovery" => None,
        "config" => Some("other/etc/firsthop/config.toml"),
        "root" | "state-dir" | "kubeconfig" => Some("other"),
        "listen" | "transparent" | "dns" | "admin" => Some("127.0.0.1:4000"),
        "allow" | "bypass" | "never-bypass" | "block" => Some("10.0.0.0/8,10.9.0.1"),
        "bypass-file" => Some(&*list),
        "tls-cert" => Some(&*cert),
        "tls-key" => Some(&*key),
        "upstream" => Some("socks5://b.example"),
        "upstream-ca" => Some(&*lab.corp_ca.path),
        "pac" => Some(&*script),
        "unresolved" => Some("refuse"),
        "log-level" => Some("debug"),
        "log-format" => Some("json"),
        _ => panic!("--{flag} needs an example here"),
    };
    let firsthop = || lab.node.program(env!("CARGO_BIN_EXE_firsthop"));
    let check = || {
        let check = firsthop().args(["check", "--json"]).env("HTTPS_PROXY", "https://a.example");
        // A certificate needs its key.
        check.env("FIRSTHOP_TLS_CERT", "tls.crt").env("FIRSTHOP_TLS_KEY", "tls.key")
    };
    fs::copy(&cert, lab.node.path("tls.crt")).unwrap();
    fs::copy(&key, lab.node.path("tls.key")).unwrap();
    let (help, plain) = (firsthop().arg("--help").run().stdout(), check().run().stdout());
    let lines = help.lines().skip_while(|line| *line != "Settings:");
    let flags = lines.filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    let flags: Vec<_> = flags.collect();
    assert!(flags.len() > 20, "{help}");

    for flag in flags {
        let (value, name) = (example(flag), flag.to_uppercase().replace('-', "_"));
        let (flag, name) = (format!("--{flag}"), format!("FIRSTHOP_{name}"));
        let by_flag = check().arg(&flag).args(value).run().stdout();
        let by_variable = check().env(&name, value.unwrap_or("true")).run().stdout();
        assert_ne!(by_flag, plain, "{flag} changed nothing");
        assert_eq!(by_variable.replace(&name, &flag), by_flag);
    }
}

/// An API server is costly to start, so this one test has both manifests.
#[test]
fn manifests_are_accepted_and_their_pods_work_with_the_least_rights() {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().start());
    let rule = json!({"level": "Metadata", "userGroups": ["system:serviceaccounts"]});
    let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [rule]});
    lab.node.write("audit.json", policy.to_string());
    let cluster = lab.cluster(&[], &["--audit-policy-file=audit.json", "--audit-log-path=audit"]);
    let kubectl = |words: &str| cluster.kubectl(&words.split(' ').collect::<Vec<_>>());
    kubectl("label namespace default pod-security.kubernetes.io/warn=restricted").run().stdout();
    let create = kubectl("create --validate=strict --warnings-as-errors --output=json --filename");
    let created = create.arg(format!("{PACKAGING}/kubernetes")).run().stdout();
    let objects = serde_json::Deserializer::from_str(&created).into_iter();
    let objects: Vec<Value> = objects.map(Result::unwrap).collect();
    let object = |kind: &str| objects.iter().find(|it| it["kind"] == kind).unwrap();
    let pod = |kind: &str| &object(kind)["spec"]["template"]["spec"];

    let spec = &pod("Job")["initContainers"][0];
    let sidecar = Container::of_spec(&lab, "sidecar", spec, &squid);
    let firsthop = sidecar.start();
    sidecar.probe(&spec["startupProbe"]);
    let variables = items(&pod("Job")["containers"][0]["env"]);
    let curl = lab.node.program("curl").args(["--cacert", &lab.web_ca.path, HTTPS_ORIGIN]);
    let curl = variables.fold(curl, |curl, it| curl.env(text(&it["name"]), text(&it["value"])));
    assert_eq!(curl.run().stdout(), GREETING);
    drop(firsthop);
    wait_until("the sidecar's end", || !lab.node.listens_on(3128) && !lab.node.listens_on(9128));

    let spec = &pod("DaemonSet")["containers"][0];
    let daemon = Container::of_spec(&lab, "daemon", spec, &squid);
    let account = text(&pod("DaemonSet")["serviceAccountName"]);
    let token = kubectl(&format!("create token --namespace kube-system {account}")).run().stdout();
    daemon.write("/var/run/secrets/kubernetes.io/serviceaccount/token", token);
    let ca = fs::read(&lab.cluster_ca.path).unwrap();
    daemon.write("/var/run/secrets/kubernetes.io/serviceaccount/ca.crt", ca);
    let config = text(&object("ConfigMap")["data"]["config.toml"]);
    daemon.write("/etc/firsthop/config.toml", config.replace("#listen", "listen"));
    let _firsthop = daemon.start();
    daemon.probe(&spec["readinessProbe"]);
    let get = &spec["livenessProbe"]["httpGet"];
    let url = format!("http://{}:{}{}", text(&get["host"]), get["port"], text(&get["path"]));
    lab.curl("", &url).run().stdout();
    follows_a_new_node(&lab, &cluster, &daemon);

    let rules = ["ClusterRole", "Role"].into_iter().flat_map(|kind| items(&object(kind)["rules"]));
    let mut granted = BTreeSet::new();
    for rule in rules {
        for (verb, resource) in items(&rule["verbs"])
            .flat_map(|verb| items(&rule["resources"]).map(move |it| (verb, it)))
        {
            granted.insert(format!("{verb} {resource} {}", rule["resourceNames"][0]));
        }
    }
    wait_until("each right to be used", || asked(&lab).is_superset(&granted));
    assert_eq!(asked(&lab), granted);
}

/// The Node's name goes direct, and its pods are served.
fn follows_a_new_node(lab: &Lab, cluster: &Cluster, daemon: &Container) {
    let explain = || daemon.run(&["explain", "--json", "10.2.0.5:80"]).run().stdout();
    let as_pod = || {
        let curl = lab.worker.program("curl").args(["--fail", "--interface", WORKER_ROUTED_IP]);
        curl.args(["--proxy", &format!("{NODE_IP}:3128"), HTTP_ORIGIN]).run()
    };
    assert!(explain().contains(r#""route":"upstream""#));
    assert!(as_pod().failure().contains("403"));

    let node = json!({"metadata": {"name": "late"}, "spec": {"podCIDR": "10.2.0.0/24"}});
    cluster.request("POST", "/api/v1/nodes", Some(&node));

    wait_until("the Node's rule", || explain().contains("Node late"));
    assert_eq!(as_pod().stdout(), GREETING);
}

/// What ServiceAccounts have asked of the API server, none of which it may have refused.
fn asked(lab: &Lab) -> BTreeSet<String> {
    let log = fs::read_to_string(lab.node.path("audit")).unwrap();
    let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let request = |event: Value| {
        let object = &event["objectRef"];
        assert_ne!(event["responseStatus"]["code"], 403, "{event}");
        format!("{} {} {}", event["verb"], object["resource"], object["name"])
    };
    events.filter(|event| event["stage"] != "RequestReceived").map(request).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn children(parent: Pid) -> Vec<Pid> {
    let pgrep =
        std::process::Command::new("pgrep").args(["--parent", &parent.to_string()]).output();
    let ids = String::from_utf8(pgrep.unwrap().stdout).unwrap();
    ids.lines().filter_map(|id| Pid::from_raw(id.parse().ok()?)).collect()
}

/// A root that holds the static binary and nothing else, in a host's network.
struct Container {
    host: Host,
    root: String,
    variables: Vec<(String, String)>,
}

impl Container {
    /// With the Containerfile's variables.
    fn of_image(host: &Host, name: &str) -> Self {
        let root = host.path(name);
        fs::create_dir_all(format!("{root}/usr/bin")).unwrap();
        fs::copy(STATIC, format!("{root}/usr/bin/firsthop"))
            .unwrap_or_else(|why| panic!("run `packaging/static {STATIC}` first: {why}"));
        let mut container = Self { host: host.clone(), root, variables: Vec::new() };
        let file = fs::read_to_string(format!("{PACKAGING}/Containerfile")).unwrap();
        let pairs = file.lines().filter_map(|line| line.strip_prefix("ENV "));
        for (name, value) in pairs.flat_map(|it| it.split(' ')).filter_map(|it| it.split_once('='))
        {
            container.set(name, value);
        }
        container.set("FIRSTHOP_LOG_FORMAT", "json");
        container
    }

    /// As a kubelet would make it. Every Secret holds squid's URL.
    fn of_spec(lab: &Lab, name: &str, spec: &Value, squid: &Squid) -> Self {
        let mut container = Self::of_image(&lab.node, name);
        container.write("/etc/hosts", fs::read(lab.node.path("hosts")).unwrap());
        container.set("KUBERNETES_SERVICE_HOST", NODE_IP);
        container.set("KUBERNETES_SERVICE_PORT", "6443");
        for variable in items(&spec["env"]) {
            container
                .set(text(&variable["name"]), variable["value"].as_str().unwrap_or(&squid.url()));
        }
        container
    }

    fn set(&mut self, name: &str, value: &str) {
        self.variables.push((name.into(), value.into()));
    }

    fn write(&self, inside: &str, contents: impl AsRef<[u8]>) {
        self.host.write(&format!("{}{inside}", self.root), contents);
    }

    fn run(&self, args: &[&str]) -> Program {
        let unshare = self.host.program("unshare").args(["--map-user=65532", "--map-group=65532"]);
        let unshare = unshare.args(["--pid", "--kill-child", "--root", &self.root]);
        let variables = self.variables.iter();
        variables.fold(unshare, |it, (name, value)| it.env(name, value)).arg("firsthop").args(args)
    }

    fn start(&self) -> Firsthop {
        Firsthop::start(self.run(&["run"]))
    }

    fn health(&self) -> Output {
        self.run(&["health"]).run()
    }

    /// Waits until a manifest's probe passes.
    fn probe(&self, probe: &Value) {
        let command: Vec<_> = items(&probe["exec"]["command"]).map(text).collect();
        assert_eq!(command[0], "firsthop");
        wait_until("a probe to pass", || {
            let probe = self.run(&command[1..]).run();
            assert_ne!(probe.status.code(), Some(2), "{probe:#?}");
            probe.status.success()
        });
    }
}
