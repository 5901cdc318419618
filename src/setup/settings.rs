//! firsthop's own configuration: what setup was given or has found, as a drop-in.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt as _;
use std::path::Path;

use secrecy::ExposeSecret as _;
use toml::{Table, Value};

use super::plan::{Content, Outcome, Plan};
use super::present::Place;
use super::record::Stage;
use super::tree::{Entry, failed};
use super::usage;
use crate::cli::warn;
use crate::config::{
    self, Auth, CREDENTIAL_STORE, Config, Flags, Listen, PacSource, Secret, Upstream,
};
use crate::daemon::Error;
use crate::route::Hosts;
use crate::route::list::{self, Meaning};

/// Not `config.toml`, which is the user's and the package's.
pub const PATH: &str = "/etc/firsthop/config.d/50-setup.toml";
const PASSWORD: &str = "firsthop.password";
const ADMIN: &str = "/run/firsthop/admin.sock";

/// The drop-in. A later `setup` changes only the keys that it is given.
pub struct Settings {
    table: Table,
    /// As it is on the node.
    stored: Option<Table>,
}

impl Settings {
    pub fn read(plan: &Plan<'_>) -> Self {
        let stored = plan.tree.files().text(PATH).and_then(|text| text.parse::<Table>().ok());
        Self { table: stored.clone().unwrap_or_default(), stored }
    }

    /// Takes what `flags` say. `config` is the node's configuration with them on top.
    pub fn take(&mut self, flags: &Flags, config: &Config, plan: &mut Plan<'_>) -> io::Result<()> {
        let lists = [
            ("bypass", &flags.bypass),
            ("never_bypass", &flags.never_bypass),
            ("block", &flags.block),
        ];
        for (key, lists) in lists {
            let words = lists.iter().flat_map(|it| list::parse(it).map(|entry| &it[entry.span]));
            self.add(key, words.map(|word| word.rsplit('@').next().unwrap_or(word).to_owned()));
        }
        for path in &flags.bypass_file {
            self.add("bypass_files", [reachable(Path::new(path), plan)?]);
        }
        if !flags.allow.is_empty() {
            self.set("allow", texts(&config.allow));
        }
        if let Some(pac) = config.pac.as_ref().filter(|_| flags.pac.is_some()) {
            match &pac.source {
                PacSource::Url(url) => self.set("pac", url.as_str()),
                PacSource::File(path) => self.set("pac", reachable(path, plan)?),
            }
        }
        if let Some(path) = &flags.kubeconfig {
            let path = std::path::absolute(path)?;
            let path = plan.tree.inside(&path).unwrap_or(path);
            // The cluster may be installed later.
            if !plan.tree.files().exists(&path) {
                warn(format_args!(
                    "--kubeconfig: this node has no {}; firsthop follows no Nodes until it does",
                    path.display()
                ));
            }
            self.set("discovery.kubeconfig", path.display().to_string());
        }
        let switches = [("resolve", flags.no_resolve), ("discovery.enabled", flags.no_discovery)];
        switches.into_iter().filter(|(_, off)| *off).for_each(|(key, _)| self.set(key, false));
        let admin = flags.admin.as_deref().or(config.admin.is_none().then_some(ADMIN));
        let (level, format) = (flags.log_level.as_deref(), flags.log_format.as_deref());
        for (key, value) in [("admin", admin), ("log.level", level), ("log.format", format)] {
            value.into_iter().for_each(|value| self.set(key, value));
        }
        Ok(())
    }

    /// `allow` is the list that a listener has unless it says otherwise.
    pub fn set_listeners(&mut self, key: &str, listeners: &[Listen], allow: &[ipnet::IpNet]) {
        let entry = |listen: &Listen| {
            let address = Value::from(listen.address.to_string());
            let mut table = Table::from_iter([("address".into(), address.clone())]);
            table.extend((listen.allow != allow).then(|| ("allow".into(), texts(&listen.allow))));
            table.extend(listen.pods.then(|| ("pods".into(), true.into())));
            if table.len() == 1 { address } else { table.into() }
        };
        self.set(key, listeners.iter().map(entry).collect::<Vec<_>>());
    }

    /// Each password goes into a file of its own, which reaches the daemon as a credential.
    pub fn set_upstreams(&mut self, config: &Config, plan: &mut Plan<'_>) -> Result<(), Error> {
        let (mut entries, mut passwords) = (Vec::new(), Vec::new());
        for upstream in &config.upstreams {
            let login = &upstream.credentials;
            if login.nt_hash.is_some() || login.keytab.is_some() || upstream.client.is_some() {
                return Err(usage(
                    "setup stores no NT hash, keytab or client key; write the [[upstream]] in \
                     /etc/firsthop/config.toml, and run setup without --upstream",
                ));
            }
            let has_kerberos = login.auth == Auth::Negotiate || login.principal.is_some();
            if let Some(url) = &upstream.url
                && login.username.is_some()
                && login.password.is_none()
                && !has_kerberos
            {
                return Err(usage(format_args!(
                    "the upstream {url} has a user, but no password was given; add \
                     --password-file FILE, or write USER:@ in --upstream if it is empty"
                )));
            }
            let mut entry = Table::try_from(upstream).map_err(io::Error::other)?;
            let defaults = Table::try_from(Upstream::default()).map_err(io::Error::other)?;
            entry.retain(|key, value| key == "url" || defaults.get(key) != Some(value));
            entry.retain(|key, _| !matches!(key, "origin" | "password"));
            if let Some(path) = &upstream.ca_file {
                entry.insert("ca_file".into(), reachable(path, plan)?.into());
            }
            if let Some(secret) = &login.password {
                let password = secret.read().map_err(usage)?.expose_secret().to_owned();
                let (key, value) = match password.as_str() {
                    "" => ("password", String::new()),
                    text if text.contains(['\n', '\r', '\0']) => {
                        return Err(usage("a password with a line break cannot be stored"));
                    }
                    _ => ("password_credential", credential(&mut passwords, password)),
                };
                entry.insert(key.into(), value.into());
            }
            entries.push(entry);
        }
        let path = |at| Path::new(CREDENTIAL_STORE).join(credential_name(at));
        for (at, password) in passwords.iter().enumerate() {
            let file = Entry::file(format!("{password}\n"), 0o600);
            plan.want(Stage::Firsthop, path(at), Content::Given(file))?;
        }
        let for_script = config.pac.as_ref().and_then(|pac| pac.credentials.password.as_ref());
        let unused = (passwords.len()..).map(path).take_while(|path| plan.has_written(path));
        for path in unused.collect::<Vec<_>>() {
            if !matches!(for_script, Some(Secret::File(file)) if *file == plan.tree.real(&path)) {
                // In the last stage, when no daemon reads it any more.
                plan.give_up(Stage::Clients, &path)?;
            }
        }
        self.set("upstream", entries);
        Ok(())
    }

    /// Adds what the node's `NO_PROXY` lists hold, and gives it.
    pub fn carry_lists(&mut self, places: &[Place]) -> Vec<String> {
        let variables = config::client_variables("");
        let built_in: BTreeSet<_> = variables.iter().flat_map(|(_, it)| it.split(',')).collect();
        let (mut carried, mut warnings) = (Vec::new(), BTreeSet::new());
        for place in places {
            for entry in place.lists().flat_map(list::parse) {
                let why = match entry.meaning {
                    Ok(Meaning::Pattern(pattern)) if pattern == Hosts::All.into() => {
                        "`*` would send nothing to the upstream".into()
                    }
                    Ok(Meaning::Pattern(pattern) | Meaning::Url(pattern)) => {
                        carried.push(pattern.to_string());
                        continue;
                    }
                    Ok(Meaning::NotLoopback) => "`<-loopback>` means nothing there".into(),
                    Err(why) => why,
                };
                let name = &place.name;
                warnings.insert(format!("NO_PROXY of {name}: {why}; not carried over to `bypass`"));
            }
        }
        warnings.iter().for_each(warn);
        carried.retain(|word| !built_in.contains(word.as_str()));
        self.add("bypass", carried.iter().cloned());
        carried
    }

    /// The names of the credentials that the daemon needs.
    pub fn credentials(&self) -> BTreeSet<&str> {
        let entries = self.table.get("upstream").and_then(Value::as_array).into_iter().flatten();
        entries.filter_map(|entry| entry.get("password_credential")?.as_str()).collect()
    }

    pub fn plan(&self, plan: &mut Plan<'_>) -> Result<(), Error> {
        if self.stored.as_ref() == Some(&self.table) {
            return Ok(());
        }
        let text = toml::to_string_pretty(&self.table).map_err(io::Error::other)?;
        let text = format!("# Its keys replace those of config.toml, and its rules add.\n\n{text}");
        // One that `--undo` has left is the user's too, and a password in it would become public.
        if (self.stored.is_some() && !plan.has_written(PATH))
            || plan.want(Stage::Firsthop, PATH, Content::text(&text))? == Outcome::LeftAlone
        {
            return Err(Error::Failed(format!(
                "{PATH} needs a change, but has been edited since setup wrote it; move what you \
                 want to keep into another file beside it, remove it, and run setup again"
            )));
        }
        Ok(())
    }

    /// `key` may be `table.key`.
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        let (table, key) = match key.split_once('.') {
            Some((name, key)) => {
                (self.table.entry(name).or_insert_with(|| Table::new().into()).as_table_mut(), key)
            }
            None => (Some(&mut self.table), key),
        };
        if let Some(table) = table {
            table.insert(key.into(), value.into());
        }
    }

    fn add(&mut self, key: &str, words: impl IntoIterator<Item = String>) {
        let mut items = match self.table.get(key).cloned() {
            Some(Value::Array(items)) => items,
            other => other.into_iter().collect(),
        };
        let mut known: BTreeSet<_> =
            items.iter().flat_map(Value::as_str).map(String::from).collect();
        let before = items.len();
        items.extend(words.into_iter().filter(|word| known.insert(word.clone())).map(Value::from));
        if items.len() > before {
            self.set(key, items);
        }
    }
}

/// The name for `password`, which upstreams with the same one share.
fn credential(known: &mut Vec<String>, password: String) -> String {
    let at = known.iter().position(|other| *other == password).unwrap_or_else(|| {
        known.push(password);
        known.len() - 1
    });
    credential_name(at)
}

fn credential_name(at: usize) -> String {
    if at == 0 { PASSWORD.into() } else { format!("{PASSWORD}-{}", at + 1) }
}

/// The node's path for a file that a flag names: its own, if the daemon may read it there, and
/// otherwise that of a copy.
fn reachable(path: &Path, plan: &mut Plan<'_>) -> io::Result<String> {
    let real = fs::canonicalize(path).map_err(failed("read", path))?;
    let allows = |path: &Path, bit| fs::metadata(path).is_ok_and(|it| it.mode() & bit != 0);
    if let Some(inside) = plan.tree.inside(&real)
        && ["/etc", "/usr", "/opt"].iter().any(|place| inside.starts_with(place))
        && allows(&real, 0o004)
        && inside.ancestors().skip(1).all(|above| allows(&plan.tree.real(above), 0o001))
    {
        return Ok(inside.display().to_string());
    }
    let bytes = fs::read(&real).map_err(failed("read", path))?;
    if bytes.windows(16).any(|window| window == b"PRIVATE KEY-----") {
        let why = io::Error::other("it holds a private key, and the copy would be public");
        return Err(failed("copy", path)(why));
    }
    let copy = Path::new("/etc/firsthop/files").join(real.file_name().unwrap_or_default());
    match plan.changes.iter().find(|(_, change)| change.path == copy) {
        None => {
            let is_taken = plan.tree.real(&copy).exists();
            let content = Content::Given(Entry::file(bytes, 0o644));
            if plan.want(Stage::Firsthop, &copy, content)? == Outcome::Changed && is_taken {
                warn(format_args!("{} replaces the earlier {}", path.display(), copy.display()));
            }
        }
        Some((_, change)) if matches!(&change.to, Some(Entry::File { bytes: it, .. }) if *it == bytes) =>
            {}
        Some(_) => return Err(failed("copy", path)(io::Error::other("another file has its name"))),
    }
    Ok(copy.display().to_string())
}

fn texts(values: &[impl ToString]) -> Value {
    values.iter().map(ToString::to_string).collect::<Vec<_>>().into()
}
