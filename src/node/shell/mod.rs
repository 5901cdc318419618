//! Works out which variables a shell script would set, without running anything.
//!
//! It follows assignments, sourced files and calls of the script's own functions. It cannot test a
//! condition, so it takes every branch, which suits the usual `if [ -f FILE ]; then . FILE; fi`.

mod lexer;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use self::lexer::{Lexer, is_redirection};
use super::files::Files;
use super::variables::{Variable, Variables, assignment};

/// The most files and functions that one shell enters. This ends one that refers to itself.
const MAX_ENTERED: usize = 32;

#[derive(Default)]
pub struct Shell {
    pub variables: Variables,
    /// What stands in for a command's output, or for a variable that the script has not set.
    unknown: &'static str,
    exported: BTreeSet<String>,
    exports_all: bool,
    functions: BTreeMap<String, String>,
    entered: usize,
}

impl Shell {
    pub fn inheriting(variables: Variables) -> Self {
        Self { exported: variables.keys().cloned().collect(), variables, ..Self::default() }
    }

    /// A shell that puts `mark` wherever a value is unknown. Any other puts nothing there.
    pub fn marking_unknown(mark: &'static str) -> Self {
        Self { unknown: mark, ..Self::default() }
    }

    pub fn source(&mut self, files: &mut Files, path: &Path) {
        if let Some(text) = files.text(path) {
            self.enter(files, &text, path);
        }
    }

    /// Follows `text`, which stands in the file at `path`, and gives the commands that it would run.
    pub fn run(&mut self, files: &mut Files, text: &str, path: &Path) -> Vec<Vec<String>> {
        let (mut lexer, mut commands) = (Lexer::new(text, self.unknown), Vec::new());
        // A function's name may stand on the line before its `{`.
        let mut function = None;
        while let Some(words) = lexer.command(&self.variables) {
            let words = words.iter().map(String::as_str).filter(|word| !is_redirection(word));
            let words: Vec<_> = words.skip_while(|it| ["then", "else"].contains(it)).collect();
            function = function_name(&words).map(String::from).or(function);
            match &words[..] {
                [.., "{"] => {
                    // A block that is no function is simply followed.
                    let defined = function.take().map(|name| (name, lexer.block().into()));
                    self.functions.extend(defined);
                }
                ["}", ..] => {}
                ["." | "source" | "sourcex", .., file] => {
                    if self.unknown.is_empty() || !file.contains(self.unknown) {
                        self.source(files, Path::new(file));
                    }
                }
                ["set", "-a"] | ["set", "-o", "allexport"] => self.exports_all = true,
                ["set", "+a"] | ["set", "+o", "allexport"] => self.exports_all = false,
                ["unset", names @ ..] => self.variables.retain(|name, _| !names.contains(&&**name)),
                ["export", words @ ..] => words.iter().for_each(|it| self.assign(it, path, true)),
                words if words.iter().all(|word| assignment(word).is_some()) => {
                    words.iter().for_each(|word| self.assign(word, path, self.exports_all));
                }
                words => match words.first().and_then(|name| self.functions.get(*name)).cloned() {
                    Some(body) => commands.extend(self.enter(files, &body, path)),
                    None => commands.push(words.iter().map(|&word| word.into()).collect()),
                },
            }
        }
        commands
    }

    /// The variables that a program started by this shell would get.
    pub fn into_exported(mut self) -> Variables {
        self.variables.retain(|name, _| self.exported.contains(name));
        self.variables
    }

    /// The words of one command line, as `eval` would split it.
    pub fn words(&self, line: &str) -> Vec<String> {
        let words = Lexer::new(line, self.unknown).command(&self.variables).into_iter().flatten();
        words.filter(|word| !is_redirection(word)).collect()
    }

    fn enter(&mut self, files: &mut Files, text: &str, path: &Path) -> Vec<Vec<String>> {
        self.entered += 1;
        if self.entered <= MAX_ENTERED { self.run(files, text, path) } else { Vec::new() }
    }

    fn assign(&mut self, word: &str, file: &Path, export: bool) {
        let pair = assignment(word);
        self.variables.extend(pair.map(|(name, value)| (name.into(), Variable::new(value, file))));
        if export {
            self.exported.insert(pair.map_or(word, |(name, _)| name).into());
        }
    }
}

/// The name in `function name`, `name ()` or `name()`.
fn function_name<'a>(words: &[&'a str]) -> Option<&'a str> {
    match *words {
        ["function", name, ..] | [name, "()", ..] => Some(name.trim_end_matches("()")),
        [head, ..] if assignment(head).is_none() => head.strip_suffix("()"),
        _ => None,
    }
}
