//! `firsthop env`: prints the variables that point a client at firsthop.

use std::process::ExitCode;

use serde_json::json;

use super::pods::PodSettings;
use crate::command::{Error, Sources, print};
use crate::config::{self, Config, Needs};
use crate::node::files::Files;
use crate::node::trust_store;

/// Print the variables that point a client at firsthop
#[derive(clap::Args)]
#[command(after_help = "Example:\n  eval \"$(firsthop env)\"\n  sudo firsthop env --for pod")]
pub struct Env {
    /// Where the client runs
    #[arg(long = "for", value_name = "CLIENT", value_enum, default_value_t = Client::Host)]
    client: Client,
    /// Whose syntax to use; systemd's is that of an EnvironmentFile= [default: sh, or yaml for a pod]
    #[arg(long, value_enum)]
    shell: Option<Shell>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Client {
    Host,
    Pod,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Shell {
    #[value(aliases = ["bash", "zsh"])]
    Sh,
    Fish,
    Powershell,
    Systemd,
    Yaml,
}

impl Env {
    pub(super) fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        let (variables, shell) = match self.client {
            Client::Host => (host_variables(sources)?, self.shell.unwrap_or(Shell::Sh)),
            Client::Pod => {
                let (pod, shell) = (PodSettings::find(sources)?, self.shell.unwrap_or(Shell::Yaml));
                if shell == Shell::Yaml {
                    return print(&pod.to_yaml());
                } else if pod.needs_node_ip {
                    let why = "only --shell yaml can name a pod's node, where this listener is";
                    return Err(config::Error::new(why).into());
                }
                (pod.variables, shell)
            }
        };
        let line = |(name, value): (String, String)| match shell {
            Shell::Sh => format!("export {name}='{value}'\n"),
            Shell::Fish => format!("set -gx {name} '{value}';\n"),
            Shell::Powershell => format!("$env:{name} = '{value}'\n"),
            Shell::Systemd => format!("{name}={value}\n"),
            Shell::Yaml => format!("- {}\n", json!({"name": name, "value": value})),
        };
        print(&variables.into_iter().map(line).collect::<String>())
    }
}

fn host_variables(sources: &Sources) -> Result<Vec<(String, String)>, Error> {
    // No warnings: this runs in every login shell.
    // The variables that this replaces may be of a kind that firsthop cannot use.
    let environment = sources.environment.clone().without_proxies();
    let config = Config::load(&sources.flags, &environment, Needs::Settings)?;
    let url = config::client_url(&config.listen)
        .ok_or_else(|| config::Error::new("no listener has a fixed port to point clients at"))?;
    let mut variables = config::client_variables(&url);
    variables.extend(trust_store::variables(&mut Files::under(&config.root), &environment));
    Ok(variables)
}
