//! The proxy variables as Go reads them (`golang.org/x/net/http/httpproxy`), which is more
//! narrowly than firsthop does. Every service of a node is a Go program.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::route::{Hosts, Pattern};
use crate::target::{Host, Name, UrlParts, split_scheme};

/// A `NO_PROXY` list.
#[derive(Default)]
pub struct NoProxy {
    matches_all: bool,
    /// These are aggregated, so that two listed halves cover the whole network.
    networks: Vec<IpNet>,
    addresses: Vec<(IpAddr, Port)>,
    domains: Vec<Domain>,
    /// The entries that Go takes for names, but that no host has.
    pub dead: Vec<String>,
}

/// Go compares ports as text, and an empty one matches every port.
type Port = String;

struct Domain {
    /// The domain, with a dot before it.
    suffix: String,
    matches_itself: bool,
    port: Port,
}

impl NoProxy {
    pub fn parse(list: &str) -> Self {
        let mut parsed = Self::default();
        for typed in list.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let entry = typed.to_lowercase();
            let (host, port) = split_host_port(&entry).unwrap_or((&entry, ""));
            if entry == "*" {
                parsed.matches_all = true;
            } else if let Some(network) = network(&entry) {
                parsed.networks.push(network);
            } else if let Ok(address) = host.parse::<IpAddr>() {
                let address = address.to_canonical();
                parsed.networks.extend(port.is_empty().then(|| IpNet::from(address)));
                parsed.addresses.push((address, port.into()));
            } else {
                match Domain::parse(host, port) {
                    Some(domain) => parsed.domains.push(domain),
                    None => parsed.dead.push(typed.into()),
                }
            }
        }
        parsed.networks = IpNet::aggregate(&parsed.networks);
        parsed
    }

    /// Whether `host` goes direct on `port` or, with none, on every port. No name is looked up.
    pub fn covers(&self, host: &Host, port: Option<u16>) -> bool {
        let fits =
            |listed: &Port| listed.is_empty() || port.is_some_and(|it| it.to_string() == *listed);
        match host {
            _ if self.matches_all => true,
            Host::Ip(address) => {
                address.is_loopback()
                    || self.covers_network((*address).into())
                    || self.addresses.iter().any(|(listed, port)| listed == address && fits(port))
            }
            Host::Name(name) => {
                name.as_str() == "localhost"
                    || self.domains.iter().any(|it| it.matches(name) && fits(&it.port))
            }
        }
    }

    /// Whether all of `pattern` goes direct. For a domain it is enough that the name itself does,
    /// or that everything below it does.
    pub fn includes(&self, Pattern { hosts, port }: &Pattern) -> bool {
        let named = |name: &Name| self.covers(&Host::Name(name.clone()), *port);
        let below = |name: &Name| format!("any.{name}").parse().is_ok_and(|it| named(&it));
        match hosts {
            Hosts::All | Hosts::Dotless => self.matches_all,
            Hosts::Exact(name) => named(name),
            Hosts::Domain(name) => named(name) || below(name),
            Hosts::Subdomains(name) => below(name),
            Hosts::Glob(glob) => glob.example().is_some_and(|name| named(&name)),
            Hosts::Net(net) if net.prefix_len() == net.max_prefix_len() => {
                self.covers(&Host::Ip(net.addr()), *port)
            }
            Hosts::Net(net) => self.covers_network(*net),
        }
    }

    pub fn covers_network(&self, network: IpNet) -> bool {
        self.matches_all || self.networks.iter().any(|listed| listed.contains(&network))
    }
}

impl Domain {
    /// Gives `None` for an entry that can match no host.
    fn parse(host: &str, port: &str) -> Option<Self> {
        let below = host.strip_prefix("*.").or_else(|| host.strip_prefix('.'));
        let typed = Some(below.unwrap_or(host)).filter(|name| !name.ends_with('.'))?;
        let name: Name = typed.parse().ok()?;
        (port.is_empty() || port.parse::<u16>().is_ok()).then(|| Self {
            suffix: format!(".{name}"),
            matches_itself: below.is_none(),
            port: port.into(),
        })
    }

    fn matches(&self, name: &Name) -> bool {
        name.as_str().ends_with(&self.suffix)
            || (self.matches_itself && name.as_str() == &self.suffix[1..])
    }
}

/// Does what Go's `net.SplitHostPort` does.
fn split_host_port(text: &str) -> Option<(&str, &str)> {
    let (host, port) = text.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.strip_suffix(']')?,
        None => Some(host).filter(|host| !host.contains(':'))?,
    };
    (!host.contains(['[', ']']) && !port.contains(['[', ']'])).then_some((host, port))
}

/// Does what Go's `net.ParseCIDR` does.
fn network(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/')?;
    let address: IpAddr = address.parse().ok()?;
    let length: u8 = length.parse().ok().filter(|_| !length.starts_with('+'))?;
    let network = match address.to_canonical() {
        mapped if mapped != address && length >= 96 => IpNet::new(mapped, length - 96),
        _ => IpNet::new(address, length),
    };
    network.ok().map(|network| network.trunc())
}

/// Why `url.Parse` misreads a URL that firsthop would understand. It never quotes the URL.
pub fn url_fault(url: &str) -> Option<&'static str> {
    let login = split_scheme(url).1.rsplit_once('@').map_or("", |(login, _)| login);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._:~!$&'()*+,;=%@".contains(c);
    let is_escape = |after: &str| {
        after.as_bytes().get(..2).is_some_and(|two| two.iter().all(u8::is_ascii_hexdigit))
    };
    if url.trim().trim_matches(['"', '\'']) != url {
        Some("has quotes or white space around it")
    } else if UrlParts::of(url).is(&["socks"]) {
        Some("says socks:// where Go knows only socks5://")
    } else if !login.chars().all(is_allowed) || !login.split('%').skip(1).all(is_escape) {
        Some("has a character in its user or password that must be percent-encoded")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::Target;

    #[test]
    fn a_list_matches_what_it_matches_in_go() {
        for (list, target, is_direct) in [
            ("", "localhost", true),
            ("", "a.localhost", false),
            ("", "127.9.9.9", true),
            ("a,*", "b.example", true),
            (" Corp.Example ,", "git.corp.example", true),
            ("corp.example", "corp.example", true),
            ("corp.example", "notcorp.example", false),
            (".corp.example", "corp.example", false),
            ("*.corp.example", "corp.example", false),
            ("*.corp.example", "a.b.corp.example", true),
            ("bücher.example", "xn--bcher-kva.example", true),
            ("a.example:443", "a.example", true),
            ("a.example:0443", "a.example", false),
            ("10.9.9.9/8", "10.0.0.1", true),
            ("10.0.0.0/8", "worker", false),
            ("10.0.0.1:80", "10.0.0.1", false),
            ("[fd00::1]:443", "fd00::1", true),
            ("fd00::1", "fd00::1", true),
            ("::ffff:10.0.0.1", "10.0.0.1", true),
            ("::ffff:10.0.0.0/104", "10.0.0.1", true),
            ("::/0", "10.0.0.1", false),
        ] {
            let Target { host, port } = Target::parse(target, Some(443)).unwrap();
            let parsed = NoProxy::parse(list);
            assert_eq!(parsed.covers(&host, Some(port)), is_direct, "{target} in {list:?}");
            assert!(parsed.dead.is_empty(), "{list:?}");
        }
    }

    #[test]
    fn other_tools_dialects_match_nothing() {
        let list = "10.*,.0.0.1,a;b,a b,<local>,*corp.example,corp.example.,[fd00::1],10/8,\
            10.0.0.0/8:443,10.0.0.0/255.0.0.0,http://a.example,\"a,*:443,:443";
        assert_eq!(NoProxy::parse(list).dead.join(","), list);
    }

    #[test]
    fn a_network_is_covered_only_whole() {
        let covers = |list| NoProxy::parse(list).covers_network("10.42.0.0/16".parse().unwrap());
        assert!(covers("10.42.0.0/17,10.42.128.0/17"));
        assert!(!covers("10.42.0.0/17"));
    }
}
