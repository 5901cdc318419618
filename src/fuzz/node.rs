//! A node's files: units, environment files, init scripts, and the settings of k3s and kubeadm.

use std::hash::RandomState;
use std::path::Path;

use super::checks::{assert_no_secret, assert_one_line, write};
use crate::discover::scan::Scanner;
use crate::node::files::Files;
use crate::node::service::Manager;

const PATHS: [&str; 14] = [
    "/etc/systemd/system.conf",
    "/etc/systemd/system/k3s.service",
    "/etc/systemd/system/k3s.service.env",
    "/etc/systemd/system/k3s.service.d/a.conf",
    "/etc/init.d/k3s",
    "/etc/conf.d/k3s",
    "/etc/rancher/k3s/config.yaml",
    "/etc/rancher/k3s/config.yaml.d/a.yaml",
    "/etc/rancher/k3s/k3s.yaml",
    "/var/lib/rancher/k3s/agent/etc/k3s-agent-load-balancer.json",
    "/var/lib/rancher/k3s/agent/etc/flannel/net-conf.json",
    "/etc/kubernetes/kubelet.conf",
    "/etc/kubernetes/manifests/kube-apiserver.yaml",
    "/var/lib/kubelet/config.yaml",
];

/// Form feeds separate files, and the first line of each is one of [`PATHS`]. Any other part is
/// taken for the value of a variable.
pub fn node(bytes: &[u8], root: &Path) {
    let mut value = None;
    for part in bytes.split(|&byte| byte == b'\x0c') {
        let file = PATHS.into_iter().find_map(|path| {
            Some((path, part.strip_prefix(path.as_bytes())?.strip_prefix(b"\n")?))
        });
        match file {
            Some((path, contents)) => write(root, path, contents),
            None => value = str::from_utf8(part).ok().filter(|it| !it.contains(['\0', '\r'])),
        }
    }

    let hasher = RandomState::new();
    let scan = Scanner {
        root: root.into(),
        kubeconfig: None,
        users_kubeconfigs: Vec::new(),
        published: None,
        hasher,
    }
    .scan(None);
    for problem in scan.readings.iter().flat_map(|(_, reading)| &reading.problems) {
        assert_no_secret(&problem.cause);
        assert_one_line(&problem.cause);
    }
    assert!(scan.watch_list.keys().all(|path| path.starts_with(root)), "a look outside the root");

    if let Some(value) = value {
        survives_quoting(value, &root.join("quoted"));
    }
}

/// Any value, quoted as each kind of file wants it, is read back, and so is the line after it.
fn survives_quoting(value: &str, root: &Path) {
    let escaped = value.replace('\\', r"\\").replace('"', "\\\"");
    let in_unit = escaped.replace('\n', r"\n").replace('%', "%%");
    let in_double = escaped.replace('$', r"\$").replace('`', r"\`");
    let in_single = value.replace('\'', r"'\''");
    let unit = format!("[Service]\nEnvironment=\"A={in_unit}\"\nEnvironmentFile=/env\n");
    write(root, "/etc/systemd/system/a.service", unit);
    write(root, "/env", format!("B=\"{in_double}\"\nC=end\n"));
    let script = format!("#!/sbin/openrc-run\nset -a\nA='{in_single}'\nB=\"{in_double}\"\nC=end\n");
    write(root, "/etc/init.d/a", script);

    for manager in Manager::ALL {
        let services = manager.services(&mut Files::under(root), |_| true);
        let read = services[0].environment.iter().map(|(name, it)| (&**name, &*it.value));
        let expected = [("A", value), ("B", value), ("C", "end")];
        assert_eq!(read.collect::<Vec<_>>(), expected, "{manager:?}");
    }
}
