//! A pattern in which `*` stands for any text, dots included, and `?` for one character.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use wildcard::Wildcard;

use crate::target::{Host, Invalid, Name};

pub const WILDCARDS: [char; 2] = ['*', '?'];

/// It is in lower case, and has at least one wildcard.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Glob(Arc<str>);

impl Glob {
    pub fn matches(&self, host: &str) -> bool {
        Wildcard::new(self.0.as_bytes()).is_ok_and(|glob| glob.is_match(host.as_bytes()))
    }

    /// Whether it is written in numbers, as `10.*.3.4` is. It then matches IPv4 addresses and no
    /// name, and any other glob matches names and no address.
    pub fn is_for_addresses(&self) -> bool {
        let mut fixed = self.0.chars().filter(|c| *c != '.' && !WILDCARDS.contains(c)).peekable();
        fixed.peek().is_some() && fixed.all(|c| c.is_ascii_digit())
    }

    /// The domain in which all of its matches lie, if there is one.
    pub fn domain(&self) -> Option<Name> {
        self.0.rsplit(WILDCARDS).next()?.split_once('.')?.1.parse().ok()
    }

    /// How many characters it fixes. Among globs, the one that fixes more wins.
    pub fn fixed_length(&self) -> u8 {
        self.0.matches(|c| c != '*').count().try_into().unwrap_or(u8::MAX)
    }

    /// A host that it matches.
    pub fn example(&self) -> Option<Host> {
        self.0.replace(WILDCARDS, if self.is_for_addresses() { "1" } else { "a" }).parse().ok()
    }
}

impl FromStr for Glob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.is_ascii() {
            return Err("beside a wildcard, write a name in its `xn--` form".into());
        }
        let text = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let glob = Self(if text.starts_with('.') { format!("*{text}") } else { text }.into());
        let is_octet = |part: &str| part.contains(WILDCARDS) || part.parse::<u8>().is_ok();
        if glob.is_for_addresses() {
            let is_sound = glob.0.split('.').count() <= 4 && glob.0.split('.').all(is_octet);
            return is_sound.then_some(glob).ok_or_else(|| Invalid::Address.to_string());
        }
        let example = glob.0.replace(WILDCARDS, "a").parse::<Name>();
        example.map(|_| glob).map_err(|why| why.to_string())
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
