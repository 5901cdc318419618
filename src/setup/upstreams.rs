//! Which upstreams firsthop is to use, and how they and their passwords are stored.

use std::io;
use std::path::{Path, PathBuf};

use secrecy::ExposeSecret as _;
use toml::Table;

use super::copies::reachable;
use super::machine::Machine;
use super::output::{Output, usage};
use super::plan::{Content, Plan};
use super::record::Stage;
use super::tree::Entry;
use crate::command::Error;
use crate::config::{Auth, CREDENTIAL_STORE, Config, Environment, Flags, Needs, Secret, Upstream};
use crate::net;
use crate::node::proxy_variables::{ProxyVariable, ProxyVariables};

const PASSWORD: &str = "firsthop.password";

/// Where upstreams may come from, other than the node's configuration.
pub struct Candidates<'a> {
    pub flags: &'a Flags,
    /// The `FIRSTHOP_UPSTREAM*` variables, and `--password-file` as one of them.
    pub account: &'a [(String, String)],
    /// The proxy variables that the node has now, those that count most first.
    pub present: &'a [ProxyVariables],
}

impl Candidates<'_> {
    /// Leaves the chosen upstreams in `config`, and says whether they are new to the node's files.
    pub fn choose(
        &self,
        config: &mut Config,
        machine: &Machine,
        output: Output<'_>,
    ) -> Result<bool, Error> {
        let stored = machine.stored_config(Needs::Settings)?.upstreams;
        if !self.flags.upstream.is_empty() || (stored.is_empty() && !config.upstreams.is_empty()) {
            return Ok(true);
        }
        if config.upstreams.is_empty() && config.pac.is_none() {
            config.upstreams = self.carry_over(config, output)?;
            return Ok(true);
        }
        if self.flags.upstream_ca.is_none() && self.account.is_empty() {
            return Ok(false);
        }
        let why = if config.upstreams.is_empty() {
            "do not reach the proxies of a PAC script; give --upstream for each of them too, or \
             put their login under [pac_credentials] in /etc/firsthop/config.toml"
        } else {
            "would change an upstream that is configured already; give --upstream with them"
        };
        Err(usage(format_args!("--upstream-ca, --password-file and FIRSTHOP_UPSTREAM* {why}")))
    }

    /// The upstreams of the first of the node's variables that name a proxy other than firsthop.
    fn carry_over(&self, own: &Config, output: Output<'_>) -> Result<Vec<Upstream>, Error> {
        let urls = |all: &[Upstream]| all.iter().map(|it| it.url.clone()).collect::<Vec<_>>();
        let mut found = None::<(&String, Vec<Upstream>)>;
        for variables in self.present.iter().filter(|it| other_proxies(it, own).next().is_some()) {
            let theirs = other_proxies(variables, own).map(|it| (it.name.into(), it.value.into()));
            let environment: Environment = theirs.chain(self.account.iter().cloned()).collect();
            let owner = &variables.owner;
            match (Config::load(self.flags, &environment, Needs::Settings), &found) {
                (Err(why), _) => {
                    output.warn(format_args!("passing over the proxy of {owner}: {why}"))
                }
                (Ok(config), None) => found = Some((owner, config.upstreams)),
                (Ok(other), Some((first, taken))) if urls(&other.upstreams) != urls(taken) => {
                    output.warn(format_args!(
                        "{owner} has another proxy than {first}, whose is taken; --upstream chooses"
                    ));
                }
                _ => {}
            }
        }
        let (owner, upstreams) = found.ok_or_else(|| {
            usage(
                "found no proxy on this node, other than at firsthop's own address; give \
                 --upstream URL, or --upstream direct",
            )
        })?;
        output.say(format_args!("Carrying over the proxy of {owner}."));
        Ok(upstreams)
    }
}

/// Those of `variables` that name a proxy other than the firsthop of `config`.
pub fn other_proxies<'a>(
    variables: &'a ProxyVariables,
    config: &Config,
) -> impl Iterator<Item = ProxyVariable<'a>> {
    let is_own = |address| config.listen.iter().any(|own| net::reaches(address, own.address));
    variables
        .proxies()
        .filter(move |it| !it.url().and_then(|url| url.known_address()).is_some_and(is_own))
}

/// Gives the `[[upstream]]` tables, and plans a file for each password. The service manager hands
/// those files to the daemon as credentials.
pub fn store(config: &Config, plan: &mut Plan<'_>) -> Result<Vec<Table>, Error> {
    let mut passwords = Vec::new();
    let tables = config.upstreams.iter().map(|upstream| table(upstream, &mut passwords, plan));
    let tables = tables.collect::<Result<_, _>>()?;
    for (at, password) in passwords.iter().enumerate() {
        let file = Entry::file(format!("{password}\n"), 0o600);
        plan.want(Stage::Firsthop, credential_path(at), Content::Given(file))?;
    }
    let for_script = config.pac.as_ref().and_then(|pac| pac.credentials.password.as_ref());
    let unused = (passwords.len()..).map(credential_path).take_while(|path| plan.has_written(path));
    for path in unused.collect::<Vec<_>>() {
        if !matches!(for_script, Some(Secret::File(file)) if *file == plan.tree.real(&path)) {
            // It goes in the last stage, when no daemon reads it any more.
            plan.give_up(Stage::Clients, &path)?;
        }
    }
    Ok(tables)
}

/// The keys of `upstream` that differ from their defaults. Its password is added to `passwords`.
fn table(
    upstream: &Upstream,
    passwords: &mut Vec<String>,
    plan: &mut Plan<'_>,
) -> Result<Table, Error> {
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
            _ => ("password_credential", credential(passwords, password)),
        };
        entry.insert(key.into(), value.into());
    }
    Ok(entry)
}

/// The name of the credential for `password`. Upstreams with the same password share one.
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

fn credential_path(at: usize) -> PathBuf {
    Path::new(CREDENTIAL_STORE).join(credential_name(at))
}
