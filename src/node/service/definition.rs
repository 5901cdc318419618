//! A service's command line and environment, whichever manager starts it.

use std::collections::BTreeMap;
use std::mem;
use std::path::{Path, PathBuf};

use super::syntax::Misreading;
use crate::node::files::Files;
use crate::node::shell::Shell;
use crate::node::variables::{Variable, Variables};

/// It has no `Debug`, as both the command line and the environment may hold secrets.
pub struct Service {
    /// The name without `.service`.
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
    /// The variables that win, by the manager's precedence.
    pub environment: Variables,
    /// The variables whose last assignment the manager does not read as it was written.
    pub misread: BTreeMap<String, Misread>,
}

#[derive(Clone)]
pub struct Misread {
    pub why: Misreading,
    pub file: PathBuf,
}

impl Service {
    /// A variable that is set and not empty.
    pub fn variable(&self, name: &str) -> Option<&Variable> {
        self.environment.get(name).filter(|variable| !variable.value.is_empty())
    }

    /// Every command line that it runs: those of its script, if it has one, and then its own.
    pub fn commands(&self) -> impl Iterator<Item = &Vec<String>> {
        self.inner.iter().chain([&self.command])
    }

    /// Follows the script of `sh -c SCRIPT`, which may set variables before it starts the program.
    pub(super) fn enter_shell(&mut self, files: &mut Files) {
        let is_shell =
            |word| ["sh", "ash", "bash", "dash"].iter().any(|it| Path::new(word).ends_with(it));
        let is_c =
            |word: &str| word.starts_with('-') && !word.starts_with("--") && word.contains('c');
        let words = self.command.iter().skip_while(|&word| !is_shell(word));
        if let Some(script) = words.skip_while(|word| !is_c(word)).find(|it| !it.starts_with('-')) {
            let mut shell = Shell::inheriting(mem::take(&mut self.environment));
            self.inner = shell.run(files, script, &self.command_file);
            self.environment = shell.into_exported();
        }
    }
}
