//! The words of a unit's setting, with the quotes, escapes and specifiers of systemd.syntax(7) and
//! systemd.unit(5).

use std::fmt;

use crate::node::variables::{assignment, is_variable_name};

/// The specifiers that stand for something of the host's, such as its name or a directory.
const OF_HOST: &str = "aAbBcCdEfgGhHiIjJlLmMoPqrRsStTuUvVwWyY";

/// Why a variable does not get the value that was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misreading {
    /// systemd drops the rest of the line.
    Syntax,
    /// systemd drops the assignment.
    UnknownSpecifier,
    /// systemd drops the assignment.
    NotText,
    /// systemd puts something of the host's in its place.
    Specifier,
}

/// One word of an `Environment=`.
pub struct Assignment {
    pub name: String,
    /// This is `None` if systemd drops it.
    pub value: Option<String>,
    pub misreading: Option<Misreading>,
}

struct Word {
    bytes: Vec<u8>,
    /// Whether its quotes are closed and its escapes known.
    is_sound: bool,
}

/// Splits a setting into words, making the best of any fault.
pub fn words(line: &str) -> Vec<String> {
    split(line).iter().map(|word| String::from_utf8_lossy(&word.bytes).into_owned()).collect()
}

/// Reads an `Environment=` of the service `unit`. Escapes come first, and specifiers then.
pub fn assignments(line: &str, unit: &str) -> Vec<Assignment> {
    let (mut found, mut is_lost) = (Vec::new(), false);
    for Word { bytes, is_sound } in split(line) {
        let text = String::from_utf8_lossy(&bytes);
        is_lost |= !is_sound;
        if is_lost {
            // An open quote has swallowed the assignments after it too.
            let names =
                text.split_whitespace().filter_map(|it| it.trim_matches('"').split_once('='));
            found.extend(names.filter(|(name, _)| is_variable_name(name)).map(|(name, _)| {
                Assignment { name: name.into(), value: None, misreading: Some(Misreading::Syntax) }
            }));
            continue;
        }
        let (expanded, misreading) = expand_specifiers(&text, unit);
        let misreading =
            if str::from_utf8(&bytes).is_ok() { misreading } else { Some(Misreading::NotText) };
        let is_kept = matches!(misreading, None | Some(Misreading::Specifier));
        found.extend(assignment(&expanded).map(|(name, value)| Assignment {
            name: name.into(),
            value: is_kept.then(|| value.into()),
            misreading,
        }));
    }
    found
}

/// Specifiers that do not derive from the unit's name stay as they are.
pub fn expand_specifiers(text: &str, unit: &str) -> (String, Option<Misreading>) {
    let (mut expanded, mut misreading) = (String::new(), None);
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        if c != '%' {
            expanded.push(c);
            continue;
        }
        match chars.next() {
            Some('%') | None => expanded.push('%'),
            Some('N' | 'p') => expanded += unit,
            Some('n') => expanded.extend([unit, ".service"]),
            Some(other) => {
                expanded.extend(['%', other]);
                if OF_HOST.contains(other) {
                    misreading.get_or_insert(Misreading::Specifier);
                } else if other.is_ascii_alphanumeric() {
                    misreading = Some(Misreading::UnknownSpecifier);
                }
            }
        }
    }
    (expanded, misreading)
}

fn split(line: &str) -> Vec<Word> {
    let (mut words, mut rest) = (Vec::new(), line.as_bytes().trim_ascii_start());
    while !rest.is_empty() {
        let (mut word, mut quote) = (Word { bytes: Vec::new(), is_sound: true }, None);
        while let Some(&byte) = rest.split_off_first() {
            match (byte, quote) {
                (b'\\', _) => match unescape(rest) {
                    Some((bytes, after)) => {
                        word.bytes.extend(bytes);
                        rest = after;
                    }
                    None => {
                        word.is_sound = false;
                        word.bytes.extend(rest.split_off_first());
                    }
                },
                (b'"' | b'\'', None) => quote = Some(byte),
                _ if quote == Some(byte) => quote = None,
                (_, None) if byte.is_ascii_whitespace() => break,
                _ => word.bytes.push(byte),
            }
        }
        word.is_sound &= quote.is_none();
        words.push(word);
        rest = rest.trim_ascii_start();
    }
    words
}

/// What the escape at the start of `text` stands for, and the text after it. None may give a NUL.
fn unescape(text: &[u8]) -> Option<(Vec<u8>, &[u8])> {
    let (&kind, after) = text.split_first()?;
    let (digits, length, radix) = match kind {
        b'x' => (after, 2, 16),
        b'u' => (after, 4, 16),
        b'U' => (after, 8, 16),
        b'0'..=b'7' => (text, 3, 8),
        _ => {
            let at = b"abfnrtvs\\\"'".iter().position(|&known| known == kind)?;
            return Some((vec![b"\x07\x08\x0c\n\r\t\x0b \\\"'"[at]], after));
        }
    };
    let (digits, after) = digits.split_at_checked(length)?;
    let digit = |sum: u32, &it: &u8| Some(sum * radix + char::from(it).to_digit(radix)?);
    let number = digits.iter().try_fold(0, digit).filter(|&number| number != 0)?;
    let bytes = match length {
        ..4 => vec![number.try_into().ok()?],
        _ => char::from_u32(number)?.to_string().into_bytes(),
    };
    Some((bytes, after))
}

impl Misreading {
    /// How to write the line so that systemd reads what was meant.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::UnknownSpecifier | Self::Specifier => "write %% for each %",
            Self::Syntax | Self::NotText => "close each quote, and write \\\\ for each \\",
        }
    }
}

impl fmt::Display for Misreading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Syntax => "drops it, as its line has an open quote or a bad escape",
            Self::UnknownSpecifier => "drops it, as it has a % that starts no known specifier",
            Self::NotText => "drops it, as an escape in it gives no text",
            Self::Specifier => "takes a % in it for a specifier, and replaces that",
        })
    }
}
