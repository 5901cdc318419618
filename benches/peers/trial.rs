//! What one figure is measured with: a proxy, a workload and the way between them.

use crate::client::Entry;
use crate::origin::Way;
use crate::proxy::Proxy;
use crate::work::Work;

#[derive(Clone, Copy)]
pub struct Trial {
    pub proxy: Proxy,
    pub work: Work,
    pub entry: Entry,
    pub way: Way,
    pub rules: usize,
    pub log_level: &'static str,
    /// firsthop's configuration file.
    pub config: &'static str,
    /// Shared by the proxy and the load, because waking another core costs more than most workloads.
    pub cores: usize,
}
