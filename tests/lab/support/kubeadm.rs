//! A real cluster of two nodes, made by kubeadm under systemd. This needs root.
//!
//! The control plane runs as static pods on `node`, from images that only the corporate proxy can
//! reach. etcd and kube-proxy run beside the kubelet, as the one cannot be had in the version that
//! kubeadm wants and the other needs more privileges than a lab machine has.

use std::fs;

use serde_json::{Value, json};

use super::{
    CORP_IP, Host, Lab, NODE_IP, PROXY_NAME, Process, REGISTRY, Registry, Systemd, WORKER_IP,
};

/// Neither is a default of any distribution, so nothing works by assuming one.
const POD_NETWORK: &str = "10.200.0.0/16";
const SERVICE_NETWORK: &str = "10.201.0.0/16";

const ADMIN: &str = "/etc/kubernetes/admin.conf";
const TOKEN: &str = "abcdef.0123456789abcdef";
const IGNORED_CHECKS: &str = "--ignore-preflight-errors=all";

/// Both machines, with containerd running. They have no proxy until a test gives them one. Beside
/// the control plane's images, the registry holds `busybox:1`, `curl:1` and `firsthop:1`.
pub struct Kubeadm {
    pub server: Systemd,
    pub worker: Systemd,
    version: String,
    _registry: Registry,
    _etcd: Process,
}

impl Kubeadm {
    /// Call it before squid is started, which has to know the registry's name.
    pub fn install(lab: &Lab) -> Self {
        lab.worker.link("192.168.51.2/24", &lab.corp, "192.168.51.1/24");
        lab.worker.add_name(PROXY_NAME, CORP_IP);
        lab.worker.add_name("worker", WORKER_IP);
        let routes = |host: &Host, gateway: &str, peer_pods: &str, peer: &str| {
            host.ip(&format!("route add default via {gateway}\nroute add {peer_pods} via {peer}"));
        };
        routes(&lab.node, CORP_IP, "10.200.1.0/24", WORKER_IP);
        routes(&lab.worker, "192.168.51.1", "10.200.0.0/24", NODE_IP);

        let version = lab.node.program("kubeadm").args(["version", "-o", "short"]).run().stdout();
        let (version, registry) = (version.trim().to_owned(), Registry::start(lab));
        for program in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            registry.push_program(&format!("{program}:{version}"), program, &[]);
        }
        registry.push_program("coredns:1.8.4", "coredns", &[]);
        registry.push_program("busybox:1", "busybox", &["sleep", "inf"]);
        registry.push_program("curl:1", "curl", &[]);
        registry.push_firsthop("firsthop:1");

        let machine = |host: &Host, address: &str, pods: &str| {
            let machine = Systemd::boot(host);
            machine.write("/etc/ssl/certs/web.pem", 0o644, fs::read(&lab.web_ca.path).unwrap());
            let script = machine.program("sh").args(["-c", include_str!("kubeadm.sh"), "kubeadm"]);
            script.args([address, pods, &image("busybox:1")]).run().stdout();
            machine
        };
        Self {
            server: machine(&lab.node, NODE_IP, "10.200.0.0/24"),
            worker: machine(&lab.worker, WORKER_IP, "10.200.1.0/24"),
            _etcd: lab.node.program("etcd").args(["--data-dir=/run/etcd", "--logger=zap"]).spawn(),
            _registry: registry,
            version,
        }
    }

    /// Runs `kubeadm init` from a login shell on the server, and waits for the cluster's DNS.
    pub fn init(&self) {
        self.init_with(&[]);
    }

    /// As [`Self::init`], with more flags for the API server.
    pub fn init_with(&self, flags: &[(&str, &str)]) {
        let flags = flags.iter().map(|(name, value)| json!({"name": name, "value": value}));
        let cluster = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "ClusterConfiguration",
            "kubernetesVersion": self.version,
            "imageRepository": REGISTRY,
            "dns": {"imageTag": "1.8.4"},
            "etcd": {"external": {"endpoints": ["http://127.0.0.1:2379"]}},
            "networking": {"podSubnet": POD_NETWORK, "serviceSubnet": SERVICE_NETWORK},
            "apiServer": {"extraArgs": flags.collect::<Value>()},
            // A busy machine must not cost them their lease.
            "controllerManager": {"extraArgs": [{"name": "leader-elect", "value": "false"}]},
            "scheduler": {"extraArgs": [{"name": "leader-elect", "value": "false"}]},
        });
        let init = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "kind": "InitConfiguration",
            "bootstrapTokens": [{"token": TOKEN}],
            "localAPIEndpoint": {"advertiseAddress": NODE_IP},
            "nodeRegistration": {"taints": []},
            "skipPhases": ["preflight", "addon/kube-proxy"],
        });
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "cgroupDriver": "cgroupfs",
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": ["none"],
            "failSwapOn": false,
            "localStorageCapacityIsolation": false,
            "makeIPTablesUtilChains": false,
            "protectKernelDefaults": true,
            "evictionHard": {"memory.available": "0%"},
            "imageGCHighThresholdPercent": 100,
        });
        self.server.write(
            "/tmp/init.yaml",
            0o644,
            format!("{cluster}\n---\n{init}\n---\n{kubelet}"),
        );
        login(&self.server, "kubeadm init --config /tmp/init.yaml");

        // The node has no name server to forward to, and CoreDNS would take that for a loop.
        let hosts = format!("hosts {{\n{CORP_IP} {PROXY_NAME}\nfallthrough\n}}");
        let corefile =
            format!(".:53 {{\nhealth\nready\n{hosts}\nkubernetes cluster.local in-addr.arpa\n}}\n");
        let patch = json!({"data": {"Corefile": corefile}});
        self.kubectl(&format!("-n kube-system patch configmap coredns --patch '{patch}'"));
        self.kubectl("-n kube-system scale deployment coredns --replicas 1");
        self.start_kube_proxy(&self.server);
        self.kubectl("-n kube-system rollout status deployment coredns --timeout 200s");
    }

    /// Runs `kubeadm join` from a login shell on the worker, and waits until its Node is ready.
    pub fn join(&self) {
        let trust = format!("--token {TOKEN} --discovery-token-unsafe-skip-ca-verification");
        login(&self.worker, &format!("kubeadm join {NODE_IP}:6443 {trust} {IGNORED_CHECKS}"));
        self.start_kube_proxy(&self.worker);
        self.kubectl("wait node worker --for condition=Ready --timeout 200s");
    }

    /// Runs kubectl as the administrator, with no proxy. The shell splits `arguments`.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        let command = format!("kubectl --kubeconfig {ADMIN} {arguments}");
        self.server.program("sh").args(["-c", &command]).run().stdout()
    }

    /// Applies a manifest, in YAML or JSON.
    #[track_caller]
    pub fn apply(&self, manifest: impl ToString) {
        self.server.write("/tmp/manifest", 0o644, manifest.to_string());
        self.kubectl("apply --filename /tmp/manifest");
    }

    fn start_kube_proxy(&self, machine: &Systemd) {
        machine.write(
            "/run/lab/kube-proxy.conf",
            0o600,
            fs::read(self.server.path(ADMIN)).unwrap(),
        );
        let unit = format!(
            "[Service]\nExecStart=/usr/local/bin/kube-proxy --proxy-mode nftables \
            --cluster-cidr {POD_NETWORK} \
            --kubeconfig /run/lab/kube-proxy.conf --oom-score-adj 0 --conntrack-max-per-core 0 \
            --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0\n"
        );
        machine.write("/etc/systemd/system/kube-proxy.service", 0o644, unit);
        machine.systemctl("start kube-proxy");
    }
}

/// The manifest of a pod that runs one of the registry's images on `node`, labelled `app: NAME`.
pub fn pod(name: &str, node: &str, image_name: &str, arguments: &[&str]) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "nodeName": node,
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": image(image_name), "args": arguments}],
        },
    })
}

/// The full name of one of the registry's images.
pub fn image(name: &str) -> String {
    format!("{REGISTRY}/{name}")
}

/// Runs a command that has to succeed, with the variables that root gets on logging in.
#[track_caller]
fn login(machine: &Systemd, command: &str) -> String {
    machine.program("sh").args(["-lc", command]).run().stdout()
}
