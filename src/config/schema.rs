//! What a key is, and the two macros with which `keys.rs` declares them.

use std::path::PathBuf;

pub struct Key {
    /// With its table, as in `log.level`.
    pub name: &'static str,
    pub traits: &'static [Trait],
    /// The field of `Flags` that sets it, or nothing.
    pub flag: &'static str,
}

/// How a key differs from one that takes a single value, which may be a secret.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trait {
    /// Its value is no secret, so an error may show the line that holds it.
    Public,
    /// It takes several values. In its variable, white space separates them.
    Repeats,
    /// A later source adds to its values, where for any other key it replaces them.
    Adds,
    /// It bears on which way a target goes.
    Routes,
    /// It has a flag and a variable, but no place in a file.
    FlagOnly,
}

/// A table in which each key has one value and a default.
pub trait Section: Default {
    const NAME: &str;
    const KEYS: &[Key];

    /// Sets the field that `key`, one of [`Self::KEYS`] without the table's name, stands for.
    fn set(&mut self, key: &str, text: &str) -> Result<(), String>;
}

/// The type of a flag's field.
pub trait FlagValue {
    /// What was given, which is nothing if the flag was not.
    fn texts(&self, flag: &str) -> Vec<String>;
}

impl Key {
    pub fn is(&self, this: Trait) -> bool {
        self.traits.contains(&this)
    }

    /// The name without its table.
    pub fn leaf(&self) -> &'static str {
        self.name.rsplit('.').next().unwrap_or(self.name)
    }
}

impl FlagValue for Vec<String> {
    fn texts(&self, _: &str) -> Vec<String> {
        self.clone()
    }
}

impl FlagValue for Option<String> {
    fn texts(&self, _: &str) -> Vec<String> {
        self.as_slice().to_vec()
    }
}

impl FlagValue for Option<PathBuf> {
    fn texts(&self, _: &str) -> Vec<String> {
        self.iter().map(|path| path.display().to_string()).collect()
    }
}

/// `--no-resolve` is `resolve = false`.
impl FlagValue for bool {
    fn texts(&self, flag: &str) -> Vec<String> {
        self.then(|| (!flag.starts_with("no_")).to_string()).into_iter().collect()
    }
}

/// Declares `KEYS` and `Flags` from rows of `"key" [traits] => flag: Type;`.
macro_rules! keys {
    ($($name:literal $([$($trait:ident),*])? $(=> $(#[$about:meta])* $flag:ident: $type:ty)?;)*) => {
        const KEYS: &[Key] = &[$(Key {
            name: $name,
            traits: &[$($(Trait::$trait),*)?],
            flag: concat!($(stringify!($flag))?),
        }),*];

        /// The options that every command takes. It has no `Debug`, as a URL may hold a password.
        #[derive(Clone, Default, PartialEq, clap::Args)]
        #[command(next_help_heading = "Settings", about = None, long_about = None)]
        pub struct Flags {
            $($($(#[$about])* #[arg(long, global = true)] pub $flag: $type,)?)*
        }

        impl Flags {
            /// Whether any of them bears on which way a target goes.
            pub fn has_routing(&self) -> bool {
                self.given().any(|(key, _)| key.is(Trait::Routes))
            }

            /// The key and the values of each flag that was given.
            pub fn given(&self) -> impl Iterator<Item = (&'static Key, Vec<String>)> {
                let values = [$($(self.$flag.texts(stringify!($flag)),)?)*];
                let keys = KEYS.iter().filter(|key| !key.flag.is_empty());
                keys.zip(values).filter(|(_, values)| !values.is_empty())
            }
        }
    };
}

/// Declares a [`Section`] from rows of `key: Type = default, parser;`.
macro_rules! section {
    ($name:literal => $section:ident {
        $($(#[$about:meta])* $key:ident: $type:ty = $default:expr, $parse:expr;)*
    }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
        pub struct $section {
            $($(#[$about])* pub $key: $type,)*
        }

        impl Default for $section {
            fn default() -> Self {
                Self { $($key: $default),* }
            }
        }

        impl Section for $section {
            const NAME: &str = $name;
            const KEYS: &[Key] = &[$(Key {
                name: concat!($name, ".", stringify!($key)),
                traits: &[Trait::Public],
                flag: "",
            }),*];

            fn set(&mut self, key: &str, text: &str) -> Result<(), String> {
                $(if key == stringify!($key) {
                    self.$key = $parse(text)?;
                })*
                Ok(())
            }
        }
    };
}

pub(super) use {keys, section};
