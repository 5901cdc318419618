//! Points login shells at firsthop.

use std::io;

use super::direct::DirectEntries;
use super::no_proxy::within_limit;
use super::plan::{Content, Plan};
use super::record::Stage;
use super::services::quoted;
use crate::config;
use crate::node::kubelet;
use crate::node::paths::PROFILE;
use crate::node::proxy_variables::LISTS;
use crate::node::service::Service;
use crate::route::METADATA;

/// The script adds to the `NO_PROXY` that a shell has, replaces its proxy, and leaves its own CAs.
///
/// Where there is a kubelet it also adds the private ranges, because kubeadm copies its shell's
/// variables into the control plane, which has no other way to get them.
pub fn plan(
    url: &str,
    services: &[Service],
    direct: &DirectEntries<'_>,
    ca_variables: &[(&str, &str)],
    plan: &mut Plan<'_>,
) -> io::Result<()> {
    let mut networks = vec![METADATA.to_owned()];
    if services.iter().any(|service| service.name == kubelet::SERVICE) {
        networks.extend(within_limit(direct.private_ranges()).0);
    }
    let line = |(name, value): (String, String)| match LISTS.contains(&name.as_str()) {
        true => {
            // `ProxyVariables::without_setups_ranges` knows them by this place in the list.
            let list = value.replace(METADATA, &networks.join(","));
            format!("export {name}=\"${{{name}:+${name},}}{list}\"\n")
        }
        false => format!("export {name}={}\n", quoted(&value)),
    };
    // A program reads the list in one case, and in the other only while the first is empty. So an
    // empty one takes the other's entries before both are added to.
    let mut script = String::from(": \"${NO_PROXY:=${no_proxy:-}}\" \"${no_proxy:=$NO_PROXY}\"\n");
    script.extend(config::client_variables(url).into_iter().map(line));
    for (name, bundle) in ca_variables {
        script += &format!("export {name}=\"${{{name}:-{bundle}}}\"\n");
    }
    plan.want(Stage::Clients, PROFILE, Content::text(&script)).map(drop)
}
