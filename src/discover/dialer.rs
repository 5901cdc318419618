//! The way to the API server. Discovery has no resolver or table of its own, and is handed this.

use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::learned::Learned;
use crate::failure::{Cause, Failure};
use crate::net::Stream;
use crate::node::kubeconfig::Server;
use crate::route::is_private;
use crate::target::Name;

pub trait ApiDialer: Send + Sync {
    /// The addresses of `name`, after as long a wait as a dial has. There may be none.
    fn resolve<'a>(&'a self, name: &'a Name) -> BoxFuture<'a, Vec<IpAddr>>;

    /// Opens a stream to `server` the way that the configured rules and `learned` say.
    fn open<'a>(
        &'a self,
        server: &'a Server,
        learned: Arc<Learned>,
    ) -> BoxFuture<'a, Result<Stream, Failure>>;
}

/// Calls an [`ApiDialer`] on the runtime that it came from. A lookup or a login that it starts may
/// be shared with clients, and so must not end with discovery's own thread.
#[derive(Clone)]
pub struct DialerHandle {
    dialer: Arc<dyn ApiDialer>,
    runtime: Handle,
    learned: watch::Receiver<Arc<Learned>>,
}

impl DialerHandle {
    pub fn new(dialer: Arc<dyn ApiDialer>, learned: watch::Receiver<Arc<Learned>>) -> Self {
        Self { dialer, runtime: Handle::current(), learned }
    }

    pub async fn resolve(&self, name: &Name) -> Vec<IpAddr> {
        let (dialer, name) = (self.dialer.clone(), name.clone());
        self.run(async move { dialer.resolve(&name).await }).await.unwrap_or_default()
    }

    pub async fn open(&self, server: &Server) -> Result<Stream, Failure> {
        let (dialer, server) = (self.dialer.clone(), server.clone());
        let learned = self.learned.borrow().clone();
        let opened = self.run(async move { dialer.open(&server, learned).await }).await;
        opened.unwrap_or_else(|| Err(Failure::here(Cause::Reset, "firsthop is stopping")))
    }

    /// Gives `None` once the runtime has shut down. Dropping the future cancels `work`.
    async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let mut task = JoinSet::new();
        task.spawn_on(work, &self.runtime);
        task.join_next().await?.ok()
    }
}

/// Whether there are addresses, and no corporate proxy is needed to reach any of them.
pub fn all_private(addresses: &[IpAddr]) -> bool {
    !addresses.is_empty() && addresses.iter().all(is_private)
}
