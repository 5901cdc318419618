//! Follows a script's assignments and the files that it sources. Nothing is run.

use std::collections::BTreeSet;
use std::path::Path;

use super::shell::{Script, is_redirection};
use super::{Environment, Variable, assignment};
use crate::node::files::Files;

/// Ends a file that sources itself.
const MAX_FILES: usize = 32;

#[derive(Default)]
pub struct Shell {
    pub variables: Environment,
    exported: BTreeSet<String>,
    exports_all: bool,
    files_read: usize,
}

impl Shell {
    pub fn inheriting(variables: Environment) -> Self {
        Self { exported: variables.keys().cloned().collect(), variables, ..Self::default() }
    }

    pub fn source(&mut self, files: &mut Files, path: &Path) {
        self.files_read += 1;
        if let Some(text) = files.text(path).filter(|_| self.files_read <= MAX_FILES) {
            self.run(files, &text, path);
        }
    }

    /// Takes every branch, as suits `if [ -f FILE ]; then . FILE; fi`, and enters no function.
    /// Gives the commands that it leaves undone.
    pub fn run(&mut self, files: &mut Files, text: &str, path: &Path) -> Vec<Vec<String>> {
        let mut commands = Vec::new();
        let (mut script, mut depth) = (Script::new(text), 0_usize);
        while let Some(words) = script.command(&self.variables) {
            let words: Vec<_> = words.iter().map(String::as_str).collect();
            match words.strip_prefix(&["then"]).unwrap_or(&words) {
                words if words.iter().any(|word| opens_block(word)) => depth += 1,
                ["}", ..] => depth = depth.saturating_sub(1),
                _ if depth > 0 => {}
                ["." | "source" | "sourcex", .., file] => self.source(files, Path::new(file)),
                ["set", "-a"] | ["set", "-o", "allexport"] => self.exports_all = true,
                ["set", "+a"] | ["set", "+o", "allexport"] => self.exports_all = false,
                ["unset", names @ ..] => self.variables.retain(|name, _| !names.contains(&&**name)),
                ["export", words @ ..] => words.iter().for_each(|it| self.assign(it, path, true)),
                words if words.iter().all(|word| assignment(word).is_some()) => {
                    words.iter().for_each(|word| self.assign(word, path, self.exports_all));
                }
                words => {
                    let words = words.iter().filter(|word| !is_redirection(word));
                    commands.push(words.map(|&word| word.to_owned()).collect());
                }
            }
        }
        commands
    }

    pub fn into_environment(mut self) -> Environment {
        self.variables.retain(|name, _| self.exported.contains(name));
        self.variables
    }

    fn assign(&mut self, word: &str, file: &Path, export: bool) {
        let pair = assignment(word);
        self.variables.extend(pair.map(|(name, value)| (name.into(), Variable::new(value, file))));
        if export {
            self.exported.insert(pair.map_or(word, |(name, _)| name).into());
        }
    }
}

/// `{` or `name(){`, but not a value that happens to end so.
fn opens_block(word: &str) -> bool {
    word == "{" || (word.ends_with("(){") && assignment(word).is_none())
}
