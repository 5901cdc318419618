//! A small client for the Kubernetes API: list, then watch.

mod client;
mod follow;
pub mod objects;
mod route;
mod tls;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use self::client::Client;
use self::follow::Follower;
pub use self::objects::Kind;
pub use self::route::Route;
use crate::node::facts::{Fact, Facts};
use crate::node::kubeconfig::Kubeconfig;
use crate::route::Provenance;

/// Credentials, and what to ask for with them.
#[derive(Clone, PartialEq, Eq)]
pub struct Access {
    pub kubeconfig: Kubeconfig,
    pub kinds: &'static [Kind],
    /// Whether a refusal to list Nodes is a fault.
    pub lists_nodes: bool,
}

pub enum Update {
    /// The API server's host if that goes direct, or nothing.
    Server(Facts),
    Listed(Kind, Facts),
    /// The API lacks an optional kind, or refuses to list it.
    Withheld(Kind),
    /// One object's origin and facts. A deleted one has none.
    Changed(Kind, Provenance, Vec<Fact>),
    Health(Kind, Health),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Waiting,
    InStep,
    /// The cluster lacks the resource or withholds it, and can be served without.
    Unavailable(String),
    /// The API cannot be reached, or refuses.
    Down(String),
    /// What the source holds cannot be used.
    Faulty(String),
}

/// One task for each kind. They end when this is dropped.
pub struct Api {
    access: watch::Sender<Access>,
    _tasks: JoinSet<()>,
}

impl Access {
    pub fn is_usable(&self) -> bool {
        self.kubeconfig.credentials.is_ok()
    }

    /// Whether `new` differs at most in its credentials.
    pub fn continues(&self, new: &Self) -> bool {
        self.kubeconfig.server == new.kubeconfig.server
            && self.kubeconfig.file == new.kubeconfig.file
    }
}

impl Api {
    pub fn follow(access: Access, route: &Route, updates: &mpsc::Sender<Update>) -> Self {
        Self::spawn(access, route, updates, Follower::follow)
    }

    pub fn list_once(access: Access, route: &Route, updates: &mpsc::Sender<Update>) -> Self {
        Self::spawn(access, route, updates, Follower::list_once)
    }

    /// Passes on rotated credentials. Says whether these tasks can go on with `access`.
    pub fn renew(&self, access: &Access) -> bool {
        let continues = self.access.borrow().continues(access);
        if continues && *self.access.borrow() != *access {
            self.access.send_replace(access.clone());
        }
        continues
    }

    fn spawn<F: Future<Output = ()> + Send + 'static>(
        access: Access,
        route: &Route,
        updates: &mpsc::Sender<Update>,
        run: fn(Follower) -> F,
    ) -> Self {
        let (kinds, access) = (access.kinds, watch::Sender::new(access));
        let returned = watch::Sender::new(());
        let tasks = kinds.iter().map(|&kind| {
            let client = Client::new(access.subscribe(), route.clone(), updates.clone());
            run(Follower::new(kind, client, updates.clone(), returned.clone()))
        });
        Self { _tasks: tasks.collect(), access }
    }
}
