//! `firsthop explain`: says which way a target would go.

use std::process::ExitCode;
use std::sync::Arc;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tracing::level_filters::LevelFilter;

use crate::admin::client;
use crate::admin::explain::sentence;
use crate::command::{Error, Sources, block_on, json_line, parse_targets, print, warn};
use crate::config::{Admin, Config, Log, Needs};
use crate::gateway::{self, Destination, Explanation, Gateway, OwnAddresses};
use crate::{discover, telemetry};

/// Say which way each target would go, and by which rule, without connecting to it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  firsthop explain worker-1:10250 https://registry.example/v2/")]
pub struct Explain {
    /// host, host:port, [v6]:port or a URL; the port defaults to the scheme's, else 443
    #[arg(required = true, value_name = "TARGET")]
    targets: Vec<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Explain {
    pub(super) fn run(self, sources: &Sources) -> Result<ExitCode, Error> {
        let config = sources.load(Needs::Settings)?;
        // Discovery tells of the sources that it cannot read in the log. A level from the files is
        // meant for the daemon, so only the flag asks for more, such as a script's `alert()`.
        let is_traced = sources.flags.log_level.is_some() && config.log.level > LevelFilter::INFO;
        let most = if is_traced { LevelFilter::TRACE } else { LevelFilter::WARN };
        telemetry::log::configure(Log { level: config.log.level.min(most), ..config.log });
        let destinations = parse_targets(&self.targets)?;
        // The daemon knows nothing of rules that are being tried out here, and logs elsewhere.
        let is_local = is_traced || sources.flags.has_routing();
        let admin = config.admin.clone().filter(|_| sources.flags.admin.is_some() || !is_local);
        let explanations = block_on(async {
            match ask_daemon(admin, &destinations).await {
                Some(explanations) => Ok(explanations),
                None => work_out(config, &destinations).await,
            }
        })?;
        let line = |explanation| {
            if self.json { json_line(explanation) } else { Ok(sentence(explanation)) }
        };
        print(&explanations.iter().map(line).collect::<Result<String, _>>()?)
    }
}

async fn ask_daemon(
    admin: Option<Admin>,
    destinations: &[Destination],
) -> Option<Vec<Explanation>> {
    let admin = admin?;
    let mut explanations = Vec::new();
    for destination in destinations {
        let path = format!(
            "/explain?target={}",
            utf8_percent_encode(&destination.to_string(), NON_ALPHANUMERIC)
        );
        let answer = client::json(&admin, &path).await.inspect_err(|why| {
            warn(format_args!(
                "no daemon answers at {admin} ({why}); this is by the configuration"
            ));
        });
        explanations.push(answer.ok()?);
    }
    Some(explanations)
}

async fn work_out(
    mut config: Config,
    destinations: &[Destination],
) -> Result<Vec<Explanation>, Error> {
    // No route depends on a client certificate, whose key may be root's alone.
    config.upstreams.iter_mut().for_each(|upstream| upstream.client = None);
    let config = Arc::new(config);
    let learned = discover::survey(&config, gateway::connector(&config)?).await;
    let own = OwnAddresses { listeners: config.addresses(), admin: None };
    let gateway = Gateway::as_if_at(own, &config, learned)?;
    Ok(futures_util::future::join_all(
        destinations.iter().map(|destination| gateway.explain(destination)),
    )
    .await)
}
