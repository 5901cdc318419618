//! As much of the shell's syntax as init scripts use to set variables. Nothing is run.

use std::iter::Peekable;
use std::str::Chars;

use super::{Environment, assignment, is_name_character};

/// Bounds what a script that doubles a variable on each line can make.
const LONGEST_WORD: usize = 1 << 20;

pub struct Script<'a>(Peekable<Chars<'a>>);

impl<'a> Script<'a> {
    pub fn new(text: &'a str) -> Self {
        Self(text.chars().peekable())
    }

    /// The words of the next simple command, with `variables` expanded.
    pub fn command(&mut self, variables: &Environment) -> Option<Vec<String>> {
        self.0.peek()?;
        let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
        while let Some(c) = self.0.next() {
            match (c, quote) {
                _ if quote == Some(c) => quote = None,
                (_, Some('\'')) => word.get_or_insert_default().push(c),
                ('\\', _) => match self.0.next() {
                    Some('\n') | None => {}
                    Some(c) if quote.is_none() || "\"\\`$".contains(c) => {
                        word.get_or_insert_default().push(c);
                    }
                    Some(c) => word.get_or_insert_default().extend(['\\', c]),
                },
                ('$', _) => {
                    let (start, value) = (word.get_or_insert_default(), self.expansion(variables));
                    if start.len() + value.len() > LONGEST_WORD {
                        continue;
                    }
                    let splits = quote.is_none() && assignment(start).is_none();
                    let mut fields = value.split(|c: char| splits && c.is_ascii_whitespace());
                    start.extend(fields.next());
                    for field in fields {
                        words.extend(word.replace(field.into()).filter(|it| !it.is_empty()));
                    }
                }
                ('`', _) => {
                    word.get_or_insert_default();
                    self.0.find(|&c| c == '`');
                }
                (_, Some(_)) => word.get_or_insert_default().push(c),
                ('"' | '\'', None) => (quote, _) = (Some(c), word.get_or_insert_default()),
                ('#', None) if word.is_none() => while self.0.next_if(|&c| c != '\n').is_some() {},
                ('\n' | ';' | '&' | '|', None) => break,
                (' ' | '\t', None) => words.extend(word.take()),
                _ => word.get_or_insert_default().push(c),
            }
        }
        words.extend(word);
        Some(words)
    }

    /// What follows a `$`. A command's output is taken to be empty.
    fn expansion(&mut self, variables: &Environment) -> String {
        let value = |name: &str| variables.get(name).map(|it| it.value.clone()).unwrap_or_default();
        if self.0.next_if_eq(&'(').is_some() {
            self.enclosed('(', ')');
            return String::new();
        }
        if self.0.next_if_eq(&'{').is_none() {
            let name: String =
                std::iter::from_fn(|| self.0.next_if(|&c| is_name_character(c))).collect();
            return if name.is_empty() { "$".into() } else { value(&name) };
        }
        let inside = self.enclosed('{', '}');
        let end = inside.find(|c| !is_name_character(c)).unwrap_or(inside.len());
        let (value, operation) = (value(&inside[..end]), inside[end..].trim_start_matches(':'));
        match operation.strip_prefix(['-', '=']).filter(|_| value.is_empty()) {
            // A default that is itself an expansion is beyond this reader.
            Some(default) if !default.contains('$') => default.replace(['"', '\''], ""),
            _ => value,
        }
    }

    fn enclosed(&mut self, open: char, close: char) -> String {
        let mut depth = 1;
        let within = |&c: &char| {
            depth += i32::from(c == open) - i32::from(c == close);
            depth > 0
        };
        self.0.by_ref().take_while(within).collect()
    }
}

pub fn is_redirection(word: &str) -> bool {
    word.trim_start_matches(['1', '2']).starts_with('>')
}
