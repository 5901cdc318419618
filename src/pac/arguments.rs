//! What a script is asked: a URL and a host, spelled as a browser would spell them.

use std::fmt;

use crate::target::{Host, Target, default_port};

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

    /// For a plain HTTP request. `path` includes the query.
    pub fn request(target: &Target, path: &str) -> Self {
        Self::new("http", target, path)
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
            (Arguments::request(&target("a:80"), "/B?c"), "http://a/B?c", "a"),
            (Arguments::request(&target("a:443"), ""), "http://a:443/", "a"),
        ] {
            assert_eq!((arguments.url.as_str(), arguments.host.as_str()), (url, host));
        }
    }
}
