//! journald's native protocol, which gives a line its priority and makes its fields searchable.

use std::fmt::{self, Write as _};
use std::io::{self, Write as _};

use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use super::format;
use crate::config::LogFormat;
use crate::sys::journal::Journal;

const MESSAGE: &str = "MESSAGE=";

/// Sends what [`entry`] made. It blocks while journald is behind.
pub fn write(journal: &Journal, entries: &str) {
    for entry in entries.split_inclusive("\n\n") {
        let sent = journal.send(entry.strip_suffix('\n').unwrap_or(entry));
        // The entry may be too large, or the socket out of reach, as in a container. Standard
        // error still leads to the journal then, so the message goes there without its fields.
        if let (Err(_), Some(line)) = (sent, entry.split_inclusive('\n').next()) {
            _ = io::stderr().write_all(line.trim_start_matches(MESSAGE).as_bytes());
        }
    }
}

/// One line for each field, the message first, and then an empty one.
pub fn entry(event: &Event<'_>, format: LogFormat) -> String {
    let priority = match *event.metadata().level() {
        Level::ERROR => 3,
        Level::WARN => 4,
        Level::INFO => 6,
        _ => 7,
    };
    let message = match format {
        LogFormat::Text => format::unstamped(event),
        LogFormat::Json => format::line(event, format),
    };
    let mut entry = Entry(String::with_capacity(768));
    _ = write!(entry.0, "{MESSAGE}{message}PRIORITY={priority}\nSYSLOG_IDENTIFIER=firsthop\n");
    event.record(&mut entry);
    entry.0 + "\n"
}

struct Entry(String);

impl Visit for Entry {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if field.name() != "message" {
            self.0.push_str("FIRSTHOP_");
            self.0.extend(field.name().chars().map(|c| c.to_ascii_uppercase()));
            _ = write!(self, "={value:?}");
            self.0.push('\n');
        }
    }
}

/// A value cannot end its line, and so cannot forge a field.
impl fmt::Write for Entry {
    fn write_str(&mut self, value: &str) -> fmt::Result {
        format::push_escaped(&mut self.0, value);
        Ok(())
    }
}
