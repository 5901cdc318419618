//! What a service would be started with, worked out from its manager's files.

mod interpreter;
mod openrc;
mod shell;
mod systemd;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::mem;
use std::path::{Path, PathBuf};

use self::interpreter::Shell;
use super::files::Files;

/// It has no `Debug`: both the command line and the environment may hold secrets.
pub struct Service {
    /// Without `.service`.
    pub name: String,
    /// The unit file or the init script.
    pub definition: PathBuf,
    /// Whether it starts at boot.
    pub enabled: bool,
    /// The program and its arguments, after quoting and expansion.
    pub command: Vec<String>,
    /// The commands of the script, where `command` is the likes of `sh -c SCRIPT`.
    pub inner: Vec<Vec<String>>,
    /// The file that gave `command`: the definition, a drop-in or a file that the script reads.
    pub command_file: PathBuf,
    pub environment: Environment,
}

/// The variables that win, by the manager's precedence.
pub type Environment = BTreeMap<String, Variable>;

#[derive(Clone)]
pub struct Variable {
    pub value: String,
    pub file: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manager {
    Systemd,
    OpenRc,
}

impl Manager {
    pub const ALL: [Self; 2] = [Self::Systemd, Self::OpenRc];

    /// The installed services whose names are `wanted`, in name order. Masked ones do not count.
    pub fn services(self, files: &mut Files, wanted: impl Fn(&str) -> bool) -> Vec<Service> {
        let mut services = match self {
            Self::Systemd => systemd::services(files, &wanted),
            Self::OpenRc => openrc::services(files, &wanted),
        };
        services.iter_mut().for_each(|service| service.enter_shell(files));
        services
    }
}

impl Service {
    /// A variable that is set and not empty.
    pub fn variable(&self, name: &str) -> Option<&Variable> {
        self.environment.get(name).filter(|variable| !variable.value.is_empty())
    }

    fn enter_shell(&mut self, files: &mut Files) {
        let is_shell =
            |word| ["sh", "ash", "bash", "dash"].iter().any(|it| Path::new(word).ends_with(it));
        let is_c =
            |word: &str| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
        let words = self.command.iter().skip_while(|&word| !is_shell(word));
        if let Some(script) = words.skip_while(|word| !is_c(word)).find(|it| !it.starts_with('-')) {
            let mut shell = Shell::inheriting(mem::take(&mut self.environment));
            self.inner = shell.run(files, script, &self.command_file);
            self.environment = shell.into_environment();
        }
    }
}

impl Variable {
    fn new(value: impl Into<String>, file: &Path) -> Self {
        Self { value: value.into(), file: file.into() }
    }
}

/// Splits `NAME=value`, if `NAME` can name a variable.
fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| is_variable_name(name))
}

fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(is_name_character)
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}
