//! What a check found, and the ids by which scripts know the checks.

use std::fmt::{self, Display};
use std::time::Duration;

use serde::{Serialize, Serializer};

pub use crate::text::excerpt;
use crate::text::printable;

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub id: Check,
    pub severity: Severity,
    pub message: String,
    /// This is empty only when there is nothing to do.
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    Warning,
    Error,
}

/// Declares [`Check`] from rows of `Variant = "id"`.
macro_rules! checks {
    ($($check:ident = $id:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Check {
            $($check,)*
        }

        impl Check {
            #[cfg(test)]
            const ALL: &[Self] = &[$(Self::$check,)*];

            pub fn id(self) -> &'static str {
                match self {
                    $(Self::$check => $id,)*
                }
            }

            pub fn ok(self, message: impl Display) -> Finding {
                self.found(Severity::Ok, message, "")
            }

            /// Nothing is wrong here, but `advice` may be needed elsewhere.
            pub fn advise(self, message: impl Display, advice: impl Display) -> Finding {
                self.found(Severity::Ok, message, advice)
            }

            pub fn warning(self, message: impl Display, fix: impl Display) -> Finding {
                self.found(Severity::Warning, message, fix)
            }

            pub fn error(self, message: impl Display, fix: impl Display) -> Finding {
                self.found(Severity::Error, message, fix)
            }

            pub fn found(self, severity: Severity, message: impl Display, fix: impl Display) -> Finding {
                Finding { id: self, severity, message: printable(message), fix: printable(fix) }
            }
        }
    };
}

// Scripts match on these ids, so none may change. `docs/reference.md` lists them in this order.
checks! {
    UpstreamSettings = "upstream.settings",
    UpstreamPac = "upstream.pac",
    UpstreamName = "upstream.name",
    UpstreamConnection = "upstream.connection",
    UpstreamScheme = "upstream.scheme",
    UpstreamCertificate = "upstream.certificate",
    UpstreamAnswer = "upstream.answer",
    UpstreamAuthSchemes = "upstream.auth-schemes",
    UpstreamCredentials = "upstream.credentials",
    UpstreamInternalTargets = "upstream.internal-targets",
    NodeFiles = "node.files",
    ServiceProxy = "service.proxy",
    ServiceCase = "service.case",
    ServiceUrl = "service.url",
    ServiceScheme = "service.scheme",
    ServiceLocalhost = "service.localhost",
    ServiceNoProxySyntax = "service.no-proxy-syntax",
    ServiceBypass = "service.bypass",
    ServiceNoProxy = "service.no-proxy",
    ServiceRestart = "service.restart",
    ClusterQuotedFlag = "cluster.quoted-flag",
    ClusterServerFlag = "cluster.server-flag",
    ClusterDomain = "cluster.domain",
    ClusterDiscovery = "cluster.discovery",
    ClusterBypass = "cluster.bypass",
    ApiConnection = "api.connection",
    ApiCertificate = "api.certificate",
    DaemonRunning = "daemon.running",
    DaemonReady = "daemon.ready",
    DaemonUpstream = "daemon.upstream",
    DaemonDiscovery = "daemon.discovery",
    DaemonTable = "daemon.table",
    DaemonDns = "daemon.dns",
    DaemonPodsAddress = "daemon.pods-address",
    DaemonPods = "daemon.pods",
    TargetRoute = "target.route",
    TargetService = "target.service",
    TargetConnection = "target.connection",
    TargetCertificate = "target.certificate",
    TargetResigned = "target.re-signed",
    TargetAnswer = "target.answer",
    TargetOtherRoute = "target.other-route",
    ImageHost = "image.host",
    ImagePull = "image.pull",
    Deadline = "doctor.deadline",
}

impl Serialize for Check {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.id())
    }
}

pub fn millis(duration: Duration) -> impl Display {
    fmt::from_fn(move |f| write!(f, "{} ms", duration.as_millis()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_a_row_for_each_id_and_for_no_other() {
        let mut sections = include_str!("../../docs/reference.md").split("\n## ");
        let rows = sections.find(|section| section.starts_with("Findings")).unwrap().lines();
        let ids = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let documented: Vec<_> = ids.filter(|id| id.contains('.')).collect();
        assert_eq!(documented, Check::ALL.iter().map(|check| check.id()).collect::<Vec<_>>());
    }
}
