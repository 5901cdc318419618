//! Text files, lists and the configuration file.

use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::checks::{SECRET, assert_no_secret, assert_one_line, write};
use crate::config::{Config, Environment, Flags, Needs};
use crate::node::old_proxy;
use crate::route::list::{self, Meaning};
use crate::text;

pub fn config(bytes: &[u8], root: &Path) {
    let Ok(text) = text::decode(bytes, None).intact() else { return };
    survives_windows(&text);
    entries(&text);
    old_settings(&text);

    write(root, "/etc/firsthop/list", bytes);
    load(&text, root);
    if !text.contains(SECRET) {
        keeps_secrets(&text, root);
    }
}

fn survives_windows(text: &str) {
    assert!(!text.contains(['\r', '\0']));
    let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let little = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [little, big, saved.into_bytes()] {
        assert_eq!(text::decode(&bytes, None).intact().ok().as_deref(), Some(text));
    }
}

/// Nothing that setup says of a cntlm.conf or a px.ini has a second line or shows the password.
fn old_settings(text: &str) {
    let said = |text: &str| old_proxy::parse(text).map_or_else(|why| vec![why], |old| old.left_out);
    said(text).iter().for_each(|sentence| assert_one_line(sentence));
    if !text.contains(SECRET) {
        assert_no_secret(&said(&format!("Password {SECRET}\n{text}")).concat());
    }
}

/// An entry means the same without its neighbours, and as firsthop prints it.
fn entries(text: &str) {
    let meanings = |list: &str| list::parse(list).map(|entry| entry.meaning).collect::<Vec<_>>();
    for entry in list::parse(text) {
        assert!(meanings(&text[entry.span]).contains(&entry.meaning));
        match entry.meaning {
            Ok(Meaning::Pattern(pattern) | Meaning::Url(pattern)) => {
                let shown = pattern.to_string();
                assert_one_line(&shown);
                assert_eq!(meanings(&shown), [Ok(Meaning::Pattern(pattern))]);
            }
            Ok(Meaning::NotLoopback) => {}
            Err(why) => assert_one_line(&why),
        }
    }
}

/// Puts a secret where the text has a form feed, as the start of a setting's value.
fn keeps_secrets(text: &str, root: &Path) {
    let Some((before, after)) = text.split_once('\x0c') else { return };
    // Within another key's string the line would be no setting.
    if DeTable::parse(before).is_err() {
        return;
    }
    let keyed = ["password = ", "password = \"", "nt_hash = '"].map(|key| format!("{key}{SECRET}"));
    let in_url = ["url", "upstream", "pac", "bypass", "allow", "listen"]
        .map(|key| format!("{key} = \"http://user:{SECRET}@"));
    for setting in keyed.iter().chain(&in_url) {
        assert_no_secret(&load(&format!("{before}\n{setting}{after}"), root));
    }
}

/// All that a user could be shown of this configuration.
fn load(text: &str, root: &Path) -> String {
    if DeTable::parse(text).is_ok_and(|table| climbs(&DeValue::Table(table.into_inner()))) {
        return String::new();
    }
    write(root, "/etc/firsthop/config.toml", format!("\u{feff}{text}"));
    let flags = Flags { root: Some(root.into()), ..Flags::default() };
    // With this and `Needs::Settings`, a credential is neither looked for nor read.
    let environment = Environment::from_iter([("CREDENTIALS_DIRECTORY", "/unused")]);
    match Config::load(&flags, &environment, Needs::Settings) {
        Ok(config) => serde_json::to_string(&config).expect("`check` can print any configuration"),
        Err(error) => format!("{error}\n{}", error.render()),
    }
}

/// Whether a path in it could lead out of the root.
fn climbs(value: &DeValue<'_>) -> bool {
    match value {
        DeValue::String(text) => text.contains(".."),
        DeValue::Array(items) => items.iter().any(|item| climbs(item.get_ref())),
        DeValue::Table(table) => table.iter().any(|(_, item)| climbs(item.get_ref())),
        _ => false,
    }
}
