//! Targets, URLs, and what a PAC script is and answers.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret as _;

use super::checks::{SECRET, assert_canonical, assert_no_secret};
use crate::config::ProxyUrl;
use crate::pac::ProxyList;
use crate::pac::fetch::decode;
use crate::target::{Host, Name, Target, UrlParts};

pub fn urls(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    target(&text);
    proxy_url(&text);
    password(&text);
    answer(&text);
    script(bytes, &text);
}

fn target(text: &str) {
    let url = UrlParts::of(text);
    assert!(!url.authority.contains(['@', '/', '?', '#']));
    assert!(text.ends_with(&format!("{}{}", url.authority, url.rest)));
    for authority in [text, url.authority] {
        Target::parse(authority, Some(80)).iter().for_each(assert_canonical);
    }
    // No spelling of an address passes as a name.
    if let Ok(name) = text.parse::<Name>() {
        assert_eq!(text.parse::<Host>(), Ok(Host::Name(name)));
    }
}

fn proxy_url(text: &str) {
    if let Ok((url, _)) = ProxyUrl::parse(text) {
        assert_canonical(&url.address);
        assert_eq!(ProxyUrl::parse(&url.to_string()).map(|(url, _)| url), Ok(url));
    }
}

/// No password changes where the credentials go, and an escaped one arrives whole.
fn password(text: &str) {
    let read = |password: &str| {
        let (url, credentials) = ProxyUrl::parse(&format!("http://me:{password}@proxy:1")).ok()?;
        assert_eq!(url.to_string(), "http://proxy:1");
        assert_eq!(credentials.username.as_deref(), Some("me"));
        Some(credentials.password?.read().ok()?.expose_secret().to_owned())
    };
    assert!(read(text).is_some());
    let escaped = utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
    assert_eq!(read(&escaped).as_deref(), Some(text));
}

fn answer(text: &str) {
    if let Ok(answer) = ProxyList::parse(text) {
        let first = text.split(';').map(str::trim).find(|entry| !entry.is_empty());
        let says_direct = first.is_some_and(|entry| entry.eq_ignore_ascii_case("direct"));
        assert_eq!(answer.hops()[0].is_none(), says_direct);
        answer.hops().iter().flatten().for_each(|url| assert_canonical(&url.address));
        assert_eq!(
            ProxyList::parse(&answer.to_string()).as_ref().map(ProxyList::hops),
            Ok(answer.hops())
        );
    }
    if !text.contains(SECRET) {
        let answer = ProxyList::parse(&format!("PROXY me:{SECRET}@{text}"));
        assert_no_secret(&answer.map_or_else(|fault| fault.to_string(), |it| it.to_string()));
    }
}

/// A byte order mark wins over any `Content-Type`.
fn script(bytes: &[u8], text: &str) {
    let lines = text.replace("\r\n", "\n").replace('\r', "\n");
    let guessed = decode(bytes, None);
    if bytes.iter().all(|byte| (1..128).contains(byte)) {
        assert_eq!(guessed, lines);
    }
    decode(bytes, Some(text));
    let marked = format!("\u{feff}{text}");
    let wide = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [wide, marked.into_bytes()] {
        assert_eq!(decode(&bytes, Some(text)), lines);
    }
}
