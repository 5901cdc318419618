//! The command lines of Go programs.

/// Each flag's name, without dashes, and its value. A flag with no value is `true`.
pub fn parse(words: &[impl AsRef<str>]) -> Vec<(&str, &str)> {
    let mut flags = Vec::new();
    let mut words = words.iter().map(AsRef::as_ref).peekable();
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix('-').map(|it| it.trim_start_matches('-')) else {
            continue;
        };
        flags.push(flag.split_once('=').unwrap_or_else(|| {
            // Only the likes of `--kubelet-arg` have a value that may look like a flag.
            let value = words.next_if(|next| flag.ends_with("-arg") || !next.starts_with('-'));
            (flag, value.unwrap_or("true"))
        }));
    }
    flags
}

/// As Go's `strconv.ParseBool` has it.
pub fn is_true(value: &str) -> bool {
    matches!(value, "1" | "t" | "T" | "true" | "True" | "TRUE")
}
