//! The certificate authorities that an administrator has added to the node's trust store.

use super::files::Files;

/// Where Debian, Red Hat, SUSE and Arch keep them.
const DIRECTORIES: [&str; 4] = [
    "/usr/local/share/ca-certificates",
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
];

/// The text of each file in those directories.
pub fn added_authorities(files: &mut Files) -> Vec<String> {
    let mut found = Vec::new();
    for directory in DIRECTORIES {
        for name in files.list(directory) {
            found.extend(files.text(format!("{directory}/{name}")));
        }
    }
    found
}
