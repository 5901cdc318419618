//! The reference to an image, completed as the kubelet and Docker complete it.

use std::fmt;
use std::str::FromStr;

use crate::target::Target;

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Clone)]
pub struct Image {
    /// A host, and a port if one was written.
    pub registry: String,
    pub repository: String,
    /// A digest, or else a tag.
    pub version: String,
}

impl Image {
    pub fn has_digest(&self) -> bool {
        self.version.contains(':')
    }
}

/// Whether `text` is a digest such as `sha256:` and hex digits, and so is safe in a URL.
pub fn is_digest(text: &str) -> bool {
    text.split_once(':').is_some_and(|(algorithm, hex)| {
        matches!((algorithm, hex.len()), ("sha256", 64) | ("sha384", 96) | ("sha512", 128))
            && hex.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

impl FromStr for Image {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains("://") {
            return Err("a reference has no scheme; write it as registry.example/app:1");
        }
        let (name, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        if !digest.is_none_or(is_digest) {
            return Err("what follows `@` must be a digest: sha256: and 64 hex digits");
        }
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let is_host =
            |it: &str| it.contains(['.', ':']) || it == "localhost" || it != it.to_lowercase();
        let (registry, path) = match name.split_once('/') {
            Some(("index.docker.io", path)) => (DOCKER_HUB, path),
            Some((host, path)) if is_host(host) => (host, path),
            _ => (DOCKER_HUB, name),
        };
        let is_word = |it: &str| {
            it.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && it.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        if Target::parse(registry, Some(443)).is_err() {
            return Err("the registry is not a host or host:port");
        } else if !path.split('/').all(is_word) || path != path.to_lowercase() {
            return Err(
                "each part of a repository has lower-case letters, digits, `.`, `_` or `-`",
            );
        } else if !is_word(tag) {
            return Err("a tag has letters, digits, `.`, `_` or `-`");
        }
        let library = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let (repository, version) = (format!("{library}{path}"), digest.unwrap_or(tag).into());
        Ok(Self { registry: registry.into(), repository, version })
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.has_digest() { '@' } else { ':' };
        write!(f, "{}/{}{mark}{}", self.registry, self.repository, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_references_are_completed() {
        let digest = format!("sha256:{}", "0".repeat(64));
        for (typed, full) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("nginx:1.27", "docker.io/library/nginx:1.27"),
            ("rancher/pause", "docker.io/rancher/pause:latest"),
            ("index.docker.io/nginx", "docker.io/library/nginx:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("nexus:5000/app", "nexus:5000/app:latest"),
            ("[::1]:5000/a/b:V1", "[::1]:5000/a/b:V1"),
            (&format!("a.example/app:1@{digest}"), &format!("a.example/app@{digest}")),
        ] {
            assert_eq!(typed.parse::<Image>().unwrap().to_string(), full);
        }
        for typed in ["", "App", "a:", "a//b", "a.b/../c", "a@sha256:1", "a.b:0/c", "oci://a/b"] {
            assert!(typed.parse::<Image>().is_err(), "{typed}");
        }
    }
}
