//! The proxy variables of one service, pod or file.

use std::fmt;
use std::path::Path;

use super::service::{Misread, Service};
use super::variables::{Variable, Variables};
use crate::config::ProxyUrl;
use crate::route::METADATA;

/// The variables that name a proxy, the one that counts most first.
pub const PROXIES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];
/// The variables that list what is not to be sent to it.
pub const LISTS: [&str; 2] = ["NO_PROXY", "no_proxy"];

/// k3s, RKE2 and k0s give their containerd the variables with this prefix, in place of the plain ones.
pub const FOR_CONTAINERD: &str = "CONTAINERD_";
/// The prefixes under which a service may have proxy variables.
pub const PREFIXES: [&str; 2] = ["", FOR_CONTAINERD];

/// It has no `Debug`, as a proxy's URL may hold a password.
#[derive(Clone)]
pub struct ProxyVariables {
    /// The service, pod or file, as a message names it.
    pub owner: String,
    /// An empty one is kept, because it cancels one that it is laid over.
    variables: Variables,
}

/// One variable that is set and not empty. It displays as its name and owner, never as its value.
#[derive(Clone, Copy)]
pub struct ProxyVariable<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    pub value: &'a str,
    pub file: &'a Path,
}

impl ProxyVariables {
    /// Keeps those of `variables` that are about proxies.
    pub fn new(
        owner: impl fmt::Display,
        variables: impl IntoIterator<Item = (String, Variable)>,
    ) -> Self {
        let is_kept = |name: &str| PROXIES.contains(&name) || LISTS.contains(&name);
        let variables = variables.into_iter().filter(|(name, _)| is_kept(name)).collect();
        Self { owner: owner.to_string(), variables }
    }

    /// The variables that `service` has under one of the [`PREFIXES`], without that prefix.
    pub fn of_service(service: &Service, prefix: &str) -> Self {
        let variables = service.environment.iter().filter_map(|(name, variable)| {
            Some((name.strip_prefix(prefix)?.to_owned(), variable.clone()))
        });
        Self::new(&service.name, variables)
    }

    /// Lays `other` over these.
    pub fn with(mut self, other: Self) -> Self {
        self.variables.extend(other.variables);
        self
    }

    /// Takes out the networks that setup gives to login shells, between the metadata addresses and
    /// `.svc`. Installers and `sudo -E` pass those on, but the user has not asked to bypass them.
    pub fn without_setups_ranges(mut self) -> Self {
        for Variable { value, .. } in self.variables.values_mut() {
            let mut parts = value.split(METADATA);
            let first = parts.next().unwrap_or_default().to_owned();
            *value = parts.fold(first, |list, part| {
                let is_range = |c: char| c.is_ascii_hexdigit() || ",.:/".contains(c);
                let end = part.find(",.svc").filter(|&end| part[..end].chars().all(is_range));
                list + METADATA + &part[end.unwrap_or(0)..]
            });
        }
        self
    }

    /// Whether `name` is set, if only to nothing.
    pub fn has(&self, name: &str) -> bool {
        self.variables.contains_key(name)
    }

    pub fn is_empty(&self) -> bool {
        self.variables.is_empty()
    }

    /// The variable with exactly this name.
    pub fn get(&self, name: &str) -> Option<ProxyVariable<'_>> {
        let (name, Variable { value, file }) = self.variables.get_key_value(name)?;
        (!value.is_empty()).then(|| ProxyVariable { owner: &self.owner, name, value, file })
    }

    /// The upper-case `name` and then its lower-case twin. Go reads only the first that it finds.
    pub fn cases(&self, name: &str) -> impl Iterator<Item = ProxyVariable<'_>> + use<'_> {
        [self.get(name), self.get(&name.to_lowercase())].into_iter().flatten()
    }

    pub fn proxies(&self) -> impl Iterator<Item = ProxyVariable<'_>> {
        PROXIES.into_iter().filter_map(|name| self.get(name))
    }

    pub fn lists(&self) -> impl Iterator<Item = ProxyVariable<'_>> {
        self.cases("NO_PROXY")
    }
}

/// The proxy variables of `service` that its manager does not read as they were written.
pub fn misread(service: &Service) -> impl Iterator<Item = (&String, &Misread)> {
    service.misread.iter().filter(|(name, _)| {
        let plain = name.strip_prefix(FOR_CONTAINERD).unwrap_or(name);
        PROXIES.contains(&plain) || LISTS.contains(&plain)
    })
}

impl ProxyVariable<'_> {
    /// The proxy that it names, unless the value is no proxy's URL.
    pub fn url(&self) -> Option<ProxyUrl> {
        ProxyUrl::parse(self.value).ok().map(|(url, _)| url)
    }
}

impl fmt::Display for ProxyVariable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.name, self.owner)
    }
}
