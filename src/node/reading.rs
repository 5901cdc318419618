//! What one distribution's files say of the cluster.

use std::path::PathBuf;

use super::facts::Facts;
use super::files::Problem;

/// It is empty where the distribution is not installed.
#[derive(Default)]
pub struct Reading {
    pub facts: Facts,
    /// What holds because no file says otherwise.
    pub defaults: Facts,
    /// Defaults that a file on another node may have changed, as on a worker.
    pub guesses: Facts,
    /// Where credentials for the API are or will be, in the order in which to try them.
    pub kubeconfigs: Vec<KubeconfigPath>,
    pub problems: Vec<Problem>,
}

pub struct KubeconfigPath {
    pub path: PathBuf,
    /// Whether its user may list Nodes, so that a refusal is a fault.
    pub lists_nodes: bool,
}

impl Reading {
    pub fn is_empty(&self) -> bool {
        self.facts.is_empty() && self.defaults.is_empty() && self.guesses.is_empty()
    }
}
