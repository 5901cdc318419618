//! Which names are presumed internal, and so never go upstream for want of an answer.

use std::collections::HashMap;
use std::fmt;
use std::time::Duration;

use super::host_files::HostFiles;
use super::suffix::{has_public_suffix, is_listed_suffix};
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::target::Name;

/// A wildcard zone lets a client make up any number of domains, so the least recently seen go.
pub const MAX_DOMAINS: usize = 4096;

/// Why a name is presumed internal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presumption {
    SearchDomain,
    OwnDomain,
    ApiServer,
    LearnedDomain,
    Service,
    /// `unresolved = "refuse"`
    Configured,
}

/// DNS gave no answer for a name that is presumed internal, and there is no earlier one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unanswered {
    pub name: Name,
    pub presumption: Presumption,
    /// How long DNS was silent, unless it failed outright.
    pub silence: Option<Duration>,
}

/// What is known of internal names besides the host's files.
#[derive(Default)]
pub struct InternalNames {
    pub api_server: Option<Name>,
    /// The parents of names that have resolved into a direct network, and when each last did.
    domains: HashMap<Name, u64>,
    clock: u64,
}

impl InternalNames {
    pub fn presume(&self, name: &Name, files: &HostFiles) -> Option<Presumption> {
        // Whoever has a name under a public suffix is a stranger to its neighbours.
        let domains = || name.suffixes().take_while(|domain| !is_listed_suffix(domain));
        let lies_in = |list: &[Name]| domains().any(|it| list.iter().any(|d| d.as_str() == it));
        // An administrator may well search a listed domain, such as a dynamic DNS zone.
        let mut searched = files.search.iter().filter(|domain| !domain.is_dotless());
        if lies_in(&files.search) || searched.any(|d| name.suffixes().any(|it| it == d.as_str())) {
            Some(Presumption::SearchDomain)
        } else if lies_in(&files.own_domains) {
            Some(Presumption::OwnDomain)
        } else if self.api_server.as_ref() == Some(name) {
            Some(Presumption::ApiServer)
        } else if domains().any(|domain| self.domains.contains_key(domain)) {
            Some(Presumption::LearnedDomain)
        } else if is_service(name, files) {
            Some(Presumption::Service)
        } else {
            None
        }
    }

    /// Notes that `name` has resolved into a direct network, and says whether its domain is new.
    pub fn learn_from(&mut self, name: &Name) -> bool {
        let Some(parent) = name.suffixes().nth(1) else { return false };
        self.clock += 1;
        match self.domains.get_mut(parent) {
            Some(seen) => *seen = self.clock,
            None => return parent.parse().is_ok_and(|parent| self.add(parent)),
        }
        false
    }

    /// Adds a domain, unless it is a public suffix. Any single label is one, listed or not.
    pub fn add(&mut self, domain: Name) -> bool {
        if domain.is_dotless() || is_listed_suffix(domain.as_str()) {
            return false;
        }
        self.clock += 1;
        self.domains.insert(domain, self.clock);
        if self.domains.len() > MAX_DOMAINS {
            let oldest = self.domains.values().copied().min();
            self.domains.retain(|_, &mut seen| Some(seen) > oldest);
        }
        true
    }

    /// The learned domains, the least recently seen first.
    pub fn domains(&self) -> Vec<Name> {
        let mut domains: Vec<_> = self.domains.iter().collect();
        domains.sort_unstable_by_key(|&(_, seen)| seen);
        domains.into_iter().map(|(domain, _)| domain.clone()).collect()
    }
}

/// Whether a pod would mean `name` as `service.namespace`.
///
/// Namespaces such as `prod` and `dev` are top-level domains too. Only the pod's own is known to be
/// a namespace, from its search domain `prod.svc.cluster.local`.
pub fn is_service(name: &Name, files: &HostFiles) -> bool {
    let Some((_, namespace)) = name.as_str().split_once('.') else { return false };
    let is_own =
        |domain: &Name| domain.as_str().split_once(".svc.").is_some_and(|it| it.0 == namespace);
    files.is_pod
        && !namespace.contains('.')
        && (!has_public_suffix(name) || files.search.iter().any(is_own))
}

impl Unanswered {
    pub fn failure(&self) -> Failure {
        let Self { name, presumption, silence } = self;
        let (cause, within) = match silence {
            Some(limit) => (Cause::Timeout, format!(" within {limit:?}")),
            None => (Cause::Dns, String::new()),
        };
        let why = format_args!(
            "DNS gave no answer for {name}{within}, and it is presumed internal ({presumption}); \
             if it belongs upstream, add it to never_bypass"
        );
        Failure::new(Hop::Here, Phase::Lookup, cause, why)
    }
}

impl fmt::Display for Presumption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SearchDomain => "it lies in a search domain",
            Self::OwnDomain => "it lies in this host's own domain",
            Self::ApiServer => "it is the API server",
            Self::LearnedDomain => "a name in its domain has resolved into a direct network",
            Self::Service => "it reads as service.namespace",
            Self::Configured => "`unresolved` is set to refuse",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Presumption::*;
    use super::*;

    fn name(text: &str) -> Name {
        text.parse().unwrap()
    }

    #[test]
    fn each_reason_presumes_its_names_and_no_stranger() {
        let conf = "search old.example\nsearch svc.cluster.local lan home.arpa com # a comment";
        let files = HostFiles::parse("10.1.0.1 node.site.example node", conf, "node");
        let api_server = Some(name("api.k8s.example.org"));
        let mut known = InternalNames { api_server, ..InternalNames::default() };
        for internal in
            "git.corp.example.com shop.co.uk me.github.io db.test example.net".split(' ')
        {
            known.learn_from(&name(internal));
        }

        for (text, presumption) in [
            ("nas.office.lan", Some(SearchDomain)),
            ("nas.home.arpa", Some(SearchDomain)),
            ("a.b.site.example", Some(OwnDomain)),
            ("api.k8s.example.org", Some(ApiServer)),
            ("wiki.corp.example.com", Some(LearnedDomain)),
            ("a.wiki.corp.example.com", Some(LearnedDomain)),
            ("kubernetes.default", Some(Service)),
            ("www.k8s.example.org", None),
            ("www.example.com", None),
            ("a.old.example", None),
            ("other.co.uk", None),
            ("you.github.io", None),
            ("a.other.test", None),
            ("other.net", None),
            ("docker.io", None),
        ] {
            assert_eq!(known.presume(&name(text), &files), presumption, "{text}");
        }
        let pod = HostFiles::parse("", "search prod.svc.cluster.local svc.cluster.local", "pod");
        assert_eq!(known.presume(&name("web.prod"), &pod), Some(Service));
        assert_eq!(known.presume(&name("go.dev"), &pod), None);
        let node = HostFiles::parse("", "", "example.co.uk");
        assert_eq!(known.presume(&name("kubernetes.default"), &node), None);
        assert_eq!(known.presume(&name("other.co.uk"), &node), None);
    }

    #[test]
    fn made_up_domains_do_not_push_out_one_that_is_in_use() {
        let mut known = InternalNames::default();
        for number in 0..MAX_DOMAINS + 10 {
            known.learn_from(&name(&format!("a.n{number}.example")));
            assert_eq!(known.learn_from(&name("git.corp.example")), number == 0);
        }
        assert_eq!(known.domains().len(), MAX_DOMAINS);
    }
}
