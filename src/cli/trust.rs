//! `firsthop trust`: adds the listener's CA to a kubeconfig.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use pem::{EncodeConfig, LineEnding, Pem};
use serde_json::{Map, Value};

use crate::command::{Error, Sources, print, warn};
use crate::config::{self, Config, Needs};
use crate::net::tls::{CA_FILE, files};
use crate::sys::file;
use crate::text;

const DATA: &str = "certificate-authority-data";
const LARGEST: usize = 64 << 20;

/// Let kubectl use HTTPS_PROXY=https://..., by adding the listener's CA to a kubeconfig
///
/// kubectl checks a proxy's certificate against the cluster's CA alone, so the listener's CA is
/// appended to that of the current context's cluster. The kubeconfig is --kubeconfig, else the
/// first in $KUBECONFIG, else ~/.kube/config. An http:// proxy needs none of this.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  firsthop trust && HTTPS_PROXY=https://127.0.0.1:3128 kubectl get nodes"
)]
pub struct Trust {}

impl Trust {
    pub(super) fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        let config = sources.load(Needs::Settings)?;
        let listed = || sources.environment.get("KUBECONFIG")?.split(':').next();
        let usual = || Some(Path::new(sources.environment.get("HOME")?).join(".kube/config"));
        let path =
            sources.flags.kubeconfig.as_deref().or_else(listed).map(PathBuf::from).or_else(usual);
        let path = path.ok_or_else(|| config::Error::new("name a kubeconfig with --kubeconfig"))?;

        let ca = listener_ca(&config, sources.flags.state_dir.is_some()).map_err(Error::Failed)?;
        let done =
            add(&path, &ca).map_err(|why| Error::Failed(format!("{}: {why}", path.display())))?;
        print(&format!("{}: {done}\n", path.display()))
    }
}

/// The PEM that vouches for the listener: the service's local CA, else this user's.
fn listener_ca(config: &Config, is_state_dir_given: bool) -> Result<String, String> {
    let of_service = (!is_state_dir_given).then(|| config::under(&config.root, "/run/firsthop"));
    let mut local =
        of_service.iter().chain(&config.state_dir).map(|directory| directory.join(CA_FILE));
    let path = match &config.tls.identity {
        Some(identity) => identity.cert.clone(),
        None => local
            .find(|path| path.exists())
            .ok_or("there is no local CA yet; start firsthop first")?,
    };
    // Only the first certificate of a configured chain is taken, because its issuer could vouch
    // for any API server.
    let block = Pem::new("CERTIFICATE", files::certificates(&path)?[0].to_vec());
    Ok(pem::encode_config(&block, EncodeConfig::new().set_line_ending(LineEnding::LF)))
}

/// Adds `ca` to the kubeconfig at `path`, and says what it did.
fn add(path: &Path, ca: &str) -> Result<&'static str, Box<dyn std::error::Error>> {
    let path = path.canonicalize()?;
    let old_text = text::read(&path, LARGEST)?;
    // The parser's own message would quote the file, which holds keys.
    let mut document: Value =
        serde_saphyr::from_str(&old_text).map_err(|_| "this is not valid YAML")?;
    let cluster =
        current_cluster(&mut document).ok_or("it has no current context with a cluster")?;
    if cluster.get("tls-server-name").is_some() {
        warn(
            "kubectl expects this cluster's tls-server-name of a proxy too; add it to [tls] names",
        );
    }

    let embedded = cluster.get(DATA).and_then(Value::as_str).map(str::to_owned);
    let roots = match (&embedded, cluster.remove("certificate-authority")) {
        (Some(data), _) => {
            BASE64_STANDARD.decode(data.trim()).map_err(|_| "its CA is not base64")?
        }
        (None, Some(Value::String(file))) => fs::read(path.with_file_name("").join(file))?,
        _ if cluster.get("insecure-skip-tls-verify") == Some(&Value::Bool(true)) => {
            return Ok("nothing to do, as it checks no certificate");
        }
        _ => {
            return Err(
                "its cluster relies on the system's roots; add ca.crt to those instead".into()
            );
        }
    };
    let roots = String::from_utf8_lossy(&roots);
    if roots.contains(ca) {
        return Ok("it trusts firsthop already");
    }
    let data = BASE64_STANDARD.encode(format!("{}\n{ca}", roots.trim_end()));
    cluster.insert(DATA.into(), data.as_str().into());
    let new_text = match embedded.filter(|old| old_text.matches(old.as_str()).count() == 1) {
        // This keeps the file's comments and layout.
        Some(old) => old_text.replace(&old, &data),
        None => serde_saphyr::to_string(&document)?,
    };

    let before = fs::metadata(&path)?;
    file::write_atomic(&path, new_text.as_bytes(), file::mode(&before))?;
    file::set_owner(&path, file::owner(&before))?;
    Ok("it now trusts firsthop")
}

fn current_cluster(document: &mut Value) -> Option<&mut Map<String, Value>> {
    let is_named = |entry: &Value, name: &Value| entry.get("name") == Some(name);
    let current = document.get("current-context")?;
    let context =
        document.get("contexts")?.as_array()?.iter().find(|entry| is_named(entry, current))?;
    let name = context.pointer("/context/cluster")?.clone();
    let mut clusters = document.get_mut("clusters")?.as_array_mut()?.iter_mut();
    clusters.find(|entry| is_named(entry, &name))?.get_mut("cluster")?.as_object_mut()
}
