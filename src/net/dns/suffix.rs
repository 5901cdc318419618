//! The Public Suffix List: the domains under which anyone can have a name.

use crate::target::Name;

/// Whether `name` ends in a suffix of the Public Suffix List, as `docker.io` does.
pub fn has_public_suffix(name: &Name) -> bool {
    psl::suffix(name.as_str().as_bytes()).is_some_and(|suffix| suffix.is_known())
}

/// Whether strangers may have names side by side under `domain`.
pub fn is_listed_suffix(domain: &str) -> bool {
    // It is listed because every network has one of its own (RFC 8375), which is no stranger's.
    if domain == "home.arpa" {
        return false;
    }
    let domain = domain.as_bytes();
    psl::suffix(domain).is_some_and(|suffix| suffix.is_known() && suffix.as_bytes() == domain)
}
