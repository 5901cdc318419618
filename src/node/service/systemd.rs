//! Units, drop-ins and environment files, as systemd.unit(5), systemd.service(5) and
//! systemd.exec(5) describe them.

use std::collections::BTreeMap;
use std::mem;
use std::path::{Path, PathBuf};

use super::definition::{Misread, Service};
use super::syntax::{self, Assignment, expand_specifiers, words};
use crate::node::files::Files;
use crate::node::variables::{Variable, Variables, assignment, is_variable_name};

/// systemd's directories, the one whose files win first. Units are in `system` below each.
const HOMES: [&str; 5] =
    ["/etc/systemd", "/run/systemd", "/usr/local/lib/systemd", "/usr/lib/systemd", "/lib/systemd"];

/// The `[Service]` settings so far, each with the file that gave it.
#[derive(Default)]
struct Unit {
    environment: Environment,
    environment_files: Vec<String>,
    unset: Vec<String>,
    exec_start: Option<(String, PathBuf)>,
}

#[derive(Clone, Default)]
struct Environment {
    variables: Variables,
    misread: BTreeMap<String, Misread>,
}

pub fn services(files: &mut Files, wanted: &dyn Fn(&str) -> bool) -> Vec<Service> {
    let mut definitions = BTreeMap::new();
    for directory in HOMES.map(|home| Path::new(home).join("system")) {
        for entry in files.list(&directory) {
            if let Some(name) = entry.strip_suffix(".service").filter(|name| wanted(name)) {
                definitions.entry(name.to_owned()).or_insert_with(|| directory.join(&entry));
            }
        }
    }
    definitions.into_iter().filter_map(|(name, path)| service(files, name, path)).collect()
}

fn service(files: &mut Files, name: String, definition: PathBuf) -> Option<Service> {
    let text = files.text(&definition).filter(|text| !text.is_empty())?;
    let mut unit = Unit { environment: default_environment(files), ..Unit::default() };
    let defaults = unit.environment.clone();
    unit.read(&name, &text, &definition, &defaults);
    for path in drop_ins(files, &drop_in_directories(&name)) {
        unit.read(&name, &files.text(&path).unwrap_or_default(), &path, &defaults);
    }

    let Environment { variables: mut environment, mut misread } = unit.environment;
    for pattern in &unit.environment_files {
        for path in glob(files, Path::new(pattern.trim_start_matches('-'))) {
            let text = files.text(&path).unwrap_or_default();
            for (name, value) in environment_file(&text) {
                misread.remove(&name);
                environment.insert(name, Variable::new(value, &path));
            }
        }
    }
    environment.retain(|name, variable| {
        let pair = Some((name.as_str(), variable.value.as_str()));
        !unit.unset.iter().any(|word| word == name || assignment(word) == pair)
    });

    let (line, command_file) = unit.exec_start.unwrap_or((String::new(), definition.clone()));
    let command = command(&line, &environment);
    let enabled = is_enabled(files, &name);
    let inner = Vec::new();
    Some(Service { name, definition, enabled, command, inner, command_file, environment, misread })
}

impl Unit {
    /// Adds the settings of one file. An empty value resets its list, as it does in systemd.
    fn read(&mut self, name: &str, text: &str, file: &Path, defaults: &Environment) {
        for (key, written) in settings(text, "[Service]") {
            let (value, _) = expand_specifiers(&written, name);
            match (key.as_str(), value.is_empty()) {
                ("Environment", true) => self.environment.clone_from(defaults),
                ("Environment", false) => self.environment.assign(&written, name, file),
                ("EnvironmentFile", true) => self.environment_files.clear(),
                ("EnvironmentFile", false) => self.environment_files.push(value),
                ("UnsetEnvironment", true) => self.unset.clear(),
                ("UnsetEnvironment", false) => self.unset.extend(words(&value)),
                ("ExecStart", true) => self.exec_start = None,
                ("ExecStart", false) => self.exec_start = Some((value, file.into())),
                _ => {}
            }
        }
    }
}

impl Environment {
    fn assign(&mut self, line: &str, unit: &str, file: &Path) {
        for Assignment { name, value, misreading } in syntax::assignments(line, unit) {
            match misreading {
                Some(why) => self.misread.insert(name.clone(), Misread { why, file: file.into() }),
                None => self.misread.remove(&name),
            };
            self.variables.extend(value.map(|value| (name, Variable::new(value, file))));
        }
    }
}

/// The `DefaultEnvironment=` of `system.conf` and its drop-ins, which every service starts from.
fn default_environment(files: &mut Files) -> Environment {
    let mut main = HOMES.iter().map(|home| Path::new(home).join("system.conf"));
    let main = main.find(|path| files.exists(path));
    let directories = HOMES.map(|home| Path::new(home).join("system.conf.d"));
    let mut environment = Environment::default();
    for path in main.into_iter().chain(drop_ins(files, &directories)) {
        for (key, value) in settings(&files.text(&path).unwrap_or_default(), "[Manager]") {
            match key.as_str() {
                "DefaultEnvironment" if value.is_empty() => environment = Environment::default(),
                "DefaultEnvironment" => environment.assign(&value, "", &path),
                _ => {}
            }
        }
    }
    environment
}

/// For the service `a-b` these are `a-b.service.d` and `a-.service.d` in each of systemd's
/// directories, and then every `service.d`.
fn drop_in_directories(name: &str) -> Vec<PathBuf> {
    let prefixes = name.rmatch_indices('-').map(|(at, _)| &name[..=at]);
    let stems: Vec<_> = std::iter::once(name).chain(prefixes).collect();
    let own = HOMES
        .iter()
        .flat_map(|home| stems.iter().map(move |stem| format!("{home}/system/{stem}.service.d")));
    own.chain(HOMES.map(|home| format!("{home}/system/service.d"))).map(PathBuf::from).collect()
}

/// The drop-ins in name order, whichever directory holds them. Of two files with one name, the one
/// in the earlier directory wins.
fn drop_ins(files: &mut Files, directories: &[PathBuf]) -> Vec<PathBuf> {
    let mut found = BTreeMap::new();
    for directory in directories {
        for name in files.list(directory) {
            if name.ends_with(".conf") && !name.starts_with('.') {
                found.entry(name).or_insert_with_key(|name| directory.join(name));
            }
        }
    }
    found.into_values().collect()
}

fn is_enabled(files: &mut Files, name: &str) -> bool {
    let (directory, unit) = (Path::new("/etc/systemd/system"), format!("{name}.service"));
    let mut wants = files.list(directory).into_iter().filter(|entry| entry.ends_with(".wants"));
    wants.any(|entry| files.list(directory.join(entry)).contains(&unit))
}

/// Expands one `*` in the last component.
fn glob(files: &mut Files, pattern: &Path) -> Vec<PathBuf> {
    let wildcard = pattern.file_name().and_then(|name| name.to_str()?.split_once('*'));
    let Some((directory, (start, end))) = pattern.parent().zip(wildcard) else {
        return vec![pattern.into()];
    };
    let matches = |name: &String| name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end));
    files.list(directory).into_iter().filter(matches).map(|name| directory.join(name)).collect()
}

/// The keys and values of one section, with continued lines joined.
fn settings(text: &str, wanted: &str) -> Vec<(String, String)> {
    let (mut found, mut joined, mut inside) = (Vec::new(), String::new(), false);
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])).chain([""]) {
        joined.push_str(line);
        if (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
            joined.replace_range(joined.len() - 1.., " ");
            continue;
        }
        let line = mem::take(&mut joined);
        if line.trim_start().starts_with('[') {
            inside = line.trim() == wanted;
        } else if let Some((key, value)) = line.split_once('=').filter(|_| inside) {
            found.push((key.trim().to_owned(), value.trim().to_owned()));
        }
    }
    found
}

/// `$NAME` as a word of its own is split into words; `${NAME}` stays within its word.
fn command(line: &str, environment: &Variables) -> Vec<String> {
    let value = |name: &str| environment.get(name).map_or("", |variable| &variable.value);
    let within = |part: &str| {
        let mut pieces = part.split("${");
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(first, |text, piece| match piece.split_once('}') {
            Some((name, rest)) => text + value(name) + rest,
            None => text + "${" + piece,
        })
    };
    let expand = |word: String| match word.strip_prefix('$').filter(|it| is_variable_name(it)) {
        Some(name) => words(value(name)),
        None => vec![word.split("$$").map(within).collect::<Vec<_>>().join("$")],
    };
    let line = line.trim_start_matches(['-', '@', '+', '!', ':']);
    words(line).into_iter().flat_map(expand).collect()
}

/// Reads an `EnvironmentFile=`, which is no shell script: nothing is expanded, `export` voids its
/// line, and a quote counts only at the start of a value or after another quoted part.
fn environment_file(text: &str) -> Vec<(String, String)> {
    let (mut variables, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
        rest = match line.split_once('=').filter(|_| !line.starts_with(['#', ';'])) {
            Some((name, _)) => {
                let (value, after) = environment_value(&rest[name.len() + 1..]);
                if is_variable_name(name.trim_end()) {
                    variables.push((name.trim_end().to_owned(), value));
                }
                after
            }
            None => after,
        }
        .trim_start();
    }
    variables
}

/// Gives the value at the start of `text`, and the text after it.
fn environment_value(text: &str) -> (String, &str) {
    let (mut value, mut quote, mut bare) = (String::new(), None, false);
    // Unquoted white space at the end is not part of the value.
    let mut length = 0;
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match (c, quote) {
            ('\n', None) => break,
            ('"' | '\'', None) if !bare => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            ('\\', None | Some('"')) => match chars.next() {
                Some('\n') | None => {}
                Some(c) if quote.is_none() || "\"\\`$".contains(c) => value.push(c),
                Some(c) => value.extend(['\\', c]),
            },
            (' ' | '\t', None) => {
                value.extend(bare.then_some(c));
                continue;
            }
            _ => {
                bare |= quote.is_none();
                value.push(c);
            }
        }
        length = value.len();
    }
    value.truncate(length);
    (value, chars.as_str())
}
