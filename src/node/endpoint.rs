//! One place where a runtime asks for an image: a mirror, or the registry itself.

use std::path::Path;

use super::files::Files;
use super::image::{DOCKER_HUB, Image};
use crate::target::{Host, UrlParts};

const DOCKER_HUB_HOST: &str = "registry-1.docker.io";

#[derive(Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub is_https: bool,
    pub authority: String,
    /// The root of the API, which is usually `/v2`.
    pub path: String,
    /// The image's name there.
    pub repository: String,
    /// Whether it is asked what a tag stands for.
    pub resolves: bool,
    /// Whether it is asked for content by its digest.
    pub pulls: bool,
    /// The CAs that are trusted for it besides the system's, as PEM.
    pub authorities: String,
    pub skips_verification: bool,
    /// Whether plain HTTP is tried when it does not speak TLS.
    pub may_be_plain: bool,
}

impl Endpoint {
    /// Reads a URL, whose scheme may be missing. A path replaces `/v2`.
    pub fn at(url: &str, image: &Image) -> Self {
        let url = UrlParts::of(url);
        let is_loopback = url.target("https").is_ok_and(|target| match target.host {
            Host::Name(name) => name.as_str() == "localhost",
            Host::Ip(address) => address.is_loopback(),
        });
        let is_lenient = is_loopback && url.scheme.is_none();
        let path = url.path().trim_end_matches('/');
        Self {
            is_https: !url.is(&["http"]),
            authority: if url.authority == DOCKER_HUB { DOCKER_HUB_HOST } else { url.authority }
                .into(),
            path: if path.is_empty() { "/v2" } else { path }.into(),
            repository: image.repository.clone(),
            resolves: true,
            pulls: true,
            authorities: String::new(),
            skips_verification: is_lenient,
            may_be_plain: is_lenient,
        }
    }

    pub fn of_registry(image: &Image) -> Self {
        Self::at(&image.registry, image)
    }

    pub fn trust(&mut self, file: impl AsRef<Path>, files: &mut Files) {
        self.authorities.extend(files.text(file).map(|pem| pem + "\n"));
    }

    /// Trusts each `.crt` file in `directory`, which is how Docker lays out `certs.d`.
    pub fn trust_all_in(&mut self, directory: &str, files: &mut Files) {
        for name in files.list(directory).iter().filter(|name| name.ends_with(".crt")) {
            self.trust(format!("{directory}/{name}"), files);
        }
    }

    /// The URL of a manifest or a blob. A mirror is told whose image that is.
    pub fn url(&self, kind: &str, version: &str, image: &Image) -> String {
        let Self { authority, path, repository, .. } = self;
        let scheme = if self.is_https { "https" } else { "http" };
        let url = format!("{scheme}://{authority}{path}/{repository}/{kind}/{version}");
        match *authority == Self::of_registry(image).authority {
            true => url,
            false => format!("{url}?ns={}", image.registry),
        }
    }
}
