//! `headers` under `[[upstream]]`: fields to add to each request, or to replace in it.

use http::{HeaderName, HeaderValue};
use serde::{Serialize, Serializer};

use super::error::Error;
use super::tree::{Shape, Value};

/// These frame a request, say where it goes or show a loop.
const RESERVED: [&str; 7] =
    ["connection", "content-length", "expect", "host", "transfer-encoding", "upgrade", "via"];

/// The values count as secrets, as one may be a token.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers(pub Vec<Header>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// The name in the user's own case, which some proxies insist on.
    pub typed: String,
    pub name: HeaderName,
    pub value: HeaderValue,
}

impl Headers {
    /// Reads a table of names and values, or lines such as `User-Agent: x`, as cntlm has them.
    pub fn read(value: Value) -> Result<Self, Error> {
        let line = |text: &str| {
            let (name, value) = text.split_once(':').ok_or("write each as `Name: value`")?;
            Header::new(name, value)
        };
        let headers: Result<_, _> = match &value.shape {
            Shape::Table(table) => (table.entries())
                .map(|(name, value)| value.parse("headers", |text| Header::new(name, text)))
                .collect(),
            Shape::Text(lines) => (lines.lines())
                .map(|text| Value { shape: Shape::Text(text.into()), place: value.place.clone() })
                .map(|item| item.parse("headers", line))
                .collect(),
            _ => value.items().iter().map(|item| item.parse("headers", line)).collect(),
        };
        headers.map(Self)
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.0.iter().any(|header| header.typed.as_bytes().eq_ignore_ascii_case(name))
    }
}

impl Header {
    fn new(typed: &str, value: &str) -> Result<Self, String> {
        let typed = typed.trim().to_owned();
        let name: HeaderName = typed.parse().map_err(|_| "a name is one word, with no colon")?;
        if RESERVED.contains(&name.as_str()) {
            return Err(format!("firsthop has to write `{typed}` itself"));
        }
        let mut value: HeaderValue = value.trim().parse().map_err(|_| "a value is one line")?;
        value.set_sensitive(true);
        Ok(Self { typed, name, value })
    }
}

impl Serialize for Headers {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.0.iter().map(|header| (&header.typed, "<hidden>")))
    }
}
