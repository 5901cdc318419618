//! A fault in the configuration, and where it stands.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

use super::keys;
use super::schema::Trait;
use crate::route::Origin;

/// Never holds or shows a secret.
#[derive(Clone)]
pub struct Error {
    message: String,
    place: Option<Place>,
}

/// Where a value was given.
#[derive(Clone)]
pub enum Place {
    File(Arc<SourceFile>, Range<usize>),
    /// A flag or an environment variable.
    Setting(Arc<str>),
}

/// A file's text, kept to point into.
pub struct SourceFile {
    pub path: Arc<Path>,
    pub text: String,
    line_starts: Vec<usize>,
}

impl Error {
    pub fn new(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), place: None }
    }

    /// The error for a terminal, with the line that it is about.
    pub fn render(&self) -> String {
        let Some(Place::File(source, span)) = &self.place else { return format!("error: {self}") };
        let number = source.line_of(span.start);
        let start = source.line_starts[number - 1];
        let line = source.text[start..].lines().next().unwrap_or_default();
        let (line, span) = masked(line, span.start - start..span.end - start, &self.message);
        let path = source.path.to_string_lossy();
        let snippet = Snippet::source(&line).line_start(number).path(&path);
        let snippet = snippet.annotation(AnnotationKind::Primary.span(span));
        Renderer::plain().render(&[Level::ERROR.primary_title(&self.message).element(snippet)])
    }
}

/// The line as it may be shown, and where `span` is in that.
///
/// A faulty line may hold a secret anywhere. It is shown whole only if its key is public and it has
/// no login in it. Otherwise only the key is shown, or the word that `message` quotes anyway.
fn masked(line: &str, span: Range<usize>, message: &str) -> (String, Range<usize>) {
    let code = line.split(" #").next().unwrap_or(line);
    let (key, value) = code.split_once('=').unwrap_or((code, ""));
    let bare = |c: char| c.is_ascii_alphanumeric() || "_-.[] \t".contains(c);
    let harmless = match key.trim() {
        key if key.starts_with('[') => key.chars().all(bare) && value.is_empty(),
        key => is_public(key) && !value.contains(['@', '=']),
    };
    if harmless && !line.contains('@') {
        let within = |at: usize| code.floor_char_boundary(at);
        (code.to_owned(), within(span.start)..within(span.end))
    } else if code.contains('=') && key.chars().all(bare) && !value.is_empty() {
        let hidden = format!("{key}= <hidden>");
        let span = if span.end <= key.len() { span } else { key.len() + 2..hidden.len() };
        (hidden, span)
    } else if let Some(word) =
        line.get(span.clone()).filter(|word| message.contains(&format!("`{word}`")))
    {
        (" ".repeat(span.start) + word, span)
    } else {
        ("<hidden>".to_owned(), 0..8)
    }
}

/// A line does not say which table it is in, so every key of that name has to be public.
fn is_public(leaf: &str) -> bool {
    let mut keys = keys::in_files().filter(|key| key.leaf() == leaf).peekable();
    keys.peek().is_some() && keys.all(|key| key.is(Trait::Public))
}

impl Place {
    pub fn error(&self, message: impl fmt::Display) -> Error {
        Error { message: message.to_string(), place: Some(self.clone()) }
    }

    pub fn origin(&self) -> Origin {
        match self {
            Self::File(source, span) => {
                Origin::File(source.path.clone(), source.line_of(span.start))
            }
            Self::Setting(name) => Origin::Setting(name.clone()),
        }
    }

    /// Maps spans of `text`, the value at this place, to places of their own.
    pub fn within(&self, text: &str) -> impl Fn(Range<usize>) -> Self + use<'_> {
        let offset = match self {
            // A string with escapes is not in the file letter for letter.
            Self::File(source, span) => {
                source.text[span.clone()].find(text).map(|at| span.start + at)
            }
            Self::Setting(_) => None,
        };
        move |part| match (self, offset) {
            (Self::File(source, _), Some(at)) => {
                Self::File(source.clone(), at + part.start..at + part.end)
            }
            _ => self.clone(),
        }
    }
}

impl SourceFile {
    pub fn new(path: &Path, text: String) -> Arc<Self> {
        let line_starts = [0].into_iter().chain(text.match_indices('\n').map(|(at, _)| at + 1));
        Arc::new(Self { path: path.into(), line_starts: line_starts.collect(), text })
    }

    fn line_of(&self, offset: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= offset)
    }
}

/// One line, for a log.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.place {
            write!(f, "{}: ", place.origin())?;
        }
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
