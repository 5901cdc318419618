//! firsthop on a real cluster of two nodes. Making one takes half a minute, so there is one test,
//! and each function below it checks one promise.

/// This boots systemd, which needs root.
mod service {
    use std::fs;

    use base64::prelude::{BASE64_STANDARD, Engine};
    use http_body_util::BodyExt;
    use serde_json::{Value, json};

    use crate::setup::service::sh;
    use crate::support::*;

    #[test]
    fn a_kubeadm_cluster_is_made_and_lives_behind_firsthop() {
        let lab = Lab::new();
        let (cluster, _origin) = (Kubeadm::install(&lab), Origin::http(&lab.internet, 80));
        let squid = lab.squid().basic("ann", "secret").start();
        let upstream = squid.url().replace("://", "://ann:secret@");
        let setup = format!("firsthop setup --upstream {upstream} --probe {REGISTRY} --restart");

        sh(&cluster.server, &setup);
        cluster.init();
        sh(&cluster.worker, &setup);
        cluster.join();

        a_webhook_behind_a_service_answers(&lab, &cluster);
        start_web_service(&cluster);
        a_service_name_works_from_each_node(&lab, "http://127.0.0.1:3128");
        the_sidecar_serves_its_job(&cluster, &upstream);
        the_daemon_set_serves_each_node(&lab, &cluster, &upstream);

        // The images came through squid, and nothing of the cluster's did.
        let targets = squid.finish().into_iter().map(|access| access.target);
        let mut targets: Vec<_> = targets.collect();
        targets.sort();
        targets.dedup();
        assert_eq!(targets, [HTTP_ORIGIN.to_owned(), format!("{REGISTRY}:443")]);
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

    /// A manifest as it is shipped, but for where its image comes from.
    fn shipped(name: &str) -> String {
        let path = format!("{}/packaging/kubernetes/{name}", env!("CARGO_MANIFEST_DIR"));
        fs::read_to_string(path).unwrap().replace("localhost/firsthop:latest", &image("firsthop:1"))
    }
}
