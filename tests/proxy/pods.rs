//! What `env --for pod` and `generate pod-policy` print. The lab gives it to a real cluster.

use serde_json::Value;

use crate::support::*;

/// A k3s server with a listener for pods. No command here listens or dials.
fn node(listener: &str) -> Builder {
    let config = format!(
        "listen = [{{ address = '{listener}', pods = true }}]\nupstream = 'proxy.example'\n\
         bypass = ['.corp.example', '172.16.0.0/15']\nnever_bypass = ['172.17.0.0/16']"
    );
    Proxy::builder().without("--listen").flag("--root", ".").config(config)
}

fn documents(host: &Builder, flags: &[&str]) -> Vec<Value> {
    let output = host.run(&[&["generate", "pod-policy"], flags].concat());
    output.success().split("\n---\n").map(|it| serde_saphyr::from_str(it).unwrap()).collect()
}

#[test]
fn pods_list_has_the_cluster_and_all_that_goes_direct() {
    let host = node("169.254.31.28:3128").without("--no-discovery");
    host.write("etc/rancher/k3s/config.yaml", "service-cidr: 10.77.0.0/16\ncluster-domain: k.test");

    let env: Value = serde_saphyr::from_str(host.run(&["env", "--for", "pod"]).success()).unwrap();

    let value = |name: &str| {
        let mut entries = env["env"].as_array().unwrap().iter();
        entries.find(|it| it["name"] == name).map(|it| it["value"].as_str().unwrap())
    };
    assert_eq!(value("https_proxy"), Some("http://169.254.31.28:3128"));
    assert_eq!(value("SSL_CERT_FILE"), None);
    let list: Vec<_> = value("NO_PROXY").unwrap().split(',').collect();
    for entry in [".svc", "10.77.0.0/16", "10.42.0.0/16", ".corp.example", "172.16.0.0/16"] {
        assert!(list.contains(&entry), "{entry} in {list:?}");
    }
    assert!(list.iter().any(|it| it.ends_with("k.test")) && !list.contains(&"172.16.0.0/15"));
}

#[test]
fn listener_on_every_address_is_reached_at_the_pods_node() {
    let host = node("0.0.0.0:4128");

    let env = host.run(&["env", "--for", "pod"]);

    assert_mentions(env.success(), &["status.hostIP", "http://$(PROXY_NODE_IP):4128"]);
    host.run(&["env", "--for", "pod", "--shell", "sh"]).assert_rejected(&["yaml"]);
    host.run(&["generate", "pod-policy", "--config-map"]).assert_rejected(&["node's address"]);
}

#[test]
fn without_a_listener_for_pods_the_error_names_the_command() {
    Proxy::builder().run(&["env", "--for", "pod"]).assert_rejected(&["setup --pods"]);
}

#[test]
fn each_version_of_kubernetes_gets_what_it_serves() {
    let host = node("169.254.31.28:3128");
    for (kubernetes, last) in [
        ("1.31", "v1"),
        ("1.33", "admissionregistration.k8s.io/v1alpha1"),
        ("v1.35.2+k3s1", "admissionregistration.k8s.io/v1beta1"),
        ("1.36", "admissionregistration.k8s.io/v1"),
    ] {
        let documents = documents(&host, &["--kubernetes", kubernetes]);
        assert_eq!(documents[0]["data"]["HTTPS_PROXY"], "http://169.254.31.28:3128");
        assert_eq!(documents.last().unwrap()["apiVersion"], last);
    }
    host.run(&["generate", "pod-policy", "--kubernetes", "new"]).assert_rejected(&["such as 1.34"]);
}

#[test]
fn key_beside_an_added_ca_stays_on_the_node() {
    let made = rcgen::generate_simple_self_signed(["corp".to_owned()]).unwrap();
    let (certificate, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    let host = node("169.254.31.28:3128");
    host.write("usr/local/share/ca-certificates/corp.crt", format!("{key}{certificate}"));

    let documents = documents(&host, &["--kubernetes", "1.36"]);

    assert_eq!(documents[1]["data"]["ca-bundle.crt"].as_str().unwrap().trim(), certificate.trim());
    assert!(!Value::from(documents).to_string().contains("PRIVATE KEY"));
}

#[test]
fn ca_that_the_nodes_bundle_lacks_stays_out_of_pods() {
    let [used, disabled] = ["Used", "Disabled"].map(|name| Authority::new(name).pem());
    let host = node("169.254.31.28:3128");
    host.write("etc/ssl/certs/ca-certificates.crt", &used);
    host.write("usr/local/share/ca-certificates/used.crt", &used);
    host.write("usr/local/share/ca-certificates/old.crt.disabled", &disabled);

    let output = host.run(&["generate", "pod-policy", "--kubernetes", "1.36"]);

    // The last lines of a certificate are its signature, which no other has.
    let count = |pem: &str| output.success().matches(pem.lines().nth_back(2).unwrap()).count();
    assert_eq!((count(&used), count(&disabled)), (2, 0));
}
