//! Which configuration files there are.

use std::io;
use std::path::{Path, PathBuf};

use super::environment::Environment;
use super::error::Error;
use super::tree::under;
use crate::sys::user;

/// The main file and then, if it is named `config.toml`, the drop-ins beside it in name order.
pub fn find(given: Option<PathBuf>, root: &Path, env: &Environment) -> Result<Vec<PathBuf>, Error> {
    let required = given.is_some();
    let main = (given.or_else(|| personal(root, env)))
        .unwrap_or_else(|| under(root, "/etc/firsthop/config.toml"));
    let mut files = match main.file_name() {
        Some(name) if name == "config.toml" => drop_ins(&main.with_file_name("config.d"))?,
        _ => Vec::new(),
    };
    // A file that may be there but cannot be reached is an error, not an empty configuration.
    if required || main.try_exists().unwrap_or(true) {
        files.insert(0, main);
    }
    Ok(files)
}

/// A user's own file. `sudo` must see what the service sees, so root has none unless it asks.
fn personal(root: &Path, env: &Environment) -> Option<PathBuf> {
    let is_user = env.get("XDG_CONFIG_HOME").is_some() || !user::is_root();
    let path = env.xdg("XDG_CONFIG_HOME", ".config")?.join("firsthop/config.toml");
    (is_user && root == "/" && path.exists()).then_some(path)
}

fn drop_ins(directory: &Path) -> Result<Vec<PathBuf>, Error> {
    let listed = directory.read_dir().and_then(|entries| entries.map(|e| Ok(e?.path())).collect());
    let mut paths: Vec<PathBuf> = match listed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        listed => listed.map_err(|why| {
            Error::new(format_args!("cannot read {}: {why}", directory.display()))
        })?,
    };
    let hidden =
        |path: &Path| path.file_name().is_some_and(|n| n.as_encoded_bytes().starts_with(b"."));
    paths.retain(|path| path.extension().is_some_and(|ext| ext == "toml") && !hidden(path));
    paths.sort();
    Ok(paths)
}
