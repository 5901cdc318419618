//! The marks by which a response shows that a proxy has written it, and not the server.

use http::{HeaderMap, StatusCode};

pub fn has_proxys_mark(status: StatusCode, fields: &HeaderMap) -> bool {
    let is_signed = || ["squid", "zscaler"].iter().any(|product| says(fields, "server", product));
    fields.contains_key("x-squid-error")
        || says(fields, "proxy-status", "error=")
        || matches!(status.as_u16(), 407 | 511)
        || (!status.is_success() && is_signed())
}

/// Whether a field called `name` holds `word` in any case. Give `word` in lower case.
pub fn says(fields: &HeaderMap, name: &str, word: &str) -> bool {
    let mut values = fields.get_all(name).iter();
    values.any(|it| String::from_utf8_lossy(it.as_bytes()).to_lowercase().contains(word))
}
