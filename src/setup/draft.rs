//! Looks at the node and at what was asked for, and draws up the plan.

use std::net::SocketAddr;
use std::sync::Arc;

use super::clients::{self, Pointer, VARIABLE_FILES};
use super::plan::Plan;
use super::present::{self, DOCKER_CONFIG, Place};
use super::record::{Record, Redirection};
use super::settings::Settings;
use super::{Node, Setup, network, say, script, units, usage};
use crate::cli::{Sources, warn};
use crate::config::{self, Config, Environment, Flags, Needs};
use crate::daemon::{self, Error};
use crate::node::files::Files;
use crate::node::service::Service;
use crate::{discover, gateway};

pub struct Draft<'a> {
    pub plan: Plan<'a>,
    /// Where the node's programs reach firsthop.
    pub address: SocketAddr,
    /// The services in use, in the order in which to restart them.
    pub services: Vec<String>,
}

pub async fn draw<'a>(
    setup: &Setup,
    sources: &Sources,
    node: &'a Node,
) -> Result<Draft<'a>, Error> {
    let flags = &Flags { root: Some(node.root.clone()), ..sources.flags.clone() };
    let account = account(setup, sources)?;
    let account: Vec<_> = account.iter().map(|(name, value)| (&**name, &**value)).collect();
    let mut config = Config::load(flags, &account.iter().copied().collect(), Needs::Settings)?;
    config.warnings.iter().for_each(warn);
    if !config.clients.is_empty() {
        return Err(usage("setup gives services no password, which [[client]] would ask of them"));
    }

    let is_running = |name: &str| node.running.and_then(|running| running.instance(name));
    let record = Record::load(&node.tree)?;
    let record = record.unwrap_or_else(|| Record::new(is_running("firsthop").is_some()));
    let mut plan = Plan::new(&node.tree, record);
    choose(setup, flags, &mut plan.record)?;
    let choices = plan.record.choices.clone();

    let files = &mut node.tree.files();
    let services = clients::installed(node.manager, files);
    let before = clients::installed(node.manager, &mut node.tree.files().hiding(VARIABLE_FILES));
    let places = present::places(&sources.environment, &before, files);

    let mut settings = Settings::read(&plan);
    settings.take(flags, &config, &mut plan)?;
    let pods = choices.pods.then(|| network::listen_for_pods(&mut config)).transpose()?;
    if !flags.listen.is_empty() || pods.is_some() {
        settings.set_listeners("listen", &config.listen, &config.allow);
    }
    if !flags.transparent.is_empty() {
        network::listen_for_redirected(&mut config)?;
        settings.set_listeners("transparent", &config.transparent, &config.allow);
    }
    if choose_upstreams(flags, &account, &places, &mut config)? {
        settings.set_upstreams(&config, &mut plan)?;
    }
    if !flags.upstream.is_empty() && flags.pac.is_none() && config.pac.is_some() {
        warn("the configured PAC script still picks the way; remove `pac` to use only --upstream");
    }
    plan.record.carried.extend(settings.carry_lists(&places));
    settings.plan(&mut plan)?;

    let url = config::client_url(&config.listen);
    let url = url.ok_or_else(|| usage("no listener has a fixed port to point services at"))?;
    let address = url.trim_start_matches("http://").parse().map_err(usage)?;
    let config = Arc::new(config);
    daemon::validate(&config)?;
    script::check(&config, setup.trial()).await?;
    let learned = discover::survey(&config, gateway::connector(&config)?).await;

    let has_script = network::plan(&config, &learned.pod_networks, &mut plan)?;
    let needs =
        units::Needs { credentials: settings.credentials(), listeners: &config.listen, has_script };
    units::plan(node.manager, &needs, &mut plan)?;

    let pods_url = pods.map(|address| format!("http://{address}"));
    let pointer = Pointer {
        config: &config,
        manager: node.manager,
        url: &url,
        pods_url: pods_url.as_deref(),
        cluster: clients::cluster_entries(&learned),
        carried: plan.record.carried.clone(),
    };
    for (name, changes) in pointer.point_services(&services, &before, &mut plan)? {
        if changes {
            let instance = is_running(&name);
            plan.record.services.entry(name.clone()).or_insert(instance.clone());
            plan.record.outdated.extend(instance.map(|instance| (name, instance)));
        }
    }
    if choices.shells {
        pointer.point_shells(&mut plan)?;
    }

    caution(&before, &config, &plan, files);
    // RKE2 installs the units of both roles, and a restart would start the unused one.
    let has_rivals = services.iter().filter(|it| clients::reaches_pods(&it.name)).count() > 1;
    let is_used = |Service { name, enabled, .. }: &Service| {
        *enabled || !(has_rivals && clients::reaches_pods(name)) || is_running(name).is_some()
    };
    let services = services.into_iter().filter(is_used).map(|service| service.name).collect();
    Ok(Draft { plan, address, services })
}

/// The variables that describe the upstream. The service would see no others.
fn account(setup: &Setup, sources: &Sources) -> Result<Vec<(String, String)>, Error> {
    let Sources { flags, environment } = sources;
    if flags.config.is_some() || flags.tls_cert.is_some() || flags.tls_key.is_some() {
        return Err(usage(
            "setup takes no --config, --tls-cert or --tls-key: the service reads \
             /etc/firsthop/config.toml, so put those settings there",
        ));
    }
    let (taken, mut others): (Vec<_>, Vec<_>) =
        environment.own_names().partition(|name| name.starts_with("FIRSTHOP_UPSTREAM"));
    others.retain(|name| *name != "FIRSTHOP_ROOT");
    others.extend(flags.state_dir.is_some().then_some("--state-dir"));
    if !others.is_empty() {
        warn(format_args!("not carried over to the service: {}", others.join(", ")));
    }
    let pair = |name: &str| Some((name.to_owned(), environment.get(name)?.to_owned()));
    let file = setup.password_file.clone().map(|it| ("FIRSTHOP_UPSTREAM_PASSWORD_FILE".into(), it));
    Ok(taken.into_iter().filter_map(pair).chain(file).collect())
}

fn choose(setup: &Setup, flags: &Flags, Record { choices, .. }: &mut Record) -> Result<(), Error> {
    choices.pods |= setup.pods;
    choices.shells |= setup.shells;
    if !flags.transparent.is_empty() {
        choices.transparent.get_or_insert_default();
    }
    let (ports, interfaces) = (&setup.transparent_ports, &setup.transparent_interfaces);
    match &mut choices.transparent {
        Some(Redirection { ports: kept_ports, interfaces: kept_interfaces }) => {
            if !ports.is_empty() {
                kept_ports.clone_from(ports);
            }
            if !interfaces.is_empty() {
                kept_interfaces.clone_from(interfaces);
            }
            Ok(())
        }
        None if ports.is_empty() && interfaces.is_empty() => Ok(()),
        None => Err(usage("--transparent-ports and --transparent-interfaces need --transparent")),
    }
}

/// Leaves the upstreams in `config`, and says whether they are new to the node's files.
fn choose_upstreams(
    flags: &Flags,
    account: &[(&str, &str)],
    places: &[Place],
    config: &mut Config,
) -> Result<bool, Error> {
    let stored = Flags { root: flags.root.clone(), ..Flags::default() };
    let stored = Config::load(&stored, &Environment::default(), Needs::Settings)?;
    if !flags.upstream.is_empty() || (stored.upstreams.is_empty() && !config.upstreams.is_empty()) {
        return Ok(true);
    }
    if config.upstreams.is_empty() && config.pac.is_none() {
        let (place, upstreams) = present::find_upstreams(places, config, flags, account)?;
        say(&format!("Carrying over the proxy of {}.\n", place.name));
        config.upstreams = upstreams;
        return Ok(true);
    }
    if flags.upstream_ca.is_some() || !account.is_empty() {
        let why = match config.upstreams.is_empty() {
            true => {
                "do not reach the proxies of a PAC script; give --upstream for each of them \
                too, or put their login under [pac_credentials] in /etc/firsthop/config.toml"
            }
            false => {
                "would change an upstream that is configured already; give --upstream with them"
            }
        };
        return Err(usage(format_args!(
            "--upstream-ca, --password-file and FIRSTHOP_UPSTREAM* {why}"
        )));
    }
    Ok(false)
}

/// Warns of what the plan cannot mend.
fn caution(services: &[Service], config: &Config, plan: &Plan<'_>, files: &mut Files) {
    files.take_problems().iter().for_each(|it| warn(format_args!("cannot use {it}")));
    for path in &plan.left_alone {
        warn(format_args!("{} has been edited since setup, so it is left alone", path.display()));
    }
    services.iter().flat_map(|service| clients::bypasses(service, config)).for_each(warn);
    let has_other_proxy =
        |place: &Place| place.proxies().any(|(_, url)| !present::is_own(url, config));
    for Place { name, .. } in present::control_plane(files).into_iter().filter(has_other_proxy) {
        warn(format_args!(
            "the pod of {name} will not use firsthop until you change its proxy variables there"
        ));
    }
    if services.iter().any(|service| service.name == "docker")
        && has_other_proxy(&present::docker(files))
    {
        warn(format_args!(
            "Docker will not use firsthop until you remove `proxies` from {DOCKER_CONFIG}"
        ));
    }
}
