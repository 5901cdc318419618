//! Lays the sources over each other, and reads the result into a [`Config`].

use std::cell::RefCell;
use std::convert::Infallible;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use secrecy::ExposeSecret as _;
use tracing::level_filters::LevelFilter;

use super::error::Source;
use super::rules::{self, Rules};
use super::tree::{Node, Table};
use super::{
    Admin, Config, Credentials, DEFAULT_LISTEN, Discovery, Environment, Error, Flags, Identity,
    Limits, Listen, ListenerTls, Log, LogFormat, Login, Needs, Pac, PacSource, Secret, Timeouts,
    Unresolved, Upstream, User, files, units,
};
use crate::route::Action;
use crate::target::{Target, UrlParts};
use crate::text;

/// Where root keeps credentials, and where systemd keeps those of the running unit.
pub const CREDENTIAL_STORE: &str = "/etc/credstore";
const UNIT_CREDENTIALS: &str = "/run/credentials/firsthop.service";

pub struct Reader<'a> {
    root: PathBuf,
    environment: &'a Environment,
    needs: Needs,
    warnings: RefCell<Vec<String>>,
}

pub fn config(flags: &Flags, environment: &Environment, needs: Needs) -> Result<Config, Error> {
    let path = |flag: &Option<PathBuf>, variable: &str| {
        flag.clone().or_else(|| environment.get(variable).map(PathBuf::from))
    };
    let root = path(&flags.root, "FIRSTHOP_ROOT").unwrap_or_else(|| "/".into());
    if !root.is_dir() {
        return Err(Error::new(format_args!("--root: {} is not a directory", root.display())));
    }
    let files = files::find(path(&flags.config, "FIRSTHOP_CONFIG"), &root, environment)?;

    let own = environment.own()?;
    let mut table = own.table;
    for path in &files {
        // The limit as the sources so far have set it.
        let limit = table.clone().section("limits", limits)?.config_size;
        let text = text::read(path, limit)
            .map_err(|why| Error::new(text::unreadable(path, &why, "limits.config_size")))?;
        table.overlay(Table::parse(&Source::new(path, text))?);
    }
    table.overlay(flags.table());

    let reader = Reader { root, environment, needs, warnings: RefCell::new(own.warnings) };
    let mut config = table.read(|table| reader.config(table, flags, &own.upstream))?;
    config.files = files;
    config.warnings.extend(reader.warnings.into_inner());
    Ok(config)
}

impl Reader<'_> {
    fn config(&self, table: &mut Table, flags: &Flags, shared: &Table) -> Result<Config, Error> {
        let limits = table.section("limits", limits)?;
        let allow = table.take("allow").map(rules::networks).transpose()?.unwrap_or_default();
        let default = Listen { address: DEFAULT_LISTEN, allow: allow.clone(), pods: false };
        let listen = listeners(table, "listen", &allow)?;

        let ca_flag = flags.upstream_ca.as_deref().map(|path| Node::setting("--upstream-ca", path));
        let ca_flag = ca_flag.map(|node| self.readable(&node, "ca_file")).transpose()?;
        let ca_default = self.environment.get("FIRSTHOP_UPSTREAM_CA").map(PathBuf::from);
        let pac = self.pac(table, ca_flag.clone().or(ca_default.clone()))?;
        let entries = table.items("upstream");
        let is_configured = pac.is_some() || !entries.is_empty();
        let mut upstreams: Vec<Upstream> = if is_configured {
            entries
                .into_iter()
                .map(|entry| self.upstream(entry, shared))
                .collect::<Result<_, _>>()?
        } else {
            let inherited = self.environment.proxies().into_iter();
            inherited
                .map(|(url, use_for)| Ok(Upstream { use_for, ..self.upstream(url, shared)? }))
                .collect::<Result<_, Error>>()?
        };
        for upstream in &mut upstreams {
            upstream.ca_file = ca_flag.clone().or(upstream.ca_file.take()).or(ca_default.clone());
        }

        let rules = self.rules(table, limits.list_size, is_configured)?;
        let unresolved = [("upstream", Unresolved::Upstream), ("refuse", Unresolved::Refuse)];
        let users = table.take("allow_users").map(Node::words).unwrap_or_default();
        let logins = table.items("client").into_iter().map(|entry| self.login(entry));
        Ok(Config {
            files: Vec::new(),
            root: self.root.clone(),
            is_listen_default: listen.is_none(),
            listen: listen.unwrap_or_else(|| vec![default]),
            transparent: listeners(table, "transparent", &allow)?.unwrap_or_default(),
            allow,
            allow_users: users.iter().map(user).collect::<Result<_, _>>()?,
            clients: logins.collect::<Result<_, _>>()?,
            tls: table.section("tls", |table| self.tls(table))?,
            upstreams,
            pac,
            rules: rules.rules,
            bypass_loopback: !rules.not_loopback,
            resolve: table.get("resolve", units::switch)?.unwrap_or(true),
            unresolved: table.get("unresolved", units::choice(&unresolved))?.unwrap_or_default(),
            discovery: table.section("discovery", |table| self.discovery(table))?,
            state_dir: self.path(table, "state_dir")?.or_else(|| self.default_state_dir()),
            admin: table.take("admin").map(|node| self.admin(&node)).transpose()?,
            threads: table.get("threads", units::count)?.map(|threads| threads.min(256)),
            log: table.section("log", log)?,
            timeouts: table.section("timeouts", timeouts)?,
            limits,
            warnings: rules.warnings,
        })
    }

    fn rules(&self, table: &mut Table, limit: usize, has_upstream: bool) -> Result<Rules, Error> {
        let mut rules = Rules::default();
        let lists = [
            ("bypass", Action::Direct),
            ("never_bypass", Action::Upstream),
            ("block", Action::Block),
        ];
        for (key, action) in lists {
            rules.add(key, &table.items(key), action)?;
        }
        for node in table.items("bypass_files") {
            rules.add_file(&node.path("bypass_files", &self.root)?, &node.place, limit)?;
        }
        let [upper, lower] = ["NO_PROXY", "no_proxy"].map(|name| self.environment.get(name));
        for (variable, list) in
            [("NO_PROXY", upper), ("no_proxy", lower.filter(|_| lower != upper))]
        {
            rules.inherit(variable, list.unwrap_or_default(), has_upstream);
        }
        Ok(rules)
    }

    fn pac(&self, table: &mut Table, ca_file: Option<PathBuf>) -> Result<Option<Pac>, Error> {
        let refresh = table.get("pac_refresh", units::duration)?.unwrap_or(Duration::from_mins(15));
        let credentials = table
            .section("pac_credentials", |table| self.credentials(table, Credentials::default()))?;
        let Some(node) = table.take("pac") else { return Ok(None) };
        let source = node.parse("pac", |text| {
            let url = UrlParts::of(text.trim());
            let file = |path: &str| Ok(PacSource::File(node.locate(Path::new(path), &self.root)));
            match url.scheme.map(str::to_ascii_lowercase).as_deref() {
                None => file(text),
                Some("file") => file(url.rest),
                Some("http" | "https") if text.trim().split('/').nth(2) != Some(url.authority) => {
                    Err("a PAC script's URL takes no credentials".to_owned())
                }
                Some("http" | "https") => match Target::parse(url.authority, Some(80)) {
                    Ok(_) => Ok(PacSource::Url(text.trim().to_owned())),
                    Err(why) => Err(why.to_string()),
                },
                Some(_) => Err("give a file, or an http:// or https:// URL".to_owned()),
            }
        })?;
        Ok(Some(Pac { source, refresh, credentials, ca_file }))
    }

    fn login(&self, entry: Node) -> Result<Login, Error> {
        let place = entry.place.clone();
        let read = |table: &mut Table| Ok((table.take("username"), self.password(table)?));
        match entry.table("client")?.read(read)? {
            (Some(username), Some(password)) => {
                Ok(Login { username: username.text("username")?.to_owned(), password })
            }
            _ => Err(place.error("a client needs a `username` and a password")),
        }
    }

    fn tls(&self, table: &mut Table) -> Result<ListenerTls, Error> {
        let names = table.take("names").map(Node::words).unwrap_or_default();
        Ok(ListenerTls {
            names: names
                .iter()
                .map(|name| name.parse("names", str::parse))
                .collect::<Result<_, _>>()?,
            identity: self.identity(table, "cert", "key")?,
        })
    }

    fn discovery(&self, table: &mut Table) -> Result<Discovery, Error> {
        Ok(Discovery {
            enabled: table.get("enabled", units::switch)?.unwrap_or(true),
            kubeconfig: self.path(table, "kubeconfig")?,
            state_file: self.path(table, "state_file")?,
        })
    }

    fn admin(&self, node: &Node) -> Result<Admin, Error> {
        let text = node.text("admin")?;
        if text.contains('/') || !(text.contains(':') || units::address(text).is_ok()) {
            node.path("admin", &self.root).map(Admin::Unix)
        } else {
            node.parse("admin", units::address).map(Admin::Tcp)
        }
    }

    fn default_state_dir(&self) -> Option<PathBuf> {
        let of_unit = self.environment.get("STATE_DIRECTORY").and_then(|all| all.split(':').next());
        let of_user =
            || Some(self.environment.xdg("XDG_STATE_HOME", ".local/state")?.join("firsthop"));
        of_unit.map(PathBuf::from).or_else(of_user)
    }

    /// Reads `password`, `password_file` or `password_credential`.
    pub(super) fn password(&self, table: &mut Table) -> Result<Option<Secret>, Error> {
        let keys = ["password", "password_file", "password_credential"];
        let mut given = keys.map(|key| Some((key, table.take(key)?))).into_iter().flatten();
        let Some((key, node)) = given.next() else { return Ok(None) };
        if let Some((other, node)) = given.next() {
            return Err(node.place.error(format_args!("give `{key}` or `{other}`, not both")));
        }
        let secret = match key {
            "password" => {
                node.parse(key, |text| Ok::<_, Infallible>(Secret::Inline(text.into())))?
            }
            "password_file" => Secret::File(node.path(key, &self.root)?),
            _ => Secret::File(self.credential(node.text(key)?)),
        };
        if self.needs == Needs::Everything {
            let read = secret
                .read()
                .map_err(|why| node.place.error(format_args!("bad `{key}`: {why}")))?;
            // `echo secret > file` leaves such a space on Windows, but a password may have one.
            if read.expose_secret().trim() != read.expose_secret() {
                let what = "the password starts or ends with a space, which is part of it";
                self.warnings.borrow_mut().push(format!("{}: {what}", node.place.origin()));
            }
        }
        Ok(Some(secret))
    }

    /// A command that runs outside the unit has to look for the unit's credential.
    fn credential(&self, name: &str) -> PathBuf {
        if let Some(directory) = self.environment.get("CREDENTIALS_DIRECTORY") {
            return Path::new(directory).join(name);
        }
        let [stored, loaded] =
            [CREDENTIAL_STORE, UNIT_CREDENTIALS].map(|it| super::under(&self.root, it).join(name));
        if loaded.exists() && !stored.exists() { loaded } else { stored }
    }

    pub(super) fn identity(
        &self,
        table: &mut Table,
        cert: &'static str,
        key: &'static str,
    ) -> Result<Option<Identity>, Error> {
        match (table.take(cert), table.take(key)) {
            (None, None) => Ok(None),
            (Some(chain), Some(private)) => Ok(Some(Identity {
                cert: self.readable(&chain, cert)?,
                key: self.readable(&private, key)?,
            })),
            (Some(alone), None) | (None, Some(alone)) => {
                Err(alone.place.error(format_args!("`{cert}` and `{key}` go together: give both")))
            }
        }
    }

    /// A path at which there has to be a file.
    pub(super) fn file(
        &self,
        table: &mut Table,
        key: &'static str,
    ) -> Result<Option<PathBuf>, Error> {
        table.take(key).map(|node| self.readable(&node, key)).transpose()
    }

    fn path(&self, table: &mut Table, key: &'static str) -> Result<Option<PathBuf>, Error> {
        table.take(key).map(|node| node.path(key, &self.root)).transpose()
    }

    fn readable(&self, node: &Node, key: &str) -> Result<PathBuf, Error> {
        let path = node.path(key, &self.root)?;
        match (self.needs, File::open(&path)) {
            // A key pasted in place of its path must not be quoted.
            _ if node.text(key)?.contains("-----BEGIN") => {
                Err(node.place.error(format_args!("`{key}` takes the path of a file")))
            }
            (Needs::Everything, Err(why)) => {
                Err(node.place.error(format_args!("cannot read {}: {why}", path.display())))
            }
            _ => Ok(path),
        }
    }
}

fn user(node: &Node) -> Result<User, Error> {
    Ok(User { name: node.text("allow_users")?.to_owned(), origin: node.place.origin() })
}

fn listeners(
    table: &mut Table,
    key: &'static str,
    allow: &[IpNet],
) -> Result<Option<Vec<Listen>>, Error> {
    let listener = |entry: Node| {
        let place = entry.place.clone();
        let mut table = entry.table_or("address");
        let address = table.take("address");
        let own = table.take("allow").map(rules::networks).transpose()?;
        let pods = table.get("pods", units::switch)?.unwrap_or(false);
        table.refuse_unknown()?;
        let address = address.ok_or_else(|| place.error("this listener has no `address`"))?;
        let allow = own.unwrap_or_else(|| allow.to_vec());
        Ok(Listen { address: address.parse(key, units::address)?, allow, pods })
    };
    table.take(key).map(|entries| entries.words().into_iter().map(listener).collect()).transpose()
}

fn log(table: &mut Table) -> Result<Log, Error> {
    let levels = [
        ("off", LevelFilter::OFF),
        ("error", LevelFilter::ERROR),
        ("warn", LevelFilter::WARN),
        ("warning", LevelFilter::WARN),
        ("info", LevelFilter::INFO),
        ("debug", LevelFilter::DEBUG),
        ("trace", LevelFilter::TRACE),
    ];
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    Ok(Log {
        level: table.get("level", units::choice(&levels))?.unwrap_or(LevelFilter::INFO),
        format: table.get("format", units::choice(&formats))?.unwrap_or(LogFormat::Text),
    })
}

fn timeouts(table: &mut Table) -> Result<Timeouts, Error> {
    let mut all = Timeouts::default();
    for (key, timeout) in [
        ("head", &mut all.head),
        ("idle", &mut all.idle),
        ("lookup", &mut all.lookup),
        ("dial", &mut all.dial),
        ("tls", &mut all.tls),
        ("upstream", &mut all.upstream),
        ("response", &mut all.response),
        ("pac", &mut all.pac),
        ("drain", &mut all.drain),
        ("upgrade", &mut all.upgrade),
    ] {
        *timeout = table.get(key, units::duration)?.unwrap_or(*timeout);
    }
    Ok(all)
}

fn limits(table: &mut Table) -> Result<Limits, Error> {
    let mut all = Limits::default();
    for (key, size) in [
        ("head_size", &mut all.head_size),
        ("config_size", &mut all.config_size),
        ("list_size", &mut all.list_size),
        ("pac_size", &mut all.pac_size),
        ("pac_memory", &mut all.pac_memory),
    ] {
        *size = table.get(key, units::size)?.unwrap_or(*size);
    }
    for (key, count) in [
        ("connections", &mut all.connections),
        ("connections_per_client", &mut all.connections_per_client),
        ("lookups", &mut all.lookups),
        ("names", &mut all.names),
        ("idle_connections", &mut all.idle_connections),
    ] {
        *count = table.get(key, units::count)?.unwrap_or(*count);
    }
    Ok(all)
}
