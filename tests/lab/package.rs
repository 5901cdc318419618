//! What `packaging/build` makes, installed by dpkg and by rpm under a real systemd.

use std::collections::BTreeSet;
use std::fs;

use serde_json::json;

use crate::support::*;

const TOP: &str = env!("CARGO_MANIFEST_DIR");
const CONFIG: &str = "/etc/firsthop/config.toml";

#[test]
fn deb_carries_a_pull_after_one_command_and_leaves_no_trace() {
    let lab = Lab::new();
    let registry = Registry::start(&lab);
    let digest = registry.push("app:1", "head -c 8M /dev/urandom >root/data", &json!({}));
    let squid = lab.squid().basic("ann", "secret").start();
    let machine = Machine::boot(&lab, Format::Deb);
    let bare = machine.tree();
    machine.install(1);
    let installed = machine.tree();
    assert!(!lab.node.listens_on(3128), "an installation starts nothing");
    assert!(!machine.pull().contains("grpc-status: 0"), "the node has a way out already");

    let upstream = squid.url().replace("//", "//ann:secret@");
    machine.sh(&format!("firsthop setup --upstream {upstream} --probe {REGISTRY} --restart"));

    let answer = machine.pull();
    assert!(answer.contains("grpc-status: 0"), "{answer}");
    let layer = format!("ctr --namespace k8s.io content get {digest} | sha256sum");
    assert!(machine.sh(&layer).starts_with(&digest["sha256:".len()..]));
    let unit = machine.systemd.property("firsthop", "FragmentPath");
    assert_eq!(unit, "/usr/lib/systemd/system/firsthop.service");

    machine.sh("firsthop setup --undo --restart");
    assert_same(&machine.tree(), &installed);
    assert!(!lab.node.listens_on(3128));
    machine.sh("dpkg --purge firsthop");
    assert_same(&machine.tree(), &bare);
    assert_eq!(machine.sh("find /var /run/lab/upper -name '*firsthop*' ! -type c"), "");

    let mut served = squid.finish();
    served.retain(|access| access.status == 200);
    // Setup's two trials, and then the pull.
    assert!(served.len() > 2, "{served:?}");
    for Access { user, target, .. } in served {
        assert_eq!((user.as_deref(), target), (Some("ann"), format!("{REGISTRY}:443")));
    }
}

#[test]
fn deb_upgrade_keeps_tunnels_and_removal_frees_the_services() {
    upgrade_and_remove(Format::Deb);
}

#[test]
fn rpm_upgrade_keeps_tunnels_and_removal_frees_the_services() {
    upgrade_and_remove(Format::Rpm);
}

fn upgrade_and_remove(format: Format) {
    let lab = Lab::new();
    let (_origin, squid) = (lab.origin(), lab.squid().start());
    let machine = Machine::boot(&lab, format);
    let main_pid = || machine.systemd.property("firsthop", "MainPID");
    machine.install(1);
    machine.sh(&format!("echo \"block = ['ads.example']\" >>{CONFIG}"));
    let config = machine.sh(&format!("cat {CONFIG}"));
    let upstream = squid.url();
    machine.sh(&format!(
        "firsthop setup --upstream {upstream} --probe {ORIGIN_NAME} --shells --restart"
    ));
    let mut traffic = Traffic::new(&lab, "127.0.0.1:3128");
    traffic.open(10);

    // A daemon that could not start again is left to serve.
    let old = main_pid();
    machine.systemd.write("/etc/firsthop/config.d/bad.toml", 0o644, "blok = []");
    let said = machine.install(2);
    assert!(said.contains("blok") && said.contains("the old firsthop still serves"), "{said}");
    assert_eq!(main_pid(), old);
    machine.sh("rm /etc/firsthop/config.d/bad.toml");

    let said = machine.install(3);
    assert_ne!(main_pid(), old, "{said}");
    assert_eq!(machine.sh(&format!("readlink /proc/{}/exe", main_pid())), "/usr/bin/firsthop\n");
    assert_eq!(machine.sh(&format!("cat {CONFIG}")), config);
    traffic.open(1);
    traffic.finish();

    // `--undo` alone would leave these, since they are edited.
    machine.sh("cd /etc; echo '# mine' | tee -a profile.d/zz-firsthop.sh \
        firsthop/services/containerd.env systemd/system/containerd.service.d/zz-firsthop.conf");
    let variables = || {
        let containerd = machine.systemd.property("containerd", "MainPID");
        let shell = "env -i sh -c '. /etc/profile.d/zz-firsthop.sh; env' || true";
        [machine.sh(&format!("cat /proc/{containerd}/environ")), machine.sh(shell)]
    };
    assert!(variables().iter().all(|it| it.contains("HTTPS_PROXY=http://127.0.0.1:3128")));

    let remove = match format {
        Format::Deb => "dpkg --remove firsthop",
        Format::Rpm => "rpm --dbpath /var/lib/rpm --erase firsthop",
    };
    let manifest = "/etc/kubernetes/manifests/kube-apiserver.yaml";
    let pod = "spec: {containers: [{env: [{name: HTTPS_PROXY, value: 'http://127.0.0.1:3128'}]}]}";
    machine.systemd.write(manifest, 0o600, pod);
    let said = machine.systemd.program("sh").args(["-c", remove]).run().failure();
    assert!(said.contains(manifest) && said.contains("still point at it"), "{said}");
    assert_eq!(lab.curl("http://127.0.0.1:3128", HTTPS_ORIGIN).run().stdout(), GREETING);

    machine.sh(&format!("rm {manifest}; {remove}"));

    assert!(variables().iter().all(|it| !it.contains("3128")), "{:?}", variables());
    assert!(!lab.node.listens_on(3128));
    assert_eq!(machine.systemd.systemctl("list-units --no-legend --state=active firsthop*"), "");
    assert_eq!(machine.sh("find /etc/systemd -name 'firsthop*'"), "");
    assert_eq!(machine.sh(&format!("cat {CONFIG}*")), config);
    machine.sh("grep mine /etc/firsthop/services/containerd.env.saved");
}

#[test]
fn every_format_has_units_config_manual_completions_and_licences() {
    let lab = Lab::new();
    let sh = |script: &str| lab.node.program("bash").args(["-ec", script]).run().stdout();
    let [deb, rpm, tar] = ["deb", "rpm", "tar"].map(|format| build(&lab, format, 1));
    sh(&format!("tar -xf {tar} && mv firsthop-*-linux-*/ tree"));
    let help = sh("tree/bin/firsthop --help");
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands.take_while(|line| !line.is_empty()).filter(|it| !it.starts_with("   "));
    let commands: Vec<_> = commands.filter_map(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"setup"), "{help}");

    let pages =
        commands.iter().filter(|it| **it != "help").map(|it| format!("/firsthop-{it}.1.gz"));
    let others = "bin/firsthop /firsthop.service /firsthop.socket /firsthop-discover.service \
        /config.toml /firsthop.1.gz completions/firsthop /_firsthop /firsthop.fish \
        /LICENSE /NOTICES /copyright";
    let wanted: Vec<_> = others.split(' ').map(String::from).chain(pages).collect();
    let rpm = format!("rpm --dbpath ~/rpm --query --package {rpm}");
    for list in [format!("dpkg-deb -c {deb}"), format!("{rpm} --list"), format!("tar -tf {tar}")] {
        let files = sh(&list);
        for name in &wanted {
            assert!(files.lines().any(|it| it.ends_with(name)), "{name} is missing: {list}");
        }
    }
    assert!(sh(&format!("dpkg-deb --field {deb} Depends")).contains("libc6 (>= "));
    assert!(sh(&format!("{rpm} --requires")).contains("libc.so.6"));
    assert_eq!(sh(&format!("{rpm} --queryformat %{{license}}")), "GPL-3.0-or-later");

    for page in fs::read_dir(lab.node.path("tree/share/man/man1")).unwrap() {
        let man = lab.node.program("man").args(["--warnings", "--local-file"]);
        let page = man.arg(page.unwrap().path()).run();
        assert!(page.stderr.is_empty() && page.stdout.contains("EXAMPLES"), "{page:#?}");
    }
    let complete = ". tree/share/bash-completion/completions/firsthop
        COMP_WORDS=(firsthop setup --dry) COMP_CWORD=2; _firsthop firsthop --dry setup
        echo $COMPREPLY";
    assert_eq!(sh(complete), "--dry-run\n");
}

/// Packs the binary under test, and returns the package's path.
fn build(lab: &Lab, format: &str, revision: u32) -> String {
    let binary = env!("CARGO_BIN_EXE_firsthop");
    // The real list needs cargo, which root may not have.
    let notices = lab.node.write("notices", "");
    let build = lab.node.program(&format!("{TOP}/packaging/build")).arg(format);
    let build = build.args(["--binary", binary, "--static", binary, "--notices", &notices]);
    let build = build.args(["--revision", &revision.to_string(), "--out", &lab.node.path("dist")]);
    build.run().stdout().trim_end().into()
}

#[track_caller]
fn assert_same(now: &BTreeSet<String>, then: &BTreeSet<String>) {
    let differences: Vec<_> = now.symmetric_difference(then).collect();
    assert!(differences.is_empty(), "{differences:#?}");
}

#[derive(Clone, Copy)]
enum Format {
    Deb,
    Rpm,
}

/// The node, running containerd and knowing nothing of firsthop.
struct Machine<'a> {
    lab: &'a Lab,
    systemd: Systemd,
    format: Format,
}

impl<'a> Machine<'a> {
    fn boot(lab: &'a Lab, format: Format) -> Self {
        let systemd = Systemd::boot(&lab.node);
        // dpkg knows only what the package depends on, and that shared directories have an owner.
        let libraries = lab.node.program("dpkg-query").args(["--status", "libc6", "libgcc-s1"]);
        systemd.write("/var/lib/dpkg/status", 0o644, libraries.run().stdout());
        systemd.write("/etc/web-ca.crt", 0o644, fs::read(&lab.web_ca.path).unwrap());
        let config = "version = 2\nroot = '/run/images'\n\
            [plugins.'io.containerd.grpc.v1.cri'.containerd]\nsnapshotter = 'native'\n\
            [plugins.'io.containerd.internal.v1.opt']\npath = '/run/opt'\n";
        systemd.write("/etc/containerd/config.toml", 0o644, config);
        let unit = "[Service]\nType=notify\nExecStart=/usr/bin/containerd\n\
            Environment=SSL_CERT_FILE=/etc/web-ca.crt\n";
        systemd.write("/etc/systemd/system/containerd.service", 0o644, unit);
        let machine = Self { lab, systemd, format };
        machine.sh("rm -rf /usr/bin/firsthop /etc/systemd/system/firsthop* /etc/dpkg/dpkg.cfg.d/*
            cd /var/lib/dpkg; mkdir info updates; touch info/libgcc-s1.list
            printf '%s\\n' /. /etc /usr /usr/lib/systemd/system >info/libc6.list
            systemctl daemon-reload; systemctl start containerd");
        machine
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.systemd.program("sh").args(["-ec", script]).run().stdout()
    }

    /// Installs a package, or upgrades to it, and returns what that printed.
    #[track_caller]
    fn install(&self, revision: u32) -> String {
        let (extension, command) = match self.format {
            Format::Deb => ("deb", "dpkg --install"),
            Format::Rpm => ("rpm", "rpm --dbpath /var/lib/rpm --nodeps --upgrade"),
        };
        let (package, inside) =
            (build(self.lab, extension, revision), format!("/tmp/new.{extension}"));
        self.systemd.write(&inside, 0o644, fs::read(package).unwrap());
        self.sh(&format!("{command} {inside} 2>&1"))
    }

    /// Has containerd pull the image as the kubelet would, by CRI, and returns the gRPC status.
    fn pull(&self) -> String {
        let field = |value: &[u8]| [&[0x0a, value.len() as u8], value].concat();
        let request = field(&field(format!("{REGISTRY}/app:1").as_bytes()));
        let frame = [&[0, 0, 0, 0, request.len() as u8], &request[..]].concat();
        let curl = "--silent --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock \
            --header content-type:application/grpc --data-binary @- --dump-header - \
            --output /dev/null http://localhost/runtime.v1.ImageService/PullImage";
        wait_for("containerd's CRI", || {
            let answer = self.systemd.program("curl").args(curl.split(' ')).stdin(&frame).run();
            let answer = answer.stdout();
            (!answer.contains("not initialized")).then_some(answer)
        })
    }

    /// Names, kinds, modes, owners and contents. The daemon's own state stays until a purge.
    fn tree(&self) -> BTreeSet<String> {
        let list = self.sh(r"find /etc /usr/lib/systemd/system /usr/local/bin /var/lib \
                -regex '/var/lib/\(dpkg\|private\|firsthop\|firsthop-discover\)' -prune \
                -o -printf '%p %y %m %U:%G %l\n'
            find /etc /usr/lib/systemd/system -type f -exec cksum {} +");
        list.lines().map(String::from).collect()
    }
}
