//! The node's trust store: where its distribution keeps CAs, and which have been added to it.

use super::files::Files;
use crate::config::Environment;

/// How the names of the files that `setup --corporate-ca` writes begin.
pub const CORPORATE_PREFIX: &str = "firsthop-";

/// The variables that name a file of roots to tools which would otherwise use their own: OpenSSL
/// and Go, Python's requests with pip and conda, Node with npm, gRPC, and httplib2.
pub const CA_VARIABLES: [&str; 5] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HTTPLIB2_CA_CERTS",
];

/// One family of distributions' way of trusting a CA.
pub struct TrustStore {
    /// The directory in which an administrator puts a CA, as one PEM certificate in a `.crt` file.
    pub anchors: &'static str,
    /// The command that then rebuilds the bundle.
    pub update: &'static [&'static str],
    /// The command after a CA has been taken away. Debian's would leave dead links without a flag.
    pub update_after_removal: &'static [&'static str],
    /// The PEM file with every CA that is trusted for TLS.
    pub bundle: &'static str,
}

impl TrustStore {
    const ALL: &[Self] = &[
        // Arch.
        Self {
            anchors: "/etc/ca-certificates/trust-source/anchors",
            update: &["update-ca-trust", "extract"],
            update_after_removal: &["update-ca-trust", "extract"],
            bundle: "/etc/ssl/certs/ca-certificates.crt",
        },
        // RHEL and Fedora.
        Self {
            anchors: "/etc/pki/ca-trust/source/anchors",
            update: &["update-ca-trust", "extract"],
            update_after_removal: &["update-ca-trust", "extract"],
            bundle: "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        },
        // SUSE.
        Self {
            anchors: "/etc/pki/trust/anchors",
            update: &["update-ca-certificates"],
            update_after_removal: &["update-ca-certificates"],
            bundle: "/etc/ssl/ca-bundle.pem",
        },
        // Debian and Alpine.
        Self {
            anchors: "/usr/local/share/ca-certificates",
            update: &["update-ca-certificates"],
            update_after_removal: &["update-ca-certificates", "--fresh"],
            bundle: "/etc/ssl/certs/ca-certificates.crt",
        },
    ];

    /// The one of which the node has the most parts, since people make the directory of another
    /// family by mistake. Among equals the last is taken.
    pub fn of(files: &mut Files) -> Option<&'static Self> {
        let scored = Self::ALL.iter().map(|store| {
            let has_tool = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"]
                .iter()
                .any(|directory| files.exists(format!("{directory}/{}", store.update[0])));
            (store, [has_tool, files.exists(store.anchors), files.exists(store.bundle)])
        });
        let present = scored.filter(|(_, [has_tool, has_anchors, _])| *has_tool || *has_anchors);
        present.max_by_key(|(_, parts)| *parts).map(|(store, _)| store)
    }
}

/// The path of the node's bundle.
pub fn bundle(files: &mut Files) -> Option<&'static str> {
    // A container's image may have a bundle and nothing to rebuild it with.
    let store = TrustStore::of(files);
    Some(store.or_else(|| TrustStore::ALL.iter().find(|it| files.exists(it.bundle)))?.bundle)
}

/// The text of all that a Go program trusts when no variable says otherwise: the bundle, and the
/// files of one directory. It is empty on a node with no bundle.
pub fn of_services(files: &mut Files) -> Vec<String> {
    let Some(bundle) = bundle(files).and_then(|path| files.text(path)) else { return Vec::new() };
    let names = files.list("/etc/ssl/certs");
    let others = names.iter().filter_map(|name| files.text(format!("/etc/ssl/certs/{name}")));
    others.chain([bundle]).collect()
}

/// The text of each CA that an administrator has added.
pub fn added_authorities(files: &mut Files) -> Vec<String> {
    anchors(files, "")
}

/// The text of each CA that `setup --corporate-ca` has added.
pub fn corporate(files: &mut Files) -> Vec<String> {
    anchors(files, CORPORATE_PREFIX)
}

/// What to export if the node has a corporate CA, but for what the user has set otherwise.
pub fn variables(files: &mut Files, environment: &Environment) -> Vec<(String, String)> {
    let bundle = bundle(files).filter(|_| !corporate(files).is_empty());
    let is_free = |&(name, bundle): &(&str, &str)| {
        environment.get(name).is_none_or(|own| own.is_empty() || own == bundle)
    };
    let free = bundle.into_iter().flat_map(variables_for).filter(is_free);
    free.map(|(name, bundle)| (name.into(), bundle.into())).collect()
}

/// Most of the variables replace a tool's roots, so they all name a whole bundle.
pub fn variables_for(bundle: &str) -> [(&'static str, &str); CA_VARIABLES.len()] {
    CA_VARIABLES.map(|name| (name, bundle))
}

/// The files of the CAs that an administrator has added, whose names begin with `prefix`.
pub fn anchor_files(files: &mut Files, prefix: &str) -> Vec<String> {
    let mut found = Vec::new();
    for TrustStore { anchors, .. } in TrustStore::ALL {
        let names = files.list(anchors).into_iter().filter(|name| name.starts_with(prefix));
        found.extend(names.map(|name| format!("{anchors}/{name}")));
    }
    found
}

fn anchors(files: &mut Files, prefix: &str) -> Vec<String> {
    anchor_files(files, prefix).iter().filter_map(|path| files.text(path)).collect()
}
