//! The settings of k3s or RKE2, in the order in which that program reads them.
//!
//! The config file is `K3S_CONFIG_FILE`, else `--config`, else the usual one, and its `.d`
//! directory follows it. A later key replaces an earlier one, and `key+` appends. Flags come next:
//! a scalar wins, and a list adds. Variables fill only what is still unset.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};

use super::values::Values;
use crate::node::facts::Setting;
use crate::node::files::Files;
use crate::node::flags;
use crate::node::service::Service;

/// The keys that a variable can set, and its name after `K3S_` or `RKE2_`.
const VARIABLES: [(&str, &str); 3] =
    [("server", "URL"), ("node-name", "NODE_NAME"), ("data-dir", "DATA_DIR")];

/// It has no `Debug`: it holds the cluster's token.
#[derive(Default)]
pub struct Settings {
    /// Later ones win, or add to a list.
    entries: Vec<Entry>,
    /// Flags that the program never sees as such, because they were quoted as one word with their
    /// value or with other flags.
    swallowed: Vec<Entry>,
    /// Whether the config file or a drop-in exists.
    pub has_file: bool,
}

struct Entry {
    key: String,
    value: String,
    file: PathBuf,
}

/// A YAML mapping in its own order, repeated keys included.
#[derive(Default)]
struct Pairs(Vec<(String, Values)>);

impl Settings {
    /// `service` comes with its command line from `server` or `agent` on.
    pub fn read(files: &mut Files, program: &str, service: Option<(&Service, &[String])>) -> Self {
        let mut settings = Self::default();
        let (arguments, flags_file) = match service {
            Some((service, arguments)) => (arguments, &*service.command_file),
            None => (&[][..], Path::new("")),
        };
        let flags = flag_entries(arguments, flags_file);
        let variable = |name| service?.0.variable(&variable_name(program, name));

        let config = match (variable("CONFIG_FILE"), flags.iter().find(|it| it.key == "config")) {
            (Some(variable), _) => variable.value.clone(),
            (None, Some(flag)) => flag.value.clone(),
            (None, None) => format!("/etc/rancher/{program}/config.yaml"),
        };
        settings.read_config(files, &config);
        settings.entries.extend(flags);
        for (key, name) in VARIABLES {
            if let Some(variable) = variable(name).filter(|_| settings.last(key).is_none()) {
                settings.entries.push(Entry::new(key, &variable.value, &variable.file));
            }
        }

        for word in arguments {
            let first = word.split('=').next().unwrap_or(word);
            if word.contains(" --") || (word.starts_with('-') && first.contains(' ')) {
                let words: Vec<_> = word.split_whitespace().collect();
                settings.swallowed.extend(flag_entries(&words, flags_file));
            }
        }
        settings
    }

    /// Every value of a list.
    pub fn all<'a>(&'a self, key: &'a str) -> impl Iterator<Item = Setting<'a>> {
        self.entries.iter().filter(move |entry| entry.key == key).map(Entry::setting)
    }

    /// The value of a scalar.
    pub fn last<'a>(&'a self, key: &'a str) -> Option<Setting<'a>> {
        self.all(key).last().filter(|setting| !setting.list.is_empty())
    }

    pub fn swallowed(&self) -> impl Iterator<Item = Setting<'_>> {
        self.swallowed.iter().map(Entry::setting)
    }

    fn read_config(&mut self, files: &mut Files, config: &str) {
        if config.contains("://") {
            return files.complain("--config", "a configuration at a URL is not read");
        }
        let directory = PathBuf::from(format!("{config}.d"));
        let is_yaml = |name: &String| {
            [".yaml", ".yml"].iter().any(|end| name.to_ascii_lowercase().ends_with(end))
        };
        let drop_ins = files.list(&directory).into_iter().filter(is_yaml);
        for file in [config.into()].into_iter().chain(drop_ins.map(|name| directory.join(name))) {
            self.has_file |= files.exists(&file);
            for (key, Values(values)) in files.yaml::<Pairs>(&file).unwrap_or_default().0 {
                let name = long_name(key.trim_end_matches('+'));
                if !key.ends_with('+') {
                    self.entries.retain(|entry| entry.key != name);
                }
                self.entries.extend(values.iter().map(|value| Entry::new(name, value, &file)));
            }
        }
    }
}

/// Such as `K3S_URL`.
pub fn variable_name(program: &str, suffix: &str) -> String {
    format!("{}_{suffix}", program.to_uppercase())
}

fn flag_entries(words: &[impl AsRef<str>], file: &Path) -> Vec<Entry> {
    flags::parse(words).iter().map(|(key, value)| Entry::new(long_name(key), value, file)).collect()
}

fn long_name(key: &str) -> &str {
    match key {
        "c" => "config",
        "d" => "data-dir",
        "i" => "node-ip",
        "s" => "server",
        long => long,
    }
}

impl Entry {
    fn new(key: &str, value: &str, file: &Path) -> Self {
        Self { key: key.into(), value: value.into(), file: file.into() }
    }

    fn setting(&self) -> Setting<'_> {
        Setting { key: &self.key, list: &self.value, file: &self.file }
    }
}

impl<'de> Deserialize<'de> for Pairs {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Pairs {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("keys and values")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(pair) = map.next_entry()? {
            self.0.push(pair);
        }
        Ok(self)
    }
}
