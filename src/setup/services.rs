//! Points the node's services at firsthop.

use std::collections::BTreeMap;
use std::io;

use super::no_proxy::NoProxyBuilder;
use super::plan::{Content, Outcome, Plan};
use super::record::Stage;
use crate::config;
use crate::node::known_services::{set_up_ahead, starts_helm_jobs};
use crate::node::paths::SERVICE_VARIABLES;
use crate::node::proxy_variables::{LISTS, PREFIXES, PROXIES, ProxyVariables};
use crate::node::service::{Manager, Service};

/// Drop-ins apply in name order, so this one has the last word.
const DROP_IN: &str = "zz-firsthop.conf";

/// What the services are told.
pub struct ServiceSettings<'a> {
    pub url: &'a str,
    /// The URL for services whose variables reach pods, if that is another.
    pub pods_url: Option<&'a str>,
    pub no_proxy: NoProxyBuilder<'a>,
}

impl ServiceSettings<'_> {
    /// Plans every service's files, and names the services whose files change. `now` has the
    /// services as they are, and `before` as they would be without setup's variables.
    pub fn plan(
        &self,
        manager: Manager,
        now: &[Service],
        before: &[Service],
        plan: &mut Plan<'_>,
    ) -> io::Result<Vec<String>> {
        let mut names: Vec<_> = now.iter().map(|service| service.name.as_str()).collect();
        for name in set_up_ahead() {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        let mut changed = Vec::new();
        for name in names {
            let [now, before] = [now, before].map(|all| all.iter().find(|it| it.name == name));
            let variables = self.variables(name, now.zip(before));
            let outcomes = match manager {
                Manager::Systemd => systemd(name, &variables, plan)?,
                Manager::OpenRc => openrc(name, &variables, plan)?,
            };
            changed.extend(outcomes.contains(&Outcome::Changed).then(|| name.to_owned()));
        }
        Ok(changed)
    }

    /// Every service gets the usual variables. Any other, such as `ALL_PROXY` or one for its
    /// containerd, is replaced only if the service has it, since it might then win.
    fn variables(
        &self,
        name: &str,
        installed: Option<(&Service, &Service)>,
    ) -> BTreeMap<String, String> {
        let url = self.pods_url.filter(|_| starts_helm_jobs(name)).unwrap_or(self.url);
        let usual: BTreeMap<_, _> = config::client_variables(url).into_iter().collect();
        let mut variables = BTreeMap::new();
        for prefix in PREFIXES {
            let views = installed.map(|(now, before)| {
                [now, before].map(|it| ProxyVariables::of_service(it, prefix))
            });
            let list = match &views {
                Some([now, before]) => self.no_proxy.for_installed(now, before),
                None => self.no_proxy.for_future(),
            };
            for plain in PROXIES.into_iter().chain(LISTS) {
                let name = format!("{prefix}{plain}");
                let has_it = views.iter().flatten().any(|view| view.get(plain).is_some());
                if has_it || usual.contains_key(&name) {
                    variables.insert(name, if LISTS.contains(&plain) { &list } else { url }.into());
                }
            }
        }
        variables
    }
}

/// The installer of k3s rewrites the unit and its `.env`, and an `EnvironmentFile=` beats any
/// `Environment=`. So only a drop-in with a file of its own both lasts and wins. It says `Wants=`,
/// because `Requires=` would restart k3s whenever firsthop is restarted.
fn systemd(
    name: &str,
    variables: &BTreeMap<String, String>,
    plan: &mut Plan<'_>,
) -> io::Result<[Outcome; 2]> {
    let file = format!("{SERVICE_VARIABLES}/{name}.env");
    let lines: String = variables.iter().map(|(k, v)| format!("{k}={}\n", quoted(v))).collect();
    let drop_in = format!(
        "[Unit]\nWants=firsthop.service\nAfter=firsthop.service\n\n\
         [Service]\nEnvironmentFile=-{file}\n"
    );
    let path = format!("/etc/systemd/system/{name}.service.d/{DROP_IN}");
    Ok([
        plan.want(Stage::Clients, file, Content::text(&lines))?,
        plan.want(Stage::Clients, path, Content::text(&drop_in))?,
    ])
}

/// k3s's script reads the installer's file after `conf.d`, so exporting is not enough. The
/// supervisor's `--env` has the last word.
fn openrc(
    name: &str,
    variables: &BTreeMap<String, String>,
    plan: &mut Plan<'_>,
) -> io::Result<[Outcome; 2]> {
    let file = format!("{SERVICE_VARIABLES}/{name}.sh");
    let (mut script, mut options) = (String::new(), String::new());
    for (name, value) in variables {
        script += &format!("export {name}={}\n", quoted(value));
        // OpenRC passes the options through `eval`.
        options += &format!(" --env {name}={}", quoted(value));
    }
    script += &format!(
        "rc_want=\"${{rc_want:-}} firsthop\"\n\
         firsthop_options={}\n\
         supervise_daemon_args=\"${{supervise_daemon_args:-$start_stop_daemon_args}}$firsthop_options\"\n",
        quoted(&options)
    );
    let line = format!("if [ -f {file} ]; then . {file}; fi # added by `firsthop setup`");
    Ok([
        plan.want(Stage::Clients, &file, Content::text(&script))?,
        plan.want(Stage::Clients, format!("/etc/conf.d/{name}"), Content::Line(line))?,
    ])
}

/// Quotes `value` so that a shell and systemd's `EnvironmentFile=` read it alike.
pub fn quoted(value: &str) -> String {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || ",-./:_".contains(c)) {
        return value.into();
    }
    let escape = |c| "\"\\`$".contains(c).then_some('\\').into_iter().chain([c]);
    format!("\"{}\"", value.chars().flat_map(escape).collect::<String>())
}
