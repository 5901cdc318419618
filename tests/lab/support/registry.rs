//! Debian's image registry, with images that are made from this machine's programs.

use std::fs;

use serde_json::{Value, json};

use super::{Host, Identity, Lab, ORIGIN_IP, Process, Program, sha256};

pub const REGISTRY: &str = "registry.web.example";

/// Copies the program `$1` to `root/usr/bin`, and the libraries that it needs to their own paths.
/// The shell's are added for the loader, which `ldd` does not list for every Go program.
const COPY_PROGRAM: &str = r#"
    program=$(command -v "$1")
    install -D "$program" "root/usr/bin/${1##*/}"
    for library in $({ ldd /bin/sh; ldd "$program"; } | grep -o '/[^ ]*'); do
        install -D "$library" "root$library"
    done"#;

/// It runs on `internet`, under a certificate of the web CA. Start it before squid, which reads
/// its name only once.
pub struct Registry {
    host: Host,
    ca: String,
    _process: Process,
}

impl Registry {
    pub fn start(lab: &Lab) -> Self {
        Self::with_middleware(lab, &json!({}))
    }

    /// It answers a request for a blob with a redirect to `url`, as one with a CDN does.
    pub fn redirecting(lab: &Lab, url: &str) -> Self {
        let redirect = json!({"name": "redirect", "options": {"baseurl": url}});
        Self::with_middleware(lab, &json!({"storage": [redirect]}))
    }

    fn with_middleware(lab: &Lab, middleware: &Value) -> Self {
        let host = &lab.internet;
        lab.corp.add_name(REGISTRY, ORIGIN_IP);
        host.add_name(REGISTRY, ORIGIN_IP);
        let Identity { cert, key } = lab.web_ca.server(&[REGISTRY]);
        let config = json!({
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": host.path("images")}},
            "middleware": middleware,
            "http": {"addr": ":443", "tls": {"certificate": cert, "key": key}},
        });
        let config = host.write("registry.yml", config.to_string());
        let process = host.program("docker-registry").args(["serve", &config]).spawn();
        process.wait_for_port(443);
        Self { host: host.clone(), ca: lab.web_ca.path.clone(), _process: process }
    }

    /// Publishes `image`, such as `app:1`, which holds `program` and runs it with `arguments`.
    pub fn push_program(&self, image: &str, program: &str, arguments: &[&str]) {
        let name = program.rsplit('/').next().unwrap();
        let settings = json!({"Entrypoint": [name], "Cmd": arguments, "Env": ["PATH=/usr/bin"]});
        self.push(image, &format!("set -- '{program}'; {COPY_PROGRAM}"), &settings);
    }

    /// Publishes `image` with the binary under test, and the variables of the shipped image.
    pub fn push_firsthop(&self, image: &str) {
        let shipped = include_str!("../../../packaging/Containerfile").lines();
        let variables = shipped.filter_map(|line| line.strip_prefix("ENV "));
        let variables: Vec<_> = variables.flat_map(str::split_whitespace).collect();
        let settings = json!({"Entrypoint": ["firsthop"], "Cmd": ["run"], "Env": variables});
        let fill = format!("set -- '{}'; {COPY_PROGRAM}", env!("CARGO_BIN_EXE_firsthop"));
        self.push(image, &fill, &settings);
    }

    /// Publishes `image` with whatever the script `fill` puts into the folder `root`, and with
    /// these OCI settings. Returns the digest of its one layer.
    pub fn push(&self, image: &str, fill: &str, settings: &Value) -> String {
        let (name, tag) = image.split_once(':').unwrap();
        let pack = format!("rm -rf root; mkdir root\n{fill}\ntar -cf layer.tar -C root .");
        self.host.program("sh").args(["-ec", &pack]).run().stdout();
        let layer =
            self.blob(name, "layer.v1.tar", &fs::read(self.host.path("layer.tar")).unwrap());

        let config = json!({
            "os": "linux",
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
            "config": settings,
        });
        let config = self.blob(name, "config.v1+json", config.to_string().as_bytes());
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest =
            json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": [layer]});
        let url = format!("https://{REGISTRY}/v2/{name}/manifests/{tag}");
        self.put(&url, kind, manifest.to_string().as_bytes());
        layer["digest"].as_str().unwrap().into()
    }

    /// Uploads a blob, and returns its descriptor.
    fn blob(&self, name: &str, kind: &str, bytes: &[u8]) -> Value {
        let digest = format!("sha256:{}", sha256(bytes));
        let begin = self.curl().args(["--request", "POST", "--write-out", "%header{location}"]);
        let url = begin.arg(format!("https://{REGISTRY}/v2/{name}/blobs/uploads/")).run().stdout();
        self.put(&format!("{url}&digest={digest}"), "application/octet-stream", bytes);
        let kind = format!("application/vnd.oci.image.{kind}");
        json!({"mediaType": kind, "digest": digest, "size": bytes.len()})
    }

    fn put(&self, url: &str, kind: &str, bytes: &[u8]) {
        let curl = self.curl().args(["--request", "PUT", "--data-binary", "@-", url]).stdin(bytes);
        curl.args(["--header", &format!("Content-Type: {kind}")]).run().stdout();
    }

    fn curl(&self) -> Program {
        self.host.program("curl").args(["--fail", "--cacert", &self.ca])
    }
}
