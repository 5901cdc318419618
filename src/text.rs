//! Text files as people save them.

use std::fs::File;
use std::io::{self, Read as _};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// Reads a text file of at most `limit` bytes. See [`decode`].
pub fn read(path: &Path, limit: usize) -> io::Result<String> {
    decode(&read_bytes(path, limit)?)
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

/// Decodes UTF-8 or UTF-16, with or without a byte order mark, and ends every line with `\n`.
pub fn decode(bytes: &[u8]) -> io::Result<String> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or(match bytes {
        [1..=255, 0, ..] => (UTF_16LE, 0),
        [0, 1..=255, ..] => (UTF_16BE, 0),
        _ => (UTF_8, 0),
    });
    let (text, damaged) = encoding.decode_without_bom_handling(&bytes[mark..]);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    match text.find(|c| c == '\0' || (damaged && c == char::REPLACEMENT_CHARACTER)) {
        None => Ok(text),
        Some(at) => {
            let line = text[..at].split('\n').count();
            let why =
                format!("line {line} is not {} text; save the file as UTF-8", encoding.name());
            Err(io::Error::new(io::ErrorKind::InvalidData, why))
        }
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
            assert_eq!(decode(saved).unwrap(), "é\nb");
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        assert!(decode(b"a\ncaf\xe9\n").unwrap_err().to_string().starts_with("line 2 "));
    }
}
