//! How to reach the API: a kubeconfig's current context, or a pod's ServiceAccount.
//! [`Contexts`] lists all the clusters of a user's kubectl, without their credentials.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::files::Files;
use crate::target::{Host, Target, UrlParts};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// It has no `Debug`: it holds secrets.
#[derive(Clone, PartialEq, Eq)]
pub struct Kubeconfig {
    pub file: PathBuf,
    pub server: Server,
    /// The error says why firsthop cannot use them.
    pub credentials: Result<Credentials, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub target: Target,
    pub tls: bool,
    /// What precedes `/api`, as for a cluster behind Rancher.
    pub prefix: String,
    /// The name on its certificate.
    pub name: Host,
    /// Whether the kubeconfig has a `proxy-url`.
    pub proxied: bool,
}

/// Certificates and keys are PEM.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials {
    /// `None` means the system's roots.
    pub authority: Option<String>,
    pub skip_verification: bool,
    /// A certificate and its key.
    pub identity: Option<(String, String)>,
    pub token: Option<String>,
}

/// Several files as kubectl merges them: the first to define a name, or the current context, wins.
#[derive(Default)]
pub struct Contexts {
    pub current: Option<String>,
    /// The name of each context's cluster.
    contexts: BTreeMap<String, String>,
    clusters: BTreeMap<String, ClusterEntry>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterEntry {
    pub name: String,
    pub file: PathBuf,
    /// `None` if it has no valid one.
    pub server: Option<Server>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Document {
    current_context: Option<String>,
    contexts: Option<Vec<Named<Context>>>,
    clusters: Option<Vec<Named<Cluster>>>,
    users: Option<Vec<Named<User>>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: String,
    #[serde(rename = "context", alias = "cluster", alias = "user")]
    value: Option<T>,
}

#[derive(Default, Deserialize)]
struct Context {
    cluster: Option<String>,
    user: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Cluster {
    server: String,
    tls_server_name: Option<String>,
    proxy_url: Option<String>,
    insecure_skip_tls_verify: bool,
    certificate_authority: Option<String>,
    certificate_authority_data: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct User {
    client_certificate: Option<String>,
    client_certificate_data: Option<String>,
    client_key: Option<String>,
    client_key_data: Option<String>,
    token: Option<String>,
    #[serde(rename = "tokenFile")]
    token_file: Option<String>,
    exec: Option<IgnoredAny>,
    auth_provider: Option<IgnoredAny>,
}

impl Kubeconfig {
    /// Reads the files that it names too.
    pub fn read(files: &mut Files, file: &Path) -> Option<Self> {
        let document: Document = files.yaml(file)?;
        let read = || {
            let current = document.current_context.filter(|name| !name.is_empty());
            let context = pick(document.contexts, current.as_deref())
                .ok_or("has no current context; set one with `kubectl config use-context`")?;
            let cluster = pick(document.clusters, context.cluster.as_deref())
                .ok_or("lacks the cluster that its context names")?;
            let user = pick(document.users, Some(context.user.as_deref().unwrap_or_default()));
            Ok::<_, String>((Server::of(&cluster)?, cluster, user.unwrap_or_default()))
        };
        let (server, cluster, user) = read().map_err(|cause| files.complain(file, cause)).ok()?;
        let credentials = Credentials::of(files, file, cluster, user);
        Some(Self { file: file.into(), server, credentials })
    }

    /// `None` outside a pod, and in one that mounts no token.
    pub fn of_pod(files: &mut Files) -> Option<Self> {
        let host: Host = std::env::var("KUBERNETES_SERVICE_HOST").ok()?.parse().ok()?;
        let port = std::env::var("KUBERNETES_SERVICE_PORT").ok()?;
        let file = Path::new(SERVICE_ACCOUNT).join("token");
        files.text(&file)?;
        let cluster = Cluster {
            server: format!("https://{host}:{port}"),
            certificate_authority: Some("ca.crt".into()),
            ..Cluster::default()
        };
        let user = User { token_file: Some("token".into()), ..User::default() };
        let server = Server::of(&cluster).ok()?;
        Some(Self { server, credentials: Credentials::of(files, &file, cluster, user), file })
    }
}

impl Contexts {
    /// Passes over the files that do not exist, and reads none of those that they name.
    pub fn read(files: &mut Files, paths: &[PathBuf]) -> Self {
        let mut all = Self::default();
        for file in paths {
            let document = files.at_real_path(file, |files, path| files.yaml::<Document>(path));
            let Document { current_context, contexts, clusters, .. } = document.unwrap_or_default();
            all.current = all.current.or(current_context.filter(|name| !name.is_empty()));
            for Named { name, value } in contexts.into_iter().flatten() {
                let cluster = value.and_then(|it| it.cluster);
                all.contexts.entry(name).or_insert(cluster.unwrap_or_default());
            }
            for Named { name, value } in clusters.into_iter().flatten() {
                let server = value.and_then(|it| Server::of(&it).ok());
                let entry = ClusterEntry { name: name.clone(), file: file.clone(), server };
                all.clusters.entry(name).or_insert(entry);
            }
        }
        all
    }

    pub fn cluster_of(&self, context: &str) -> Result<&ClusterEntry, String> {
        let shown = context.escape_debug();
        let name = self.contexts.get(context).ok_or(format!("there is no context `{shown}`"))?;
        self.clusters.get(name).ok_or(format!("the context `{shown}` has no cluster"))
    }

    /// The clusters that some context names, each once.
    pub fn clusters(&self) -> impl Iterator<Item = &ClusterEntry> {
        self.clusters.values().filter(|it| self.contexts.values().any(|name| *name == it.name))
    }
}

/// The entry called `name`; with no name, the only entry.
fn pick<T: Default>(list: Option<Vec<Named<T>>>, name: Option<&str>) -> Option<T> {
    let list = list?;
    let only = list.len() == 1;
    let found = list.into_iter().find(|entry| name.map_or(only, |name| entry.name == name))?;
    Some(found.value.unwrap_or_default())
}

impl Server {
    fn of(cluster: &Cluster) -> Result<Self, String> {
        let url = UrlParts::of(&cluster.server);
        if url.scheme.is_some() && !url.is(&["http", "https"]) {
            return Err("`server` is neither https:// nor http://".into());
        }
        let tls = !url.is(&["http"]);
        let target = url.target("https").map_err(|why| format!("`server` is not a URL: {why}"))?;
        let name = match cluster.tls_server_name.as_deref() {
            None | Some("") => target.host.clone(),
            Some(name) => name.parse().map_err(|why| format!("`tls-server-name`: {why}"))?,
        };
        let prefix = url.path().trim_end_matches('/').into();
        let proxied = cluster.proxy_url.as_ref().is_some_and(|url| !url.is_empty());
        Ok(Self { target, tls, prefix, name, proxied })
    }
}

impl Credentials {
    fn of(files: &mut Files, file: &Path, cluster: Cluster, user: User) -> Result<Self, String> {
        let mut load = |key: &str, data: Option<String>, path: Option<String>| match [data, path]
            .map(|value| value.filter(|value| !value.is_empty()))
        {
            [Some(data), _] => BASE64
                .decode(data.split_whitespace().collect::<String>())
                .map(|bytes| Some(String::from_utf8_lossy(&bytes).into_owned()))
                .map_err(|_| format!("`{key}-data` is not base64")),
            [None, Some(path)] => {
                let path = file.with_file_name("").join(path);
                let text = files.text(&path).map(Some);
                text.ok_or_else(|| match key {
                    // People paste the secret itself where its path belongs.
                    "client-key" | "tokenFile" => format!("its {key} names no readable file"),
                    _ => format!("its {key}, {}, cannot be read", path.display()),
                })
            }
            [None, None] => Ok(None),
        };
        let authority = load(
            "certificate-authority",
            cluster.certificate_authority_data,
            cluster.certificate_authority,
        )?;
        let certificate =
            load("client-certificate", user.client_certificate_data, user.client_certificate)?;
        let key = load("client-key", user.client_key_data, user.client_key)?;
        let token = load("tokenFile", None, user.token_file)?.or(user.token);
        let token = token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());

        let identity = match (certificate, key) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err("it needs both `client-certificate` and `client-key`".into()),
        };
        let has_plugin = user.exec.is_some() || user.auth_provider.is_some();
        if has_plugin && identity.is_none() && token.is_none() {
            return Err("its user needs an exec or auth-provider plugin, which firsthop does not \
                run; give it a client certificate, a token or a tokenFile"
                .into());
        }
        Ok(Self { authority, skip_verification: cluster.insecure_skip_tls_verify, identity, token })
    }
}
