//! The legs of one request's login, from the first guess to the verdict.

mod legs;

use std::fmt::{Display, Write as _};
use std::mem;
use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderValue, StatusCode};

use super::challenge::Offer;
use super::digest::Nonce;
use super::gate::Turn;
use super::scheme::Scheme;
use super::{Authenticator, Login, lock, ntlm};
use crate::config::Auth;
use crate::failure::Failure;
use crate::target::Target;

/// Enough to be asked, fail with a ticket, and go through NTLM with an old and a new password.
const MAX_CHALLENGES: u8 = 7;
const MAX_NONCES: usize = 64;

/// For each leg: [`next`](Self::next), send, and then [`challenged`](Self::challenged) on a 407 or
/// [`answered`](Self::answered) on anything else.
pub struct Handshake<'a> {
    auth: &'a Authenticator,
    target: &'a Target,
    /// The last 407. Until there is one, credentials are volunteered from memory.
    offer: Option<Offer>,
    state: State<'a>,
    /// A turn that has outlived its connection.
    spare: Option<Login<'a>>,
    /// The schemes that were offered and came to nothing, and why.
    obstacles: Vec<(Scheme, String)>,
    challenges: u8,
    was_stale: bool,
    was_cut_off: bool,
    /// The last leg was challenged on a connection that a login had begun on.
    was_bound: bool,
    ticket_rejected: bool,
    /// The request cannot be sent twice, so nothing is staked on a nonce or a login that may be old.
    single_use: bool,
}

/// The request, and the connection that is about to carry it.
pub struct Leg<'a> {
    pub method: &'a str,
    pub uri: &'a (dyn Display + Sync),
    /// The upstream's, if the connection is TLS.
    pub certificate: Option<&'a [u8]>,
    /// An earlier request has logged this connection in.
    pub logged_in: bool,
}

/// What the last leg carried.
#[derive(Default)]
enum State<'a> {
    #[default]
    Nothing,
    Ticket(Turn<'a>),
    NtlmGreeting(Scheme, Login<'a>),
    /// The greeting was answered with this challenge.
    NtlmChallenged(Scheme, Login<'a>, Vec<u8>),
    Secret(Scheme, Login<'a>, Option<Nonce>),
}

impl<'a> Handshake<'a> {
    pub fn new(auth: &'a Authenticator, target: &'a Target) -> Self {
        Self {
            auth,
            target,
            offer: None,
            state: State::Nothing,
            spare: None,
            obstacles: Vec::new(),
            challenges: 0,
            was_stale: false,
            was_cut_off: false,
            was_bound: false,
            ticket_rejected: false,
            single_use: false,
        }
    }

    pub fn single_use(self, single_use: bool) -> Self {
        Self { single_use, ..self }
    }

    /// The `Proxy-Authorization` of the next leg.
    pub async fn next(&mut self, leg: &Leg<'_>) -> Result<Option<HeaderValue>, Failure> {
        if let State::NtlmChallenged(scheme, login, challenge) = mem::take(&mut self.state) {
            return self.answer_ntlm(scheme, login, &challenge, leg).map(Some);
        }
        if self.offer.is_none() {
            return match self.auth.remembered.get() {
                Some(Scheme::Digest) if self.single_use => Ok(None),
                Some(scheme) if !leg.logged_in => self.begin(scheme, leg).await,
                _ => Ok(None),
            };
        }
        for scheme in self.auth.schemes() {
            let offered = self.offer.as_ref().is_some_and(|offer| offer.has(scheme.name()));
            if offered
                && self.obstacles.iter().all(|(failed, _)| *failed != scheme)
                && let Some(field) = self.begin(scheme, leg).await?
            {
                if self.auth.remembered.get().is_none() {
                    self.auth.remembered.set(Some(scheme));
                }
                return Ok(Some(field));
            }
        }
        Err(self.impasse())
    }

    /// Whether the leg that [`next`](Self::next) prepared completes a login.
    pub fn is_decisive(&self) -> bool {
        matches!(self.state, State::Ticket(_) | State::Secret(..))
    }

    /// Whether the next leg means nothing on any connection but the last one.
    pub fn owns_connection(&self) -> bool {
        matches!(self.state, State::NtlmChallenged(..))
    }

    /// Whether the last connection is of no more use. Once NTLM or Negotiate has failed on one, squid
    /// takes no other scheme there.
    pub fn spoiled_connection(&self) -> bool {
        self.was_bound && !self.owns_connection()
    }

    /// The connection was closed before, or instead of, an answer. Fails if another is pointless.
    pub fn disconnected(&mut self) -> Result<(), Failure> {
        match mem::take(&mut self.state) {
            State::NtlmChallenged(..) if mem::replace(&mut self.was_cut_off, true) => {
                return Err(self.auth.failure("closes the connection in the middle of NTLM"));
            }
            State::Ticket(turn) => turn.refund(),
            // Some proxies close after a 407 without notice. Were the turn passed on, the requests
            // that wait for it would use up the logins on connections that are just as dead.
            State::Secret(Scheme::Basic | Scheme::Digest, Login { username, keys, turn }, _) => {
                self.spare = turn.extend().map(|turn| Login { username, keys, turn });
            }
            _ => {}
        }
        Ok(())
    }

    /// The leg that was prepared will not be sent.
    pub fn abandon(self) {
        match self.state {
            State::Ticket(turn) | State::Secret(_, Login { turn, .. }, _) => turn.refund(),
            _ => {}
        }
    }

    /// Takes in a 407. Fails if another leg is pointless.
    pub async fn challenged(&mut self, offer: Offer) -> Result<(), Failure> {
        let volunteered = self.offer.is_none();
        self.spare = None;
        self.was_bound = match &self.state {
            State::Nothing => false,
            State::Secret(scheme, ..) => scheme.binds_connection(),
            _ => true,
        };
        // An upstream that no longer offers a scheme has not looked at what was sent by it.
        let withdrawn = |scheme: Scheme| volunteered && !offer.has(scheme.name());
        match mem::take(&mut self.state) {
            State::Nothing | State::NtlmChallenged(..) => {}
            State::Ticket(turn) if withdrawn(Scheme::Kerberos) => turn.refund(),
            State::Ticket(turn) => {
                let what = format!("it rejected the ticket for {}", self.auth.service);
                let why =
                    turn.rejected(self.target, what.clone()).map_or(what, |it| it.to_string());
                self.obstacles.push((Scheme::Kerberos, why));
                self.ticket_rejected = true;
            }
            State::NtlmGreeting(scheme, login) => match offer.token(scheme.name()) {
                Some(token) if ntlm::Challenge::parse(&token).is_some() => {
                    self.state = State::NtlmChallenged(scheme, login, token);
                }
                _ if volunteered => {}
                _ if scheme == Scheme::NtlmInNegotiate => {
                    self.obstacles.push((scheme, "it takes only Kerberos there".into()));
                }
                _ => self.rejected(scheme, login, "NTLM, without a valid challenge").await?,
            },
            State::Secret(Scheme::Digest, login, _)
                if !self.was_stale && Nonce::offered(&offer).is_some_and(|it| it.is_renewal()) =>
            {
                self.was_stale = !volunteered;
                login.turn.refund();
            }
            // Not every upstream says `stale` of a nonce that it has forgotten.
            State::Secret(Scheme::Digest, login, _) if volunteered => {
                lock(&self.auth.nonces).clear();
                self.set_strong_rejected(true);
                login.turn.doubted();
            }
            State::Secret(Scheme::Basic, login, _) if withdrawn(Scheme::Basic) => {
                if self.auth.pinned == Auth::Basic {
                    let how = format!("Basic is pinned, but {}", offers(&offer));
                    self.rejected(Scheme::Basic, login, how).await?;
                } else {
                    login.turn.refund();
                }
            }
            State::Secret(scheme, login, _) => self.rejected(scheme, login, scheme).await?,
        }
        if self.auth.pinned == Auth::Auto && self.auth.remembered.get().is_some_and(withdrawn) {
            self.auth.remembered.set(None);
        }
        self.offer = Some(offer);
        self.challenges += 1;
        match self.challenges {
            ..=MAX_CHALLENGES => Ok(()),
            _ => Err(self.auth.failure("keeps asking for credentials, and never finishes a login")),
        }
    }

    /// Takes in any other status. Returns the scheme, if this leg logged in by one.
    pub fn answered(&mut self, status: StatusCode) -> Option<Scheme> {
        let (scheme, turn) = match mem::take(&mut self.state) {
            State::Ticket(turn) => (Scheme::Kerberos, turn),
            State::Secret(scheme, login, nonce) => {
                if let Some(nonce) = nonce {
                    let mut nonces = lock(&self.auth.nonces);
                    if nonces.len() < MAX_NONCES {
                        nonces.push(nonce);
                    }
                }
                (scheme, login.turn)
            }
            _ => return None,
        };
        // A proxy may refuse a site, or fail, before it looks at credentials; a 401 may be its own.
        if status == StatusCode::FORBIDDEN
            || (status.is_server_error() && self.offer.is_none())
            || (status == StatusCode::UNAUTHORIZED && turn.is_trial())
        {
            turn.refund();
            return None;
        }
        if turn.is_trial() && scheme.uses_password() {
            self.set_strong_rejected(false);
            self.report_fallback(scheme);
        }
        turn.accepted();
        self.auth.remembered.set(Some(scheme));
        Some(scheme)
    }

    async fn rejected(
        &self,
        scheme: Scheme,
        login: Login<'_>,
        how: impl Display,
    ) -> Result<(), Failure> {
        if scheme != Scheme::Basic {
            self.set_strong_rejected(true);
        }
        self.auth.rejected(login, self.target, how).await
    }

    /// No request fails, so nothing else would show that a keytab or a ticket is going unused.
    fn report_fallback(&self, scheme: Scheme) {
        let cause = self.obstacles.iter().find(|(failed, _)| *failed == Scheme::Kerberos);
        if let (Some((_, cause)), Some(kerberos)) = (cause, &self.auth.kerberos)
            && kerberos.looks_ready()
        {
            let upstream = &self.auth.upstream;
            tracing::warn!(%upstream, %scheme, %cause, "logged in without Kerberos");
        }
    }

    fn set_strong_rejected(&self, rejected: bool) {
        self.auth.account.iter().for_each(|it| it.strong_rejected.store(rejected, Relaxed));
    }

    fn stronger_was_rejected(&self) -> bool {
        let account = self.auth.account.as_ref();
        self.auth.pinned != Auth::Basic
            && (self.ticket_rejected || account.is_some_and(|it| it.strong_rejected.load(Relaxed)))
    }

    /// Why none of the offers can be taken up.
    fn impasse(&self) -> Failure {
        let offers = self.offer.as_ref().map(offers).unwrap_or_default();
        let mut detail = format!("wants credentials (407): {offers}");
        for (scheme, why) in &self.obstacles {
            _ = write!(detail, "; {scheme}: {why}");
        }
        let failure = self.auth.failure(detail);
        match (&self.auth.account, self.auth.pinned) {
            _ if self.auth.kerberos.is_none() => failure.and("give them under [pac_credentials]"),
            (None, Auth::Negotiate) => failure,
            (None, _) => failure.and("set `username` and `password`, or a `keytab`"),
            _ if let Some(scheme) = self.lacks_secret_for() => failure.and(match scheme {
                Scheme::Digest | Scheme::Basic => {
                    format!("{scheme} needs a password, and none is set")
                }
                _ => format!("{scheme} needs a password or `nt_hash`, and neither is set"),
            }),
            _ if !self.obstacles.is_empty() => failure,
            (Some(_), Auth::Auto) => {
                failure.and("the credentials that are set serve none of those")
            }
            (Some(_), _) => failure.and("`auth` pins another scheme"),
        }
    }

    /// A scheme that is offered and allowed, but that the account's secrets do not serve.
    fn lacks_secret_for(&self) -> Option<Scheme> {
        let offer = self.offer.as_ref()?;
        Scheme::allowed_by(self.auth.pinned).iter().copied().find(|&scheme| {
            offer.has(scheme.name()) && self.auth.schemes().all(|usable| usable != scheme)
        })
    }
}

fn offers(offer: &Offer) -> String {
    match offer.schemes().join(", ") {
        none if none.is_empty() => "it names no scheme".into(),
        schemes => format!("it offers {schemes}"),
    }
}
