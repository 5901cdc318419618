//! What the targets assert of any parser, and how they lay out its files.

use std::fs;
use std::path::Path;

use crate::target::Target;

/// Stands for a password.
pub const SECRET: &str = "s3cr3t";

pub fn write(root: &Path, path: &str, contents: impl AsRef<[u8]>) {
    let path = crate::config::under(root, path);
    fs::create_dir_all(path.parent().unwrap_or(root)).expect("the root is writable");
    fs::write(path, contents).expect("the root is writable");
}

#[track_caller]
pub fn assert_one_line(text: &str) {
    assert!(!text.contains(char::is_control), "a control character in {text:?}");
}

#[track_caller]
pub fn assert_no_secret(text: &str) {
    assert!(!text.contains(SECRET), "a secret in {text:?}");
}

/// A target has one spelling, which is safe in a request line.
#[track_caller]
pub fn assert_canonical(target: &Target) {
    let shown = target.to_string();
    let is_safe = |b| matches!(b, b'a'..=b'z' | b'0'..=b'9') || b"-_.:[]".contains(&b);
    assert!(shown.bytes().all(is_safe), "{shown:?}");
    assert_eq!(Target::parse(&shown, None).as_ref(), Ok(target));
}
