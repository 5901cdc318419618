//! What a script returns, such as `PROXY a:3128; DIRECT`.

use std::fmt;

use super::fault::Fault;
use crate::config::{ProxyScheme, ProxyUrl};
use crate::target::{split_scheme, without_login};

/// More entries than any client would wait for.
const MAX_ENTRIES: usize = 16;
const MAX_QUOTED: usize = 4;
const MAX_QUOTE_LENGTH: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProxyList {
    hops: Vec<Option<ProxyUrl>>,
    /// How many entries were passed over.
    skipped: usize,
    /// The first of those, fit to be shown.
    quoted: Vec<String>,
}

impl ProxyList {
    /// Passes over entries that firsthop cannot use, unless that would put `DIRECT` first where
    /// the script put a proxy.
    pub fn parse(text: &str) -> Result<Self, Fault> {
        let mut answer = Self { hops: Vec::new(), skipped: 0, quoted: Vec::new() };
        let mut entries = text.split(';');
        while let Some(entry) = entries.next().filter(|_| answer.hops.len() < MAX_ENTRIES) {
            match hop(entry.trim()) {
                Some(None) if answer.hops.is_empty() && answer.skipped > 0 => break,
                Some(hop) => answer.hops.push(hop),
                None if entry.trim().is_empty() => {}
                None => {
                    answer.skipped += 1;
                    if answer.skipped <= MAX_QUOTED {
                        // A password may hold a `;`, so any later `@` may be the end of one.
                        let is_secret = entries.clone().any(|it| it.contains('@'));
                        let shown = if is_secret { "...".into() } else { quote(entry.trim()) };
                        answer.quoted.push(shown);
                    }
                }
            }
        }
        if answer.hops.is_empty() {
            return Err(answer.quoted.into_iter().next().map_or(Fault::Empty, Fault::Unusable));
        }
        Ok(answer)
    }

    /// The next hops to try, in order. Never empty. `None` is `DIRECT`.
    pub fn hops(&self) -> &[Option<ProxyUrl>] {
        &self.hops
    }
}

/// One short line of ASCII, without what may be credentials: all before an `@`, a query, and the
/// end of `host:port:user:password`.
fn quote(entry: &str) -> String {
    let rest = without_login(entry);
    let start = if rest == entry { "" } else { "...@" };
    let first = rest.find(':').unwrap_or(0);
    let mut host = if rest[first..].starts_with("://") { first + 1 } else { 0 };
    if rest[host..].split(':').next().is_some_and(|it| it.contains('[')) {
        host += rest[host..].find(']').unwrap_or(0);
    }
    let after_port = rest[host..].match_indices(':').nth(1).map(|(at, _)| host + at);
    let end = after_port.into_iter().chain(rest.find('?')).min();
    let shown = rest[..end.unwrap_or(rest.len())].escape_default();
    let shown = start.chars().chain(shown).chain(end.map_or("", |_| "...").chars());
    shown.take(MAX_QUOTE_LENGTH).collect()
}

/// Reads one entry. The outer `None` is one that cannot be used, and the inner one is `DIRECT`.
fn hop(entry: &str) -> Option<Option<ProxyUrl>> {
    let (word, address) = entry.split_once(char::is_whitespace).unwrap_or((entry, ""));
    let scheme = match word.to_ascii_uppercase().as_str() {
        "DIRECT" => return address.is_empty().then_some(None),
        "PROXY" | "HTTP" => ProxyScheme::Http,
        "HTTPS" => ProxyScheme::Https,
        "SOCKS" | "SOCKS5" => ProxyScheme::Socks5,
        _ => return None,
    };
    let url = match address.trim() {
        // People write `PROXY http://host:port`. One with a login is refused: only the
        // configuration says which credentials go to a proxy.
        url if split_scheme(url).0.is_some() && !url.contains('@') => ProxyUrl::parse(url).ok()?.0,
        address => ProxyUrl::at(scheme, address).ok()?,
    };
    let downgraded = scheme == ProxyScheme::Https && url.scheme != scheme;
    (!downgraded).then_some(Some(url))
}

/// As a script would write it, and then what was passed over.
impl fmt::Display for ProxyList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, hop) in self.hops.iter().enumerate() {
            f.write_str(if index == 0 { "" } else { "; " })?;
            match hop {
                None => f.write_str("DIRECT"),
                Some(ProxyUrl { scheme, address }) => match scheme {
                    ProxyScheme::Http => write!(f, "PROXY {address}"),
                    ProxyScheme::Https => write!(f, "HTTPS {address}"),
                    ProxyScheme::Socks5 => write!(f, "SOCKS5 {address}"),
                },
            }?;
        }
        if self.skipped > 0 {
            write!(f, "; skipped `{}`", self.quoted.join("`, `"))?;
        }
        if self.skipped > MAX_QUOTED {
            write!(f, " and {} more", self.skipped - MAX_QUOTED)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_people_write_them() {
        for (written, meant) in [
            ("DIRECT", "DIRECT"),
            (" proxy\tA.example:3128 ;; direct; ", "PROXY a.example:3128; DIRECT"),
            ("HTTP a;HTTPS b;SOCKS c", "PROXY a:80; HTTPS b:443; SOCKS5 c:1080"),
            ("SOCKS5 [fd00::1]:9", "SOCKS5 [fd00::1]:9"),
            ("PROXY http://a:8080/; PROXY https://b", "PROXY a:8080; HTTPS b:443"),
        ] {
            assert_eq!(ProxyList::parse(written).unwrap().to_string(), meant);
        }
        assert_eq!(ProxyList::parse(&"PROXY a;".repeat(99)).unwrap().hops().len(), MAX_ENTRIES);
    }

    #[test]
    fn skipped_entries_are_shown_on_one_short_line_without_credentials() {
        for (written, shown) in [
            (
                "SOCKS4 a:1080; PROXY b:8O80; SOCKS c; DIRECT",
                "SOCKS5 c:1080; DIRECT; skipped `SOCKS4 a:1080`, `PROXY b:8O80`",
            ),
            ("DIRECT; a\n\u{1b}b", r"DIRECT; skipped `a\n\u{1b}b`"),
            ("DIRECT; a; b; c; d; e; f;", "DIRECT; skipped `a`, `b`, `c`, `d` and 2 more"),
            ("DIRECT; PROXY ann:se;cr;et@a:1", "DIRECT; skipped `...`, `...`, `...@a:1`"),
            ("DIRECT; PROXY a:1:ann:se]c//ret", "DIRECT; skipped `PROXY a:1...`"),
            ("DIRECT; QUIC https://[::1]:1/?secret", "DIRECT; skipped `QUIC https://[::1]:1/...`"),
        ] {
            assert_eq!(ProxyList::parse(written).unwrap().to_string(), shown);
        }
        let long = format!("DIRECT{}", format!(";{}", "\u{e9}".repeat(999)).repeat(99));
        assert!(ProxyList::parse(&long).unwrap().to_string().len() < 500);
    }

    #[test]
    fn an_unusable_proxy_never_becomes_direct() {
        for (written, shown) in [
            ("SOCKS4 a; DIRECT; PROXY b", "SOCKS4 a"),
            ("PROXY a:99999; DIRECT", "PROXY a:99999"),
            ("PROXY", "PROXY"),
            ("a.example:3128", "a.example:3128"),
            ("DIRECT a", "DIRECT a"),
            ("HTTPS http://a", "HTTPS http://a"),
            ("PROXY ann:secret@a:1", "...@a:1"),
            ("PROXY http://ann:secret@a:1", "...@a:1"),
        ] {
            assert_eq!(ProxyList::parse(written), Err(Fault::Unusable(shown.into())));
        }
        assert_eq!(ProxyList::parse(" ; "), Err(Fault::Empty));
    }
}
