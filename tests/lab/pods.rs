//! Pods under the generated policy, behind a proxy that inspects TLS.

/// This boots systemd, which needs root.
mod service {
    use serde_json::{Value, json};

    use crate::setup::service::sh;
    use crate::support::*;

    const GATES: [(&str, &str); 2] = [
        ("feature-gates", "MutatingAdmissionPolicy=true"),
        ("runtime-config", "admissionregistration.k8s.io/v1beta1=true"),
    ];
    const PROXY: &str = "http://169.254.31.28:3128";
    const BUNDLE: &str = "/etc/firsthop-ca/ca-bundle.crt";

    #[test]
    fn pod_under_the_policy_needs_no_setting_of_its_own() {
        let lab = Lab::new();
        let cluster = Kubeadm::install(&lab);
        let identity = lab.web_ca.server(&[ORIGIN_NAME]);
        let _origin = Origin::http(&lab.internet, 80).with_https(&lab.internet, 8443, &identity);
        let squid = lab.squid().basic("ann", "secret").inspecting(&lab).start();
        let upstream = squid.url().replace("://", "://ann:secret@");
        cluster.server.write("/tmp/corp.crt", 0o644, std::fs::read(&lab.corp_ca.path).unwrap());
        let setup = format!("firsthop setup --upstream {upstream} --probe {REGISTRY} --restart");
        sh(&cluster.server, &format!("{setup} --pods --corporate-ca /tmp/corp.crt"));
        cluster.init_with(&GATES);
        let serve = "echo web >index.html; exec busybox httpd -f -p 8080";
        cluster.apply(pod("web", "node", "busybox:1", &["sh", "-c", serve]));
        cluster.kubectl("create service clusterip web --tcp 80:8080");

        sh(&cluster.server, "firsthop generate pod-policy >/tmp/policy.yaml");
        cluster.kubectl("apply --server-side --filename /tmp/policy.yaml");
        cluster.kubectl("create namespace bare");
        assert_eq!(admitted(&cluster, &json!({}), &json!({}))["env"], Value::Null);
        cluster.kubectl("label namespace default bare firsthop/proxy=enabled");

        wait_until("the policy", || admitted(&cluster, &json!({}), &json!({}))["env"].is_array());
        own_values_stay(&cluster);
        cluster.kubectl("wait pod web --for condition=Ready --timeout 200s");
        pods_fetch_from_outside_and_inside(&cluster);
        the_whole_bundle_is_mounted_where_it_was_applied(&cluster);

        // The service runs as a dynamic user, and has stopped.
        cluster.server.systemctl("stop firsthop.socket firsthop");
        let report = sh(&cluster.server, "firsthop report --json");
        let report: Value = serde_json::from_str(&report).unwrap();
        let targets = report["hosts"].as_array().unwrap().iter().map(|it| it["target"].clone());
        let expected = [format!("{ORIGIN_NAME}:8443"), format!("{REGISTRY}:443")];
        assert_eq!(targets.collect::<Vec<_>>(), expected);
    }

    /// A container with these `settings`, in a pod with these `labels`, as it would be stored.
    fn admitted(cluster: &Kubeadm, labels: &Value, settings: &Value) -> Value {
        let mut manifest = pod("trial", "node", "busybox:1", &[]);
        manifest["metadata"]["labels"] = labels.clone();
        let container = manifest["spec"]["containers"][0].as_object_mut().unwrap();
        container.extend(settings.as_object().unwrap().clone());
        cluster.server.write("/tmp/trial.json", 0o644, manifest.to_string());
        let pod = cluster.kubectl("create --dry-run=server --output json -f /tmp/trial.json");
        serde_json::from_str::<Value>(&pod).unwrap()["spec"]["containers"][0].take()
    }

    fn own_values_stay(cluster: &Kubeadm) {
        let own = json!({"env": [{"name": "https_proxy", "value": "http://own:1"}]});
        let container = admitted(cluster, &json!({}), &own);
        let values = |name: &str| {
            let entries = container["env"].as_array().unwrap().iter();
            let named =
                entries.filter(|it| it["name"].as_str().unwrap().eq_ignore_ascii_case(name));
            named.map(|it| it["value"].clone()).collect::<Vec<_>>()
        };
        assert_eq!(values("HTTPS_PROXY"), ["http://own:1"]);
        assert_eq!(values("HTTP_PROXY"), [PROXY, PROXY]);

        assert_eq!(
            admitted(cluster, &json!({"firsthop/proxy": "disabled"}), &own)["env"],
            own["env"]
        );
    }

    /// `bare` has only the label, and `default` has the ConfigMaps too.
    fn pods_fetch_from_outside_and_inside(cluster: &Kubeadm) {
        let outside = format!("https://{ORIGIN_NAME}:8443/");
        let address = cluster.kubectl("get service web --output jsonpath={.spec.clusterIP}");
        let retry = ["-sS", "--fail", "--retry", "5", "--retry-all-errors"];
        let arguments = [&retry[..], &[&outside, "http://web.default.svc/", &address]].concat();
        for namespace in ["default", "bare"] {
            let mut manifest = pod("fetch", "node", "curl:1", &arguments);
            manifest["metadata"]["namespace"] = namespace.into();
            cluster.apply(manifest);
        }
        for namespace in ["default", "bare"] {
            let log = log_at_end(cluster, &format!("fetch --namespace {namespace}"));
            let pages = log.lines().filter(|line| !line.starts_with("curl: "));
            assert_eq!(pages.collect::<Vec<_>>(), [GREETING.trim_end(), "web", "web"], "{log}");
        }
    }

    /// The container has `envFrom`, so it also shows that a value from there wins.
    fn the_whole_bundle_is_mounted_where_it_was_applied(cluster: &Kubeadm) {
        cluster.kubectl("create configmap own --from-literal HTTP_PROXY=own");
        let show = format!("echo $HTTP_PROXY $HTTPS_PROXY $SSL_CERT_FILE; busybox cat {BUNDLE}");
        let mut manifest = pod("show", "node", "busybox:1", &["sh", "-c", &show]);
        manifest["spec"]["containers"][0]["envFrom"] = json!([{"configMapRef": {"name": "own"}}]);
        cluster.apply(manifest);

        let log = log_at_end(cluster, "show");

        assert_eq!(log.lines().next().unwrap(), format!("own {PROXY} {BUNDLE}"));
        assert!(log.matches("BEGIN CERTIFICATE").count() > 50, "the public roots are missing");
    }

    fn log_at_end(cluster: &Kubeadm, pod: &str) -> String {
        wait_until("the pod's end", || {
            let phase =
                cluster.kubectl(&format!("get pod {pod} --output jsonpath={{.status.phase}}"));
            matches!(phase.as_str(), "Succeeded" | "Failed")
        });
        cluster.kubectl(&format!("logs {pod}"))
    }
}
