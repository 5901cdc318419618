//! Where containerd asks for an image: by a `hosts.toml`, or by the mirrors in its `config.toml`.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;

use super::endpoint::Endpoint;
use super::files::Files;
use super::image::Image;
use crate::target::UrlParts;

pub const CONFIG: &str = "/etc/containerd/config.toml";
/// What containerd 2 reads when its configuration names neither a directory nor a mirror.
const DEFAULT_DIRECTORIES: &str = "/etc/containerd/certs.d:/etc/docker/certs.d";
/// The plugin that pulls, in versions 3, 2 and 1 of the configuration.
const PLUGINS: [&str; 3] = ["io.containerd.cri.v1.images", "io.containerd.grpc.v1.cri", "cri"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    version: Option<u32>,
    imports: Vec<String>,
    plugins: BTreeMap<String, Plugin>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Plugin {
    registry: Option<Registries>,
}

/// The `registry` table, whose shape the `registries.yaml` of k3s has too.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Registries {
    config_path: String,
    pub mirrors: Option<BTreeMap<String, Option<Mirror>>>,
    configs: Option<BTreeMap<String, Option<HostConfig>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Mirror {
    pub endpoint: Option<Vec<String>>,
    /// Patterns for the repository, and what replaces them. Only k3s and RKE2 have this.
    rewrite: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HostConfig {
    tls: Option<Tls>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tls {
    ca_file: Option<String>,
    insecure_skip_verify: bool,
}

/// A `hosts.toml`. Its top level describes the registry, and each `host` a mirror.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Hosts {
    server: String,
    host: BTreeMap<Spanned<String>, Hosts>,
    capabilities: Vec<String>,
    /// One file or a list of them.
    ca: Option<toml::Value>,
    skip_verify: bool,
    override_path: bool,
}

/// The endpoints of a containerd that is installed on its own, in the order in which it tries them.
pub fn endpoints(image: &Image, files: &mut Files) -> Vec<Endpoint> {
    let mut config: Config = read_toml(CONFIG, files).unwrap_or_default();
    for file in config.imports.iter().flat_map(|it| imported(it, files)).collect::<Vec<_>>() {
        let plugins = read_toml::<Config>(&file, files).unwrap_or_default().plugins;
        config.plugins.extend(plugins.into_iter().filter(|(_, it)| it.registry.is_some()));
    }
    let registries = PLUGINS.iter().find_map(|name| config.plugins.remove(*name)?.registry);
    let registries = registries.unwrap_or_default();
    // Version 2 is what containerd 1 writes, and that has no default directory.
    let has_default = config.version != Some(2) && registries.mirrors.iter().flatten().count() == 0;
    let directories = match &*registries.config_path {
        "" if has_default => DEFAULT_DIRECTORIES,
        given => given,
    };
    let mut directories = directories.split(':').filter(|it| !it.is_empty());
    let found = directories.find_map(|root| in_directory(root, image, files));
    found.unwrap_or_else(|| registries.endpoints(image, true, files))
}

/// The endpoints that a directory such as `certs.d` gives, if it has an entry for the registry.
pub fn in_directory(root: &str, image: &Image, files: &mut Files) -> Option<Vec<Endpoint>> {
    let portable = image.registry.rsplit_once(':').map(|(host, port)| format!("{host}_{port}_"));
    let names = portable.into_iter().chain([image.registry.clone(), "_default".into()]);
    let directory = names.map(|name| format!("{root}/{name}")).find(|it| files.exists(it))?;
    let Some(hosts) = read_toml::<Hosts>(&format!("{directory}/hosts.toml"), files) else {
        let mut registry = Endpoint::of_registry(image);
        registry.trust_all_in(&directory, files);
        return Some(vec![registry]);
    };
    let mut mirrors: Vec<_> = hosts.host.iter().collect();
    mirrors.sort_by_key(|(url, _)| url.span().start);
    let all =
        mirrors.into_iter().map(|(url, it)| (url.get_ref(), it)).chain([(&hosts.server, &hosts)]);
    Some(all.map(|(url, it)| it.endpoint(url, &directory, image, files)).collect())
}

impl Hosts {
    fn endpoint(&self, url: &str, directory: &str, image: &Image, files: &mut Files) -> Endpoint {
        let mut endpoint = Endpoint::of_registry(image);
        if !url.is_empty() {
            let parts = UrlParts::of(url);
            let (scheme, path) =
                (parts.scheme.unwrap_or("https"), parts.path().trim_end_matches('/'));
            let api = if self.override_path || path.ends_with("/v2") { "" } else { "/v2" };
            let server = Endpoint::at(&format!("{scheme}://{}", parts.authority), image);
            endpoint = Endpoint { path: format!("{path}{api}"), ..server };
        }
        let can = |what| {
            self.capabilities.is_empty()
                || self.capabilities.iter().any(|it| it.eq_ignore_ascii_case(what))
        };
        (endpoint.resolves, endpoint.pulls) = (can("resolve"), can("pull"));
        endpoint.skips_verification |= self.skip_verify;
        let ca =
            self.ca.iter().flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), |it| it));
        for file in ca.filter_map(toml::Value::as_str) {
            endpoint.trust(Path::new(directory).join(file), files);
        }
        endpoint
    }
}

impl Registries {
    /// The entry for the image's registry, or else the one for all.
    pub fn mirror(&self, image: &Image) -> Option<&Mirror> {
        let mirrors = self.mirrors.as_ref()?;
        mirrors.get(&image.registry).or_else(|| mirrors.get("*"))?.as_ref()
    }

    /// The mirrors, and then the registry itself if `falls_back`.
    pub fn endpoints(&self, image: &Image, falls_back: bool, files: &mut Files) -> Vec<Endpoint> {
        let mut all = self.mirror(image).map(|it| it.endpoints(image)).unwrap_or_default();
        let registry = Endpoint::of_registry(image);
        if all.is_empty() || (falls_back && all.iter().all(|it| it.authority != registry.authority))
        {
            all.push(registry.clone());
        }
        for endpoint in &mut all {
            let alias = (endpoint.authority == registry.authority).then_some(&*image.registry);
            let names = [Some(&*endpoint.authority), alias, Some("*")];
            let config = names
                .into_iter()
                .flatten()
                .find_map(|name| self.configs.as_ref()?.get(name)?.as_ref());
            if let Some(tls) = config.and_then(|it| it.tls.as_ref()) {
                endpoint.skips_verification |= tls.insecure_skip_verify;
                for file in tls.ca_file.iter().filter(|it| !it.is_empty()) {
                    endpoint.trust(file, files);
                }
            }
        }
        all
    }
}

impl Mirror {
    fn endpoints(&self, image: &Image) -> Vec<Endpoint> {
        let rewritten = self.rewrite.iter().flatten().find_map(|(pattern, replacement)| {
            let pattern = regex_lite::Regex::new(pattern).ok()?;
            let name = pattern.replace_all(&image.repository, replacement);
            (name != image.repository).then(|| name.into_owned())
        });
        let repository = rewritten.as_ref().unwrap_or(&image.repository);
        let endpoint =
            |url: &String| Endpoint { repository: repository.clone(), ..Endpoint::at(url, image) };
        self.endpoint.iter().flatten().map(endpoint).collect()
    }
}

/// The files that an entry of `imports` names. Its last part may have one `*`.
fn imported(pattern: &str, files: &mut Files) -> Vec<String> {
    let pattern = Path::new(CONFIG).with_file_name("").join(pattern).display().to_string();
    let (directory, name) = pattern.rsplit_once('/').unwrap_or_default();
    let Some((start, end)) = name.split_once('*') else { return vec![pattern] };
    let names = files.list(directory).into_iter();
    let names = names.filter(|name| name.starts_with(start) && name.ends_with(end));
    names.map(|name| format!("{directory}/{name}")).collect()
}

/// An empty file counts as none. The complaint has no excerpt, which may hold a password.
fn read_toml<T: DeserializeOwned>(path: &str, files: &mut Files) -> Option<T> {
    let text = files.text(path).filter(|text| !text.is_empty())?;
    let complain = |why: toml::de::Error| {
        let before = text.bytes().take(why.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        files.complain(path, format_args!("cannot be parsed at line {line}"));
    };
    toml::from_str(&text).map_err(complain).ok()
}
