//! Logging in to an upstream: which scheme, with which credentials, and how often.
//!
//! A [`Handshake`] decides what each leg of one request carries, and touches no socket. CONNECT
//! and plain requests both drive it.

mod account;
mod binding;
mod challenge;
pub mod digest;
mod gate;
mod guarded;
mod handshake;
mod negotiate;
pub mod ntlm;
mod scheme;

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use self::account::{Account, Keys};
pub use self::challenge::Offer;
use self::digest::Nonce;
use self::gate::{Closed, Proof, Turn};
use self::guarded::Guarded;
pub use self::handshake::{Handshake, Leg};
use self::negotiate::Kerberos;
use self::scheme::Remembered;
pub use self::scheme::Scheme;
use crate::config::{Auth, Credentials};
use crate::failure::{Cause, Failure, Hop, Phase};
use crate::target::Target;

/// The accounts of one configuration. Upstreams with the same credentials share their protection
/// against lock-out, and a reload starts afresh.
#[derive(Default)]
pub struct Accounts {
    passwords: Mutex<Vec<Arc<Account>>>,
    tickets: Mutex<Vec<Arc<Kerberos>>>,
}

/// What one upstream may be told, and what is known of its wishes.
pub struct Authenticator {
    upstream: Target,
    pinned: Auth,
    /// Kerberos' name for the upstream.
    service: String,
    account: Option<Arc<Account>>,
    kerberos: Option<Arc<Kerberos>>,
    /// Whether there is reason to think that a challenge could be answered.
    has_credentials: bool,
    /// The longest wait for a turn, and for a ticket.
    patience: Duration,
    password_proof: Proof,
    ticket_proof: Proof,
    remembered: Remembered,
    /// Nonces that no request is using. Each serves one at a time, so its counts arrive in order.
    nonces: Mutex<Vec<Nonce>>,
    pub guarded: Guarded,
}

/// Leave to send the password once.
pub struct Login<'a> {
    pub username: &'a str,
    pub keys: Arc<Keys>,
    pub turn: Turn<'a>,
}

impl Authenticator {
    /// With no `credentials` at all, not even the user's ticket cache is used.
    pub fn new(
        upstream: Target,
        credentials: Option<&Credentials>,
        accounts: &Accounts,
        patience: Duration,
    ) -> Self {
        let account = credentials.and_then(Account::new);
        let account = account.map(|new| shared(&accounts.passwords, new, Account::is));
        let kerberos = credentials.map(|it| Kerberos::new(it.keytab.clone(), it.principal.clone()));
        let kerberos = kerberos.map(|new| shared(&accounts.tickets, new, Kerberos::is));
        let pinned = credentials.map_or(Auth::Auto, |it| it.auth);
        let service = match credentials.and_then(|it| it.spn.as_ref()) {
            Some(spn) if spn.contains(['/', '@']) => spn.clone(),
            Some(host) => format!("HTTP@{host}"),
            None => format!("HTTP@{}", upstream.host),
        };
        let this = Self {
            has_credentials: account.is_some()
                || pinned == Auth::Negotiate
                || kerberos.as_ref().is_some_and(|it| it.looks_ready()),
            upstream,
            pinned,
            service,
            account,
            kerberos,
            patience,
            password_proof: Proof::default(),
            ticket_proof: Proof::default(),
            remembered: Remembered::default(),
            nonces: Mutex::default(),
            guarded: Guarded::default(),
        };
        if pinned != Auth::Auto {
            this.remembered.set(this.schemes().next());
        }
        this
    }

    /// Whether a request should be ready to meet a challenge.
    pub fn may_log_in(&self) -> bool {
        self.has_credentials || self.remembered.get().is_some()
    }

    /// Fails while the password is paused, so that nothing is dialled in vain.
    pub async fn check(&self, target: &Target) -> Result<(), Failure> {
        let Some(account) = &self.account else { return Ok(()) };
        let needs_password = self.remembered.get().is_some_and(Scheme::uses_password);
        if needs_password && !account.gate.is_proven(&self.password_proof) {
            self.refresh(account).await?;
            account.gate.check(target).map_err(|closed| self.closed(closed))?;
        }
        Ok(())
    }

    /// How many logins a probe may risk.
    pub fn spare_logins(&self) -> usize {
        let password = self.account.iter().map(|it| it.gate.spare(&self.password_proof));
        let ticket = self.kerberos.iter().map(|it| it.gate.spare(&self.ticket_proof));
        password.chain(ticket).min().unwrap_or(usize::MAX)
    }

    /// SOCKS5 shows the password as Basic does, so a pin that rules out one rules out both.
    pub fn may_show_password(&self) -> bool {
        self.schemes().any(|scheme| scheme == Scheme::Basic)
    }

    pub fn has_password(&self) -> bool {
        self.account.as_ref().is_some_and(|account| account.has_password())
    }

    /// Whether the password may go unasked. A site that needs no login would make an unproven one
    /// look right, and would get its requests one at a time. Pinned Basic is the exception until it
    /// is rejected, as it is for proxies that never ask.
    fn may_volunteer(&self) -> bool {
        self.account.as_ref().is_some_and(|account| {
            account.gate.is_proven(&self.password_proof)
                || (self.pinned == Auth::Basic && !account.gate.has_rejection())
        })
    }

    /// Waits until the password may be sent.
    pub async fn login(&self, target: &Target) -> Result<Login<'_>, Failure> {
        let missing = || self.failure("wants a `username` and a password");
        let account = self.account.as_ref().ok_or_else(missing)?;
        let trial = async || {
            self.refresh(account).await?;
            let turn = account.gate.enter(&self.password_proof, target, self.patience).await;
            turn.map_err(|closed| self.closed(closed))
        };
        let turn = match account.gate.pass(&self.password_proof) {
            Some(turn) => turn,
            None => Box::pin(trial()).await?,
        };
        Ok(Login { username: &account.username, keys: account.keys().ok_or_else(missing)?, turn })
    }

    /// Records that `login` was rejected. Succeeds if the password has changed meanwhile, and so
    /// is worth another try.
    pub async fn rejected(
        &self,
        login: Login<'_>,
        target: &Target,
        how: impl Display,
    ) -> Result<(), Failure> {
        // A failure is ASCII, as it goes in a status line, and an escaped name looks like the fault.
        let mut what = match login.username {
            name if name.is_ascii() => format!("rejected the credentials of `{name}` ({how})"),
            _ => format!("rejected the credentials of the configured user ({how})"),
        };
        if self.account.as_ref().is_some_and(|account| !account.has_secret()) {
            what.push_str(", for whom no password is set");
        }
        let Some(closed) = login.turn.rejected(target, what) else { return Ok(()) };
        if let Some(account) = &self.account {
            self.refresh(account).await?;
            if account.keys().is_some_and(|keys| !Arc::ptr_eq(&keys, &login.keys)) {
                return Ok(());
            }
        }
        Err(self.closed(closed))
    }

    /// The schemes that are allowed and that we may have credentials for, strongest first.
    fn schemes(&self) -> impl Iterator<Item = Scheme> {
        Scheme::allowed_by(self.pinned).iter().copied().filter(|scheme| match scheme {
            Scheme::Kerberos => self.kerberos.is_some(),
            Scheme::Ntlm | Scheme::NtlmInNegotiate => {
                self.account.as_ref().is_some_and(|it| it.has_secret())
            }
            Scheme::Digest | Scheme::Basic => self.has_password(),
        })
    }

    async fn refresh(&self, account: &Account) -> Result<(), Failure> {
        let result = Box::pin(tokio::time::timeout(self.patience, account.refresh())).await;
        let result = result.unwrap_or_else(|_| Err("its file cannot be read in time".into()));
        result.map_err(|why| self.failure(format_args!("wants a password: {why}")))
    }

    fn closed(&self, closed: Closed) -> Failure {
        self.failure(format_args!("{closed}, or at once after a reload or a changed password file"))
    }

    fn failure(&self, detail: impl Display) -> Failure {
        let hop = Hop::Upstream(self.upstream.clone());
        Failure::new(hop, Phase::Answer, Cause::Credentials, detail)
    }
}

/// The equal of `new` in `known`, which gains it if it has none.
fn shared<T>(known: &Mutex<Vec<Arc<T>>>, new: T, same: fn(&T, &T) -> bool) -> Arc<T> {
    let mut known = lock(known);
    known.iter().find(|old| same(old, &new)).cloned().unwrap_or_else(|| {
        let new = Arc::new(new);
        known.push(new.clone());
        new
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock()
}
