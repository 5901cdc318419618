//! Points login shells at firsthop.

use std::io;

use super::plan::{Content, Plan};
use super::record::Stage;
use super::services::quoted;
use crate::config;
use crate::node::paths::PROFILE;
use crate::node::proxy_variables::LISTS;

/// The script adds to the `NO_PROXY` that a shell has, and replaces its proxy.
pub fn plan(url: &str, plan: &mut Plan<'_>) -> io::Result<()> {
    let line = |(name, value): (String, String)| match LISTS.contains(&name.as_str()) {
        true => format!("export {name}=\"${{{name}:+${name},}}{value}\"\n"),
        false => format!("export {name}={}\n", quoted(&value)),
    };
    // A program reads the list in one case, and in the other only while the first is empty. So an
    // empty one takes the other's entries before both are added to.
    let mut script = String::from(": \"${NO_PROXY:=${no_proxy:-}}\" \"${no_proxy:=$NO_PROXY}\"\n");
    script.extend(config::client_variables(url).into_iter().map(line));
    plan.want(Stage::Clients, PROFILE, Content::text(&script)).map(drop)
}
