//! What a script is asked: a URL and a host, spelled as a browser would spell them.

use std::fmt;

use crate::target::{Host, Target, UrlParts, default_port};

/// The arguments of `FindProxyForURL`.
#[derive(Clone, Debug)]
pub struct Arguments {
    pub(super) url: String,
    pub(super) host: String,
}

impl Arguments {
    pub fn tunnel(target: &Target) -> Self {
        Self::new("https", target, "/")
    }

    /// For a plain request. The host is `target`'s, so that no login in `url` reaches the script.
    pub fn request(target: &Target, url: UrlParts<'_>) -> Self {
        Self::new(if url.is(&["ftp"]) { "ftp" } else { "http" }, target, url.path_and_query())
    }

    fn new(scheme: &str, target: &Target, path: &str) -> Self {
        let authority: &dyn fmt::Display =
            if Some(target.port) == default_port(scheme) { &target.host } else { target };
        let slash = if path.starts_with('/') { "" } else { "/" };
        let host = match &target.host {
            Host::Name(name) => name.to_string(),
            Host::Ip(address) => address.to_string(),
        };
        Self { url: format!("{scheme}://{authority}{slash}{path}"), host }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_spelled_as_browsers_spell_them() {
        let target = |text| Target::parse(text, None).unwrap();
        for (arguments, url, host) in [
            (Arguments::tunnel(&target("A.example:443")), "https://a.example/", "a.example"),
            (Arguments::tunnel(&target("[fd00::1]:80")), "https://[fd00::1]:80/", "fd00::1"),
            (Arguments::request(&target("a:80"), UrlParts::of("/B?c")), "http://a/B?c", "a"),
            (Arguments::request(&target("a:443"), UrlParts::of("")), "http://a:443/", "a"),
            (Arguments::request(&target("a:21"), UrlParts::of("FTP://u:p@a/f")), "ftp://a/f", "a"),
        ] {
            assert_eq!((arguments.url.as_str(), arguments.host.as_str()), (url, host));
        }
    }
}
