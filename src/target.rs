//! Hosts and ports in one canonical spelling, and the URLs that name them.

use std::borrow::Borrow;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

/// A host and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

/// A name or an address. An IPv4-mapped address is always held as IPv4.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Host {
    Name(Name),
    Ip(IpAddr),
}

/// A DNS name: lower-case ASCII after IDNA, without a trailing dot, and safe in any header or log.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(Arc<str>);

/// Why some text is not a target. It never quotes the text, which may hold a password.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invalid {
    Empty,
    Character,
    Label,
    Address,
    Port,
    NoPort,
}

impl Target {
    /// Reads `host`, `host:port`, `[v6]`, `[v6]:port` or a bare IPv6 address.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Result<Self, Invalid> {
        let (host, port) = split_port(authority)?;
        Ok(Self { host: host.parse()?, port: port.or(default_port).ok_or(Invalid::NoPort)? })
    }
}

/// Splits an authority into its host, brackets included, and its port.
pub fn split_port(authority: &str) -> Result<(&str, Option<u16>), Invalid> {
    match authority.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => match port.parse() {
            _ if port.is_empty() => Ok((host, None)),
            Ok(number @ 1..) if !port.starts_with('+') => Ok((host, Some(number))),
            _ => Err(Invalid::Port),
        },
        _ => Ok((authority, None)),
    }
}

/// The parts of a URL. Nothing is decoded or checked, and the login is dropped.
#[derive(Clone, Copy)]
pub struct UrlParts<'a> {
    pub scheme: Option<&'a str>,
    pub authority: &'a str,
    /// The path, the query and the fragment.
    pub rest: &'a str,
}

impl<'a> UrlParts<'a> {
    pub fn of(url: &'a str) -> Self {
        let (scheme, url) = split_scheme(url);
        let (authority, rest) = url.split_at(url.find(['/', '?', '#']).unwrap_or(url.len()));
        Self { scheme, authority: without_login(authority), rest }
    }

    /// Whether the scheme is one of `schemes`, in any case.
    pub fn is(&self, schemes: &[&str]) -> bool {
        self.scheme.is_some_and(|own| schemes.iter().any(|it| it.eq_ignore_ascii_case(own)))
    }

    /// The host and the port. If the scheme is missing or unknown, `assumed` stands in for it.
    pub fn target(&self, assumed: &str) -> Result<Target, Invalid> {
        let port = self.scheme.and_then(default_port).or_else(|| default_port(assumed));
        Target::parse(self.authority, port)
    }

    /// Where a redirect to `location` leads (RFC 3986, 5.2). Dot segments are left to the server.
    pub fn join(&self, location: &str) -> String {
        let scheme = self.scheme.unwrap_or_default();
        let origin = format!("{scheme}://{}", self.authority);
        let directory = self.path().rsplit_once('/').map_or("", |(directory, _)| directory);
        match location.as_bytes() {
            _ if UrlParts::of(location).scheme.is_some() => location.to_owned(),
            [b'/', b'/', ..] => format!("{scheme}:{location}"),
            [b'/', ..] => format!("{origin}{location}"),
            [b'?', ..] => format!("{origin}{}{location}", self.path()),
            _ => format!("{origin}{directory}/{location}"),
        }
    }

    pub fn path(&self) -> &'a str {
        self.rest.split(['?', '#']).next().unwrap_or_default()
    }

    pub fn path_and_query(&self) -> &'a str {
        self.rest.split('#').next().unwrap_or_default()
    }
}

/// The port that a URL with this scheme has unless it names another.
pub fn default_port(scheme: &str) -> Option<u16> {
    const PORTS: [(&str, u16); 8] = [
        ("http", 80),
        ("https", 443),
        ("ws", 80),
        ("wss", 443),
        ("socks5", 1080),
        ("socks5h", 1080),
        ("ssh", 22),
        ("ftp", 21),
    ];
    PORTS.iter().find(|(known, _)| known.eq_ignore_ascii_case(scheme)).map(|&(_, port)| port)
}

/// Splits off a leading `scheme://`.
pub fn split_scheme(url: &str) -> (Option<&str>, &str) {
    let length = url.bytes().take_while(|&b| b.is_ascii_alphanumeric() || b == b'+').count();
    let (scheme, rest) = url.split_at(length);
    rest.strip_prefix("://").map_or((None, url), |rest| (Some(scheme), rest))
}

/// A well-formed URL without its login and its query, either of which may hold a secret.
pub fn without_secrets(url: &str) -> String {
    let url = UrlParts::of(url);
    let scheme = url.scheme.map(|scheme| format!("{scheme}://")).unwrap_or_default();
    format!("{scheme}{}{}", url.authority, url.path())
}

/// What follows the last `@`. This is for text that may be no proper URL: people do not escape
/// passwords, so any character before that `@` may be part of one.
pub fn without_login(text: &str) -> &str {
    text.rsplit('@').next().unwrap_or(text)
}

impl FromStr for Host {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.contains(':') {
            let bare = text.strip_prefix('[').and_then(|t| t.strip_suffix(']')).unwrap_or(text);
            let address: Ipv6Addr = bare.parse().map_err(|_| Invalid::Address)?;
            return Ok(Self::Ip(address.to_canonical()));
        }
        if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Ok(Self::Ip(address.into()));
        }
        let name = canonical(text)?;
        if ends_in_number(&name) {
            return legacy_ipv4(&name).map(|ip| Self::Ip(ip.into())).ok_or(Invalid::Address);
        }
        Ok(Self::Name(Name(name.into())))
    }
}

impl FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let name = canonical(text)?;
        if ends_in_number(&name) { Err(Invalid::Address) } else { Ok(Self(name.into())) }
    }
}

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_dotless(&self) -> bool {
        !self.0.contains('.')
    }

    /// Whether this is `localhost` or below it, which always means loopback (RFC 6761).
    pub fn is_localhost(&self) -> bool {
        self.0.rsplit('.').next() == Some("localhost")
    }

    /// The name itself and then each parent domain, longest first.
    pub fn suffixes(&self) -> impl Iterator<Item = &str> {
        std::iter::successors(Some(self.as_str()), |name| Some(name.split_once('.')?.1))
    }
}

fn canonical(text: &str) -> Result<String, Invalid> {
    let mut name = if text.is_ascii() {
        text.to_ascii_lowercase()
    } else {
        idna::domain_to_ascii(text).map_err(|_| Invalid::Character)?
    };
    if name.ends_with('.') {
        name.pop();
    }
    if name.is_empty() {
        Err(Invalid::Empty)
    } else if !name.bytes().all(|b| b.is_ascii_alphanumeric() || matches!(b, b'-' | b'_' | b'.')) {
        Err(Invalid::Character)
    } else if name.len() > 253 || name.split('.').any(|label| !(1..=63).contains(&label.len())) {
        Err(Invalid::Label)
    } else {
        Ok(name)
    }
}

fn ends_in_number(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name);
    match last.strip_prefix("0x") {
        Some(hex) => hex.bytes().all(|b| b.is_ascii_hexdigit()),
        None => last.bytes().all(|b| b.is_ascii_digit()),
    }
}

/// Reads `127.1`, `0x7f000001` and `0177.0.0.1` as the C library would, so that no spelling of an
/// address passes the rules as a name.
fn legacy_ipv4(text: &str) -> Option<Ipv4Addr> {
    let number = |part: &str| match (part.strip_prefix("0x"), part.starts_with('0')) {
        (Some(hex), _) => u32::from_str_radix(hex, 16).ok(),
        (None, octal) => u32::from_str_radix(part, if octal { 8 } else { 10 }).ok(),
    };
    let parts: Vec<u32> = text.split('.').map(number).collect::<Option<_>>()?;
    let (&last, leading) = parts.split_last()?;
    if leading.len() > 3 || last > u32::MAX >> (8 * leading.len()) {
        return None;
    }
    let mut octets = last.to_be_bytes();
    for (octet, &part) in octets.iter_mut().zip(leading) {
        *octet = u8::try_from(part).ok()?;
    }
    Some(octets.into())
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip().to_canonical()), port: address.port() }
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// The host as a URL holds it: an IPv6 address has its brackets.
impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Ip(IpAddr::V4(address)) => address.fmt(f),
            Self::Ip(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Empty => "the host is missing",
            Self::Character => "a host name holds only letters, digits, `-`, `_` and `.`",
            Self::Label => "a host name has at most 253 characters, and 1 to 63 between dots",
            Self::Address => "the address is neither valid IPv4 nor valid IPv6",
            Self::Port => "a port is a number from 1 to 65535",
            Self::NoPort => "the port is missing",
        })
    }
}

impl std::error::Error for Invalid {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_has_one_canonical_form() {
        for (typed, canonical) in [
            ("GIT.Corp.Example.", "git.corp.example:443"),
            ("bücher.example:80", "xn--bcher-kva.example:80"),
            ("[FD00::1]:8443", "[fd00::1]:8443"),
            ("fd00::1", "[fd00::1]:443"),
            ("[::ffff:10.1.2.3]", "10.1.2.3:443"),
            ("127.1", "127.0.0.1:443"),
            ("0x7F000001", "127.0.0.1:443"),
            ("0177.0.0.1.", "127.0.0.1:443"),
            ("2852039166:80", "169.254.169.254:80"),
            ("１２７.0.0.1", "127.0.0.1:443"),
        ] {
            assert_eq!(Target::parse(typed, Some(443)).unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn nonsense_is_refused_with_its_cause() {
        for (typed, cause) in [
            (":80", Invalid::Empty),
            ("a\r\nb:80", Invalid::Character),
            ("a..b:80", Invalid::Label),
            ("1.2.3.256:80", Invalid::Address),
            ("1.2.3.4.5:80", Invalid::Address),
            ("[fe80::1%eth0]:80", Invalid::Address),
            ("a:0", Invalid::Port),
            ("a:+80", Invalid::Port),
            ("a:65536", Invalid::Port),
            ("a", Invalid::NoPort),
        ] {
            assert_eq!(Target::parse(typed, None), Err(cause), "{typed:?}");
        }
    }

    #[test]
    fn port_is_the_given_one_then_the_schemes_then_the_assumed_one() {
        for (url, target) in [
            ("http://a:1/", "a:1"),
            ("HTTP://ann:pw@a?b", "a:80"),
            ("socks5h://[::1]", "[::1]:1080"),
            ("oci://a", "a:443"),
            ("a/b:2", "a:443"),
        ] {
            assert_eq!(UrlParts::of(url).target("https").unwrap().to_string(), target);
        }
    }

    #[test]
    fn secrets_are_left_out() {
        assert_eq!(without_secrets("https://ann:p@w@a:1/@b?token#c"), "https://a:1/@b");
        assert_eq!(without_login("http://ann:p/w?@#@a:1"), "a:1");
    }
}
