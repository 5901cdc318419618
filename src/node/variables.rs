//! Environment variables, each with the file that set it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub type Variables = BTreeMap<String, Variable>;

/// It has no `Debug`, as a value may hold a password.
#[derive(Clone)]
pub struct Variable {
    pub value: String,
    pub file: PathBuf,
}

impl Variable {
    pub fn new(value: impl Into<String>, file: &Path) -> Self {
        Self { value: value.into(), file: file.into() }
    }
}

/// Splits `NAME=value`, if `NAME` can name a variable.
pub fn assignment(word: &str) -> Option<(&str, &str)> {
    word.split_once('=').filter(|(name, _)| is_variable_name(name))
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(is_name_character)
}

pub fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}
