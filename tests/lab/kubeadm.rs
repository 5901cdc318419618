//! firsthop on a real cluster of two nodes. Making one takes half a minute, so there is one test,
//! and each function below it checks one promise.

/// This boots systemd, which needs root.
mod service {
    use std::fs;

    use base64::prelude::{BASE64_STANDARD, Engine};
    use http_body_util::BodyExt;
    use serde_json::{Value, json};

    use crate::setup::later_runs::service::Account;
    use crate::setup::service::{URL, files, sh};
    use crate::support::*;

    #[test]
    fn a_kubeadm_cluster_is_made_and_lives_behind_firsthop() {
        let lab = Lab::new();
        let (cluster, _origin) = (Kubeadm::install(&lab), Origin::http(&lab.internet, 80));
        let account = Account::new(&lab, "secret");
        let squid = account.squid().start();
        let upstream = squid.url().replace("://", "://ann:secret@");
        // kubeadm copies the variables of `--shells` into the control plane.
        let setup = format!("firsthop setup --upstream {upstream} --probe {REGISTRY} --shells");

        sh(&cluster.server, &format!("{setup} --restart"));
        cluster.init();
        sh(&cluster.worker, &format!("{setup} --restart"));
        joining_leaves_the_servers_setup_unchanged(&cluster, &setup);

        a_webhook_behind_a_service_answers(&lab, &cluster);
        start_web_service(&cluster);
        a_service_name_works_from_each_node(&lab, "http://127.0.0.1:3128");
        the_sidecar_serves_its_job(&cluster, &upstream);
        the_daemon_set_serves_each_node(&lab, &cluster, &upstream);
        logs_run_on_through_a_new_rule_and_a_new_password(&cluster, &account);
        undo_keeps_firsthop_for_the_control_plane(&lab, &cluster);

        // The images came through squid, and nothing of the cluster's did.
        let targets = squid.finish().into_iter().map(|access| access.target);
        let mut targets: Vec<_> = targets.collect();
        targets.sort();
        targets.dedup();
        assert_eq!(targets, [HTTP_ORIGIN.to_owned(), format!("{REGISTRY}:443")]);
    }

    fn joining_leaves_the_servers_setup_unchanged(cluster: &Kubeadm, setup: &str) {
        let report = || -> Value {
            serde_json::from_str(&sh(&cluster.server, &format!("{setup} --json"))).unwrap()
        };
        // This run learns the new cluster's networks.
        let (first, before) = (report(), files(&cluster.server));

        cluster.join();

        let second = report();
        assert_eq!(second["changed"], false);
        assert_eq!(second["restart_needed"], first["restart_needed"]);
        assert_eq!(files(&cluster.server), before);
    }

    fn a_webhook_behind_a_service_answers(lab: &Lab, cluster: &Kubeadm) {
        let identity = lab.cluster_ca.server(&["hook.default.svc"]);
        let _hook = Server::start(&lab.worker, 8443, Some(&identity), |request, _| async {
            let body = request.into_body().collect().await.unwrap().to_bytes();
            let mut review: Value = serde_json::from_slice(&body).unwrap();
            let (uid, status) = (&review["request"]["uid"], json!({"message": "the hook says no"}));
            review["response"] = json!({"uid": uid, "allowed": false, "status": status});
            let response = http::Response::builder().header("content-type", "application/json");
            response.body(review.to_string().into()).unwrap()
        });
        cluster.kubectl("create service clusterip hook --tcp 443:8443");
        cluster.apply(json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": "hook", "labels": {"kubernetes.io/service-name": "hook"}},
            "addressType": "IPv4",
            "ports": [{"name": "443-8443", "port": 8443}],
            "endpoints": [{"addresses": [WORKER_IP]}],
        }));
        cluster.apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": "ValidatingWebhookConfiguration",
            "metadata": {"name": "hook"},
            "webhooks": [{
                "name": "hook.lab.example",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "rules": [{
                    "apiGroups": [""],
                    "apiVersions": ["v1"],
                    "operations": ["CREATE"],
                    "resources": ["resourcequotas"],
                }],
                "clientConfig": {
                    "service": {"namespace": "default", "name": "hook"},
                    "caBundle": BASE64_STANDARD.encode(fs::read(&lab.cluster_ca.path).unwrap()),
                },
            }],
        }));

        wait_until("the webhook's verdict", || {
            let said = cluster.kubectl("create quota any --dry-run=server 2>&1 || true");
            said.contains("the hook says no")
        });
    }

    /// A pod on the worker, behind the Service `web`, whose every page is its name.
    fn start_web_service(cluster: &Kubeadm) {
        let serve = "echo web >index.html; exec busybox httpd -f -p 8080";
        cluster.apply(pod("web", "worker", "busybox:1", &["sh", "-c", serve]));
        cluster.kubectl("create service clusterip web --tcp 80:8080");
        cluster.kubectl("wait pod web --for condition=Ready --timeout 200s");
    }

    fn a_service_name_works_from_each_node(lab: &Lab, proxy: &str) {
        for host in [&lab.node, &lab.worker] {
            for name in ["web.default.svc.cluster.local", "web.default.svc", "web.default"] {
                let curl = host.program("curl").args(["-sS", "--fail", "--proxy", proxy]);
                // kube-proxy and CoreDNS may have yet to hear of the Service.
                let curl = curl.args(["--retry", "6", "--retry-all-errors"]);
                assert_eq!(curl.arg(format!("http://{name}/")).run().stdout(), "web\n");
            }
        }
    }

    fn the_sidecar_serves_its_job(cluster: &Kubeadm, upstream: &str) {
        cluster
            .kubectl(&format!("create secret generic firsthop --from-literal upstream={upstream}"));
        let web = cluster.kubectl("get service web --output jsonpath={.spec.clusterIP}");
        let urls = format!(
            r#"--retry, "60", --retry-all-errors, "{HTTP_ORIGIN}", "http://web.default/", "http://{web}/""#
        );
        let job = shipped("sidecar.yaml").replace("curlimages/curl", &image("curl:1"));

        cluster.apply(job.replace(r#""https://example.com/""#, &format!("--silent, {urls}")));

        cluster.kubectl("wait job fetch --for condition=Complete --timeout 200s");
        assert_eq!(
            cluster.kubectl("logs job/fetch --container fetch"),
            format!("{GREETING}web\nweb\n")
        );
    }

    fn the_daemon_set_serves_each_node(lab: &Lab, cluster: &Kubeadm, upstream: &str) {
        let secret = format!("create secret generic firsthop --from-literal upstream={upstream}");
        cluster.kubectl(&format!("--namespace kube-system {secret}"));
        let web = cluster.kubectl("get service web --output jsonpath={.spec.clusterIP}");
        // The nodes' own firsthop has the usual port.
        let listen = "config.toml: |\n    listen = \"127.0.0.1:4128\"";

        cluster.apply(shipped("daemonset.yaml").replace("config.toml: |", listen));

        cluster.kubectl("--namespace kube-system rollout status daemonset firsthop --timeout 200s");
        for host in [&lab.node, &lab.worker] {
            let curl = host.program("curl").args(["-sS", "--proxy", "http://127.0.0.1:4128"]);
            let pages = curl.args([HTTP_ORIGIN, &format!("http://{web}/")]).run().stdout();
            assert_eq!(pages, format!("{GREETING}web\n"));
        }
        a_service_name_works_from_each_node(lab, "http://127.0.0.1:4128");
    }

    fn logs_run_on_through_a_new_rule_and_a_new_password(cluster: &Kubeadm, account: &Account) {
        let count = "while echo tick; do busybox sleep 0.2; done";
        let mut ticker = pod("ticker", "node", "busybox:1", &["sh", "-c", count]);
        // These are what kubeadm gives to kube-proxy, which runs as a unit here.
        ticker["spec"]["hostNetwork"] = true.into();
        ticker["spec"]["containers"][0]["env"] = json!([{"name": "HTTPS_PROXY", "value": URL}]);
        cluster.apply(ticker);
        cluster.kubectl("wait pod ticker --for condition=Ready --timeout 200s");
        let follow = format!(
            "HTTPS_PROXY={URL} exec kubectl --kubeconfig /etc/kubernetes/admin.conf logs -f ticker"
        );
        let logs = cluster.server.program("sh").args(["-c", &follow]).spawn();
        let runs_on = || {
            let seen = logs.stdout().lines().count();
            logs.wait_for("new lines", || (logs.stdout().lines().count() > seen + 2).then_some(()));
        };
        let connection =
            || sh(&cluster.server, "ss -Htnp dst 127.0.0.1:3128 | awk '/kubectl/ { print $4 }'");
        runs_on();
        let through_firsthop = connection();
        assert_ne!(through_firsthop, "");

        account.change("newer");
        cluster.server.write("/tmp/password", 0o600, "newer\n");
        for change in ["--password-file /tmp/password", "--block ads.example"] {
            let said = sh(&cluster.server, &format!("firsthop setup --probe {REGISTRY} {change}"));
            assert!(said.contains("reloaded firsthop"), "{said}");
            runs_on();
        }
        assert_eq!(connection(), through_firsthop);
    }

    fn undo_keeps_firsthop_for_the_control_plane(lab: &Lab, cluster: &Kubeadm) {
        let undo = cluster.server.program("firsthop").args(["setup", "--undo", "--restart"]);

        let said = undo.run().failure();

        for name in ["kube-apiserver.yaml", "kube-scheduler.yaml", "the running pod of"] {
            assert!(said.contains(name), "{said}");
        }
        assert_eq!(lab.curl(URL, HTTP_ORIGIN).run().stdout(), GREETING);
        assert_eq!(cluster.kubectl("get --raw /readyz"), "ok");
    }

    /// A manifest as it is shipped, but for where its image comes from.
    fn shipped(name: &str) -> String {
        let path = format!("{}/packaging/kubernetes/{name}", env!("CARGO_MANIFEST_DIR"));
        fs::read_to_string(path).unwrap().replace("localhost/firsthop:latest", &image("firsthop:1"))
    }
}
