use super::*;

/// An API server with one Node, and a node of `role` that has credentials for it.
fn node(role: &str, variables: impl Display, identity: &Identity, ca: &str) -> (Server, Builder) {
    let api = https(identity, |request| {
        let worker = json!({
            "metadata": {"name": "worker.lab.example"},
            "spec": {"podCIDRs": ["10.42.1.0/24"]},
            "status": {"addresses": [{"type": "InternalIP", "address": "10.1.0.2"}]},
        });
        let items = if request.target.contains("/nodes") { vec![worker] } else { vec![] };
        json!({"metadata": {"resourceVersion": "1"}, "items": items}).to_string()
    });
    let cluster = json!({
        "server": format!("https://{api}"),
        "certificate-authority-data": BASE64_STANDARD.encode(ca),
    });
    let kubeconfig = json!({
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": {"token": "hunter2"}}],
    });
    let host = k3s_with(discovering(), role, variables);
    (api, host.file("root/etc/rancher/k3s/k3s.yaml", kubeconfig.to_string()))
}

fn sound_node(role: &str, variables: impl Display) -> (Server, Builder) {
    let (identity, ca) =
        dated(&["127.0.0.1", "kubernetes.default.svc.cluster.local"], [-DAY, 300 * DAY]);
    node(role, variables, &identity, &ca)
}

fn behind(parent: &Parent, role: &str, list: &str) -> Report {
    let (_api, host) =
        sound_node(role, format_args!("HTTPS_PROXY={}\nNO_PROXY={list}", parent.url()));
    doctor(&host, &[])
}

#[test]
fn healthy_server_raises_no_warning() {
    let report = behind(&Parent::accepting(), "server", "10.1.0.0/24,.lab.example");

    for id in [
        "service.no-proxy",
        "cluster.discovery",
        "cluster.domain",
        "api.connection",
        "api.certificate",
    ] {
        report.is_healthy().has("ok", id, &[]);
    }
    for id in ["cluster.quoted-flag", "cluster.server-flag", "cluster.bypass"] {
        report.lacks(id);
    }
}

#[test]
fn cidr_does_not_cover_a_nodes_name() {
    let parent = Parent::accepting();
    let words = ["misses worker.lab.example (Node worker.lab.example), which", "never matches"];
    behind(&parent, "server", "10.0.0.0/8").has("warning", "service.no-proxy", &words);

    let by_name = "server --kube-apiserver-arg=kubelet-preferred-address-types=Hostname";
    behind(&parent, by_name, "10.0.0.0/8").has("error", "service.no-proxy", &words);
}

#[test]
fn server_adds_its_ranges_and_domains_but_an_agent_does_not() {
    let parent = Parent::accepting();
    let server = behind(&parent, "server", ".lab.example");
    server.has("error", "service.no-proxy", &["misses 10.1.0.2 (Node worker.lab.example), which"]);

    let agent = behind(&parent, "agent", ".lab.example,10.1.0.2");
    let missed = [".cluster.local", ".svc", "10.42.0.0/16", "10.43.0.0/16"];
    let text = agent.has("error", "service.no-proxy", &missed);
    assert!(!text.contains("10.42.1.0/24") && !text.contains("worker"), "{text}");
}

#[test]
fn firsthop_makes_up_for_no_proxy() {
    let proxy = Proxy::builder().upstream(&Parent::accepting()).start();
    let (_api, host) = sound_node("agent", format_args!("HTTPS_PROXY=http://{}", proxy.address));
    let report = doctor(&host.flag("--listen", proxy.address), &[]);

    report.is_healthy().has("ok", "service.no-proxy", &["firsthop sends direct"]);
}

#[test]
fn node_that_a_server_would_dial_through_firsthop_is_named() {
    let proxy = Proxy::builder().upstream(&Parent::accepting()).start();
    let with = |role, list| {
        let variables = format!("HTTPS_PROXY=http://{}\nNO_PROXY={list}", proxy.address);
        let (_api, host) = sound_node(role, variables);
        doctor(&host.flag("--listen", proxy.address), &[])
    };

    let words = ["10.1.0.2 (Node worker.lab.example)", "reverse tunnels", "add 10.1.0.2 to"];
    with("server", ".lab.example").has("warning", "service.no-proxy", &words);
    with("server", "10.0.0.0/8").is_healthy();
    let by_name = "server --kube-apiserver-arg=kubelet-preferred-address-types=Hostname";
    with(by_name, "10.0.0.0/8").has("warning", "service.no-proxy", &["add worker.lab.example to"]);
}

#[test]
fn agent_whose_list_covers_a_server_that_is_behind_the_proxy_is_named() {
    let parent = Parent::accepting();
    let proxy = Proxy::builder().upstream(&parent).start();
    let with = |list| {
        let variables = format!(
            "K3S_URL=https://192.0.2.1:6443\nK3S_AGENT_HTTP_PROXY_ALLOWED=true\n\
             HTTPS_PROXY=http://{}\nNO_PROXY={list}",
            proxy.address
        );
        let host = discovering().flag("--upstream", format!("http://{}", closed_port()));
        doctor(&k3s_with(host, "agent", variables).flag("--listen", proxy.address), &[])
    };

    with("192.0.2.0/24").has("warning", "service.bypass", &["192.0.2.1 by the proxy"]);
    with("192.0.2.2/31").lacks("service.bypass");
}

#[test]
fn api_server_that_sends_webhooks_to_firsthop_is_an_error() {
    let proxy = Proxy::builder().start();
    let with = |list| {
        let url = format!("http://{}", proxy.address);
        let variables =
            json!([{"name": "HTTPS_PROXY", "value": url}, {"name": "NO_PROXY", "value": list}]);
        let pod = json!({"spec": {"containers": [{"env": variables}]}}).to_string();
        let host = host().file("root/etc/kubernetes/manifests/kube-apiserver.yaml", pod);
        doctor(&host.flag("--listen", proxy.address), &[])
    };

    with("localhost").has("error", "service.no-proxy", &["webhooks", "add .svc", "apiserver.yaml"]);
    with("localhost,.svc").is_healthy();
}

#[test]
fn flag_quoted_with_its_value_is_reported() {
    let report = doctor(&k3s("server '--cluster-domain corp.k8s' '--token hunter2'", ""), &[]);

    report.has("error", "cluster.quoted-flag", &["'--cluster-domain' 'corp.k8s'", "k3s.service"]);
    report.has("error", "cluster.quoted-flag", &["--token"]);
    doctor(&k3s("server '--cluster-domain' 'corp.k8s'", ""), &[]).is_healthy();
}

#[test]
fn token_that_quoting_swallowed_is_not_shown() {
    let report = doctor(&k3s("agent '--cluster-cidr=10.1.0.0/16 --token hunter2'", ""), &[]);
    report.has("warning", "cluster.server-flag", &["`cluster-cidr: 10.1.0.0/16`"]);
}

#[test]
fn each_services_own_password_is_tried() {
    let parent = Parent::with_login("ann", "right");
    let host = k3s("agent", format_args!("HTTPS_PROXY={}", parent.url_as("ann:right")));
    let host = docker(host, format_args!("HTTPS_PROXY={}", parent.url_as("ann:hunter2")));
    doctor(&host, &[]).has("error", "upstream.credentials", &[]);
}

#[test]
fn servers_flag_on_an_agent_is_reported() {
    let report = doctor(&k3s("agent '--cluster-domain' 'corp.k8s'", ""), &[]);
    report.has("warning", "cluster.server-flag", &["cluster-domain: corp.k8s"]);
}

#[test]
fn servers_that_disagree_about_the_domain_are_reported() {
    let (_api, host) = sound_node("server --cluster-domain corp.k8s", "");
    doctor(&host, &[]).has("error", "cluster.domain", &["corp.k8s", "cluster.local"]);
}

#[test]
fn api_certificate_is_held_against_the_address_in_use() {
    for (name, days, is_trusted, severity, words) in [
        ("10.0.0.9", [-1, 300], true, "error", &["for 10.0.0.9, not 127.0.0.1", "tls-san"][..]),
        ("127.0.0.1", [-1, 300], false, "error", &["Dated CA"]),
        ("127.0.0.1", [-300, -1], true, "error", &["expired"]),
        ("127.0.0.1", [-300, 2], true, "warning", &["renew"]),
    ] {
        let (identity, ca) = dated(&[name], days.map(|days| days * DAY));
        let ca = if is_trusted { ca } else { Authority::new("other").pem() };
        let (_api, host) = node("server", "", &identity, &ca);
        doctor(&host, &[]).has(severity, "api.certificate", words);
    }
}

#[test]
fn agents_server_address_is_held_against_the_certificate_too() {
    let (api, host) = sound_node("agent", "");
    let server = format!("server: https://localhost:{}", api.address().port());
    let report = doctor(&host.file(K3S_CONFIG, server), &[]);

    report.has("error", "api.certificate", &["not localhost", "config.yaml"]);
}

#[test]
fn stopped_api_is_reported() {
    let (api, host) = sound_node("server", "");
    api.stop();
    let report = doctor(&host, &[]);

    report.has("error", "api.connection", &["refused", "k3s.yaml"]);
    report.has("warning", "cluster.discovery", &["refused"]);
}

#[test]
fn mirrors_and_tls_san_are_only_suggested() {
    let mirrors =
        "mirrors:\n  a.example:\n    endpoint: ['https://u:hunter2@mirror.example']\n  b:\n";
    let parent = Parent::accepting();
    let host = k3s("server --tls-san api.example", format_args!("HTTPS_PROXY={}", parent.url()))
        .file("root/etc/rancher/k3s/registries.yaml", mirrors);

    doctor(&host, &[]).is_healthy().has("ok", "cluster.bypass", &["api.example, mirror.example"]);
    doctor(&host.flag("--bypass", "example"), &[]).lacks("cluster.bypass");
}

#[test]
fn setup_is_not_offered_for_what_it_does_not_change() {
    let (parent, server) = (Parent::accepting(), Server::echo());
    let variables = json!([{"name": "HTTPS_PROXY", "value": parent.url()}]);
    let pod = json!({"spec": {"containers": [{"env": variables}]}});
    let settings = json!({"proxies": {"https-proxy": parent.url()}});
    let (_api, host) = sound_node("server", "");
    let host = docker(host, "A=b")
        .file("root/etc/kubernetes/manifests/kube-apiserver.yaml", pod.to_string())
        .file("root/etc/docker/daemon.json", settings.to_string());
    let report = doctor(&host, &[&format!("app.localhost:{}", server.address().port())]);

    for (severity, id) in [("error", "service.no-proxy"), ("warning", "target.service")] {
        let text = report.has(severity, id, &["kube-apiserver.yaml"]);
        assert!(!text.contains("setup"), "{text}");
        report.has("warning", id, &["docker", "remove `proxies`"]);
    }
}
