//! The domains that this host calls its own: those that it searches, and those of its name.

use std::sync::Arc;

use super::host_files::HostFiles;
use super::presume::{InternalNames, Presumption};
use crate::target::Name;

pub struct HostDomains(Arc<HostFiles>);

impl HostDomains {
    /// It blocks to read the host's files.
    pub fn read() -> Self {
        Self(Arc::<HostFiles>::default().refreshed())
    }

    pub fn contain(&self, name: &Name) -> bool {
        let presumption = InternalNames::default().presume(name, &self.0);
        matches!(presumption, Some(Presumption::SearchDomain | Presumption::OwnDomain))
    }
}
