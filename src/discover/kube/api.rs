//! The tasks that ask one API server: one for each kind of object, and one for the server's name.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::access::ApiAccess;
use super::client::Client;
use super::follow::Follower;
use super::server::Locator;
use super::update::Update;
use crate::discover::dialer::DialerHandle;

/// The tasks end when this is dropped.
pub struct Api {
    access: watch::Sender<ApiAccess>,
    _tasks: JoinSet<()>,
}

impl Api {
    pub fn follow(access: &ApiAccess, dialer: &DialerHandle) -> (Self, mpsc::Receiver<Update>) {
        Self::spawn(access, dialer, Follower::follow, Locator::follow)
    }

    /// The channel closes once every task has had its answer.
    pub fn list_once(access: &ApiAccess, dialer: &DialerHandle) -> (Self, mpsc::Receiver<Update>) {
        let locate = |locator: Locator| async move { _ = locator.look_up().await };
        Self::spawn(access, dialer, Follower::list_once, locate)
    }

    /// Passes on rotated credentials. Says whether these tasks can go on with `access`.
    pub fn renew(&self, access: &ApiAccess) -> bool {
        let continues = self.access.borrow().continues(access);
        if continues && *self.access.borrow() != *access {
            self.access.send_replace(access.clone());
        }
        continues
    }

    fn spawn<F, L>(
        access: &ApiAccess,
        dialer: &DialerHandle,
        follow: fn(Follower) -> F,
        locate: fn(Locator) -> L,
    ) -> (Self, mpsc::Receiver<Update>)
    where
        F: Future<Output = ()> + Send + 'static,
        L: Future<Output = ()> + Send + 'static,
    {
        let (updates, receiver) = mpsc::channel(256);
        let (renewals, shared) = (watch::Sender::new(access.clone()), Arc::default());
        let mut tasks = JoinSet::new();
        for &kind in access.kinds {
            let client = Client::new(renewals.subscribe(), dialer.clone());
            tasks.spawn(follow(Follower::new(kind, client, updates.clone(), Arc::clone(&shared))));
        }
        tasks.spawn(locate(Locator { access: access.clone(), dialer: dialer.clone(), updates }));
        (Self { access: renewals, _tasks: tasks }, receiver)
    }
}
