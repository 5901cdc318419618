//! The service managers whose files can be read.

use super::definition::Service;
use super::{openrc, systemd};
use crate::node::files::Files;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manager {
    Systemd,
    OpenRc,
}

impl Manager {
    pub const ALL: [Self; 2] = [Self::Systemd, Self::OpenRc];

    /// The manager that the node's files are for. It need not be running.
    pub fn installed(files: &mut Files) -> Self {
        let mut has = |paths: [&str; 2]| paths.iter().any(|path| files.exists(path));
        let is_openrc = !has(["/usr/lib/systemd/systemd", "/lib/systemd/systemd"])
            && (has(["/sbin/openrc-run", "/usr/sbin/openrc-run"])
                || !Self::OpenRc.services(files, |_| true).is_empty());
        if is_openrc { Self::OpenRc } else { Self::Systemd }
    }

    /// The installed services whose names are `wanted`, in name order. Masked ones do not count.
    pub fn services(self, files: &mut Files, wanted: impl Fn(&str) -> bool) -> Vec<Service> {
        let mut services = match self {
            Self::Systemd => systemd::services(files, &wanted),
            Self::OpenRc => openrc::services(files, &wanted),
        };
        services.iter_mut().for_each(|service| service.enter_shell(files));
        services
    }
}
