//! Splits a shell script into commands and words, with quotes removed and variables expanded.

use std::str::Chars;

use crate::node::variables::{Variables, assignment, is_name_character};

/// This bounds the memory that a script can take by doubling a variable on each line.
const MAX_WORD: usize = 1 << 20;
/// This bounds the stack that `${a:-${b:-...}}` can take.
const MAX_NESTING: usize = 4;

pub struct Lexer<'a> {
    chars: Chars<'a>,
    /// What stands in for a command's output, or for a variable that the script has not set.
    unknown: &'a str,
    nesting: usize,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str, unknown: &'a str) -> Self {
        Self { chars: text.chars(), unknown, nesting: 0 }
    }

    /// The words of the next simple command. A `{` that opens a block is the last word of its own
    /// command, so that the block starts with a new one.
    pub fn command(&mut self, variables: &Variables) -> Option<Vec<String>> {
        self.peek()?;
        let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
        while let Some(c) = self.chars.next() {
            match (c, quote) {
                _ if quote == Some(c) => quote = None,
                (_, Some('\'')) => word.get_or_insert_default().push(c),
                ('\\', _) => match self.chars.next() {
                    Some('\n') | None => {}
                    Some(c) if quote.is_none() || "\"\\`$".contains(c) => {
                        word.get_or_insert_default().push(c);
                    }
                    Some(c) => word.get_or_insert_default().extend(['\\', c]),
                },
                ('$', _) => {
                    let (start, value) = (word.get_or_insert_default(), self.expansion(variables));
                    if start.len() + value.len() > MAX_WORD {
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
                    word.get_or_insert_default().push_str(self.unknown);
                    self.chars.find(|&c| c == '`');
                }
                (_, Some(_)) => word.get_or_insert_default().push(c),
                ('"' | '\'', None) => (quote, _) = (Some(c), word.get_or_insert_default()),
                ('#', None) if word.is_none() => while self.next_if(|c| c != '\n').is_some() {},
                ('{', None)
                    if word.as_ref().is_none_or(|head| head.ends_with("()"))
                        && self.peek().is_some_and(char::is_whitespace) =>
                {
                    words.extend(word.replace("{".into()));
                    break;
                }
                ('\n' | ';' | '&' | '|', None) => break,
                (' ' | '\t', None) => words.extend(word.take()),
                _ => word.get_or_insert_default().push(c),
            }
        }
        words.extend(word);
        Some(words)
    }

    /// Skips the block whose `{` has just been read, and gives its text.
    pub fn block(&mut self) -> &'a str {
        let (start, mut depth) = (self.chars.as_str(), 1_usize);
        while depth > 0
            && let Some(words) = self.command(&Variables::new())
        {
            depth += usize::from(words.last().is_some_and(|word| word == "{"));
            depth -= usize::from(words.first().is_some_and(|word| word == "}"));
        }
        &start[..start.len() - self.chars.as_str().len()]
    }

    /// The value of what follows a `$`.
    fn expansion(&mut self, variables: &Variables) -> String {
        let unknown = self.unknown;
        if self.next_if(|c| c == '(').is_some() {
            self.enclosed('(', ')');
            return unknown.into();
        }
        let inside = match self.next_if(|c| c == '{') {
            Some(_) => self.enclosed('{', '}'),
            None if self.peek().is_some_and(is_name_character) => {
                std::iter::from_fn(|| self.next_if(is_name_character)).collect()
            }
            None => return "$".into(),
        };
        let (name, operation) =
            inside.split_at(inside.find(|c| !is_name_character(c)).unwrap_or(inside.len()));
        let value = variables.get(name).map(|variable| variable.value.as_str());
        let is_empty = value.is_none_or(str::is_empty);
        match (operation.trim_start_matches(':').split_at_checked(1), is_empty) {
            (Some(("-" | "=", word)), true) | (Some(("+", word)), false) => {
                self.nested(word, variables)
            }
            (Some(("+", _)), true) => String::new(),
            _ => value.unwrap_or(unknown).into(),
        }
    }

    /// Expands the `word` of `${name:-word}` or `${name:+word}`.
    fn nested(&self, word: &str, variables: &Variables) -> String {
        if self.nesting == MAX_NESTING {
            return self.unknown.into();
        }
        let quoted = format!("\"{}\"", word.replace(['"', '\''], ""));
        let mut lexer = Lexer { nesting: self.nesting + 1, ..Lexer::new(&quoted, self.unknown) };
        lexer.command(variables).unwrap_or_default().concat()
    }

    fn enclosed(&mut self, open: char, close: char) -> String {
        let mut depth = 1;
        let within = |&c: &char| {
            depth += i32::from(c == open) - i32::from(c == close);
            depth > 0
        };
        self.chars.by_ref().take_while(within).collect()
    }

    fn peek(&self) -> Option<char> {
        self.chars.clone().next()
    }

    fn next_if(&mut self, wanted: impl Fn(char) -> bool) -> Option<char> {
        self.peek().filter(|&c| wanted(c)).and_then(|_| self.chars.next())
    }
}

pub fn is_redirection(word: &str) -> bool {
    word.trim_start_matches(['1', '2']).starts_with('>')
}
