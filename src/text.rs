//! Text files as people save them, and text as a message quotes it.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read as _};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// Decoded text, in which every line ends with `\n`.
pub struct Text {
    /// Has U+FFFD in place of bytes that the encoding has no meaning for.
    pub lossy: String,
    encoding: &'static Encoding,
    is_damaged: bool,
}

/// Reads a text file of at most `limit` bytes, and refuses one that is damaged.
pub fn read(path: &Path, limit: usize) -> io::Result<String> {
    decode(&read_bytes(path, limit)?, None).intact()
}

/// Why [`read`] failed, for a file whose limit is the setting `key`.
pub fn unreadable(path: &Path, why: &io::Error, key: &str) -> String {
    let setting = match why.kind() {
        io::ErrorKind::FileTooLarge => format!(" ({key})"),
        _ => String::new(),
    };
    format!("cannot read {}: {why}{setting}", path.display())
}

/// Reads a file of at most `limit` bytes.
pub fn read_bytes(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take((limit as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        let why = format!("it is larger than the limit of {limit} bytes");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    Ok(bytes)
}

/// Decodes `bytes` as their byte order mark says. Without a mark they are UTF-16 if the first
/// character has a zero byte, and otherwise in `charset`, which is UTF-8 by default.
pub fn decode(bytes: &[u8], charset: Option<&'static Encoding>) -> Text {
    let unmarked = match bytes {
        [1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, ..] => UTF_16BE,
        _ => charset.unwrap_or(UTF_8),
    };
    let (text, encoding, is_damaged) = unmarked.decode(bytes);
    Text { lossy: text.replace("\r\n", "\n").replace('\r', "\n"), encoding, is_damaged }
}

impl Text {
    /// The text, unless any of it was lost. A password or a rule must never be read lossily.
    pub fn intact(self) -> io::Result<String> {
        let is_lost = |c| c == '\0' || (self.is_damaged && c == char::REPLACEMENT_CHARACTER);
        let Some(at) = self.lossy.find(is_lost) else { return Ok(self.lossy) };
        let (line, encoding) = (self.lossy[..at].split('\n').count(), self.encoding.name());
        let why = format!("line {line} is not {encoding} text; save the file as UTF-8");
        Err(io::Error::new(io::ErrorKind::InvalidData, why))
    }
}

/// The first few of `items`, and how many more there are.
pub fn listed(items: impl IntoIterator<Item: Display>) -> String {
    const MAX_SHOWN: usize = 10;
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(MAX_SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Escapes what could drive a terminal, for a message that quotes certificates, headers and files.
pub fn printable(text: impl Display) -> String {
    let mut out = String::new();
    for c in text.to_string().chars() {
        match c {
            ' '..='~' => out.push(c),
            _ if c.is_alphanumeric() => out.push(c),
            _ => out.extend(c.escape_default()),
        }
    }
    out
}

/// The start of a peer's text.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 120;
    match text.char_indices().nth(MAX_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let little: Vec<u8> = "é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = "\u{feff}é\nb".encode_utf16().flat_map(u16::to_be_bytes).collect();
        for saved in ["\u{feff}é\r\nb".as_bytes(), "é\rb".as_bytes(), &little, &big] {
            assert_eq!(decode(saved, None).intact().unwrap(), "é\nb");
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        let refused = decode(b"a\ncaf\xe9\n", None).intact().unwrap_err();
        assert!(refused.to_string().starts_with("line 2 "));
    }

    #[test]
    fn damage_stays_on_its_line() {
        let text = decode(b"\xef\xbb\xbf# B\xfcro\r\nA=\xc3\xbc\r\n", None);
        assert_eq!(text.lossy, "# B\u{fffd}ro\nA=ü\n");
    }
}
