//! A user and a password, shared by every upstream that is given them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use http::HeaderValue;
use secrecy::{ExposeSecret, SecretBox, SecretString};
use tokio::task::spawn_blocking;

use super::attempts::Event;
use super::limiter::LoginLimiter;
use super::ntlm;
use crate::config::{Credentials, Secret};

pub struct Account {
    username: String,
    pub limiter: LoginLimiter,
    /// A scheme stronger than Basic was rejected, and none has been accepted since.
    pub strong_rejected: AtomicBool,
    password: Option<Secret>,
    nt_hash: Option<Secret>,
    keys: ArcSwapOption<Keys>,
    /// There has been a reload since the password was read.
    is_stale: AtomicBool,
    /// Held while the secrets are read, so that a stuck file system costs one thread.
    reading: tokio::sync::Mutex<()>,
}

/// The secret in each form that a scheme needs.
pub struct Keys {
    pub username: String,
    pub password: SecretString,
    pub nt_hash: SecretBox<[u8; 16]>,
    pub basic: HeaderValue,
}

impl Account {
    /// `None` without a user, or if the user is only there for Kerberos.
    pub fn new(credentials: &Credentials) -> Option<Self> {
        let Credentials { username, password, nt_hash, keytab, .. } = credentials.clone();
        // A user alone has an empty password: some proxies take a token as the name.
        let has_secret = password.is_some() || nt_hash.is_some() || keytab.is_none();
        Some(Self {
            username: username.filter(|_| has_secret)?,
            limiter: LoginLimiter::default(),
            is_stale: false.into(),
            strong_rejected: false.into(),
            password,
            nt_hash,
            keys: None.into(),
            reading: ().into(),
        })
    }

    /// Whether a failed login of one counts against the other.
    pub fn is(&self, other: &Self) -> bool {
        let same = |ours: &Option<Secret>, theirs: &Option<Secret>| match (ours, theirs) {
            (Some(Secret::Inline(a)), Some(Secret::Inline(b))) => {
                a.expose_secret() == b.expose_secret()
            }
            (Some(Secret::File(a)), Some(Secret::File(b))) => a == b,
            (a, b) => a.is_none() && b.is_none(),
        };
        self.username == other.username
            && same(&self.password, &other.password)
            && same(&self.nt_hash, &other.nt_hash)
    }

    pub fn has_secret(&self) -> bool {
        self.password.is_some() || self.nt_hash.is_some()
    }

    /// An NT hash alone serves only NTLM.
    pub fn has_password(&self) -> bool {
        self.password.is_some() || self.nt_hash.is_none()
    }

    /// Ends any pause, and has the next login read the password again.
    pub fn reloaded(&self) {
        self.limiter.on(Event::Reloaded);
        self.strong_rejected.store(false, Relaxed);
        self.is_stale.store(true, Relaxed);
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale.load(Relaxed)
    }

    /// `None` until [`refresh`](Self::refresh) has worked once.
    pub fn keys(&self) -> Option<Arc<Keys>> {
        self.keys.load_full()
    }

    /// Reads the secret again, and ends any pause if it has changed. A file that can no longer be
    /// read, perhaps because it is being rewritten, leaves the last secret in use.
    pub async fn refresh(&self) -> Result<(), String> {
        let _reading = self.reading.lock().await;
        self.is_stale.store(false, Relaxed);
        let old = self.keys();
        let password = match self.password.clone() {
            Some(file @ Secret::File(_)) => {
                spawn_blocking(move || file.read()).await.map_err(|error| error.to_string())?
            }
            _ if old.is_some() => return Ok(()),
            inline => inline.map_or_else(|| Ok("".into()), |secret| secret.read()),
        };
        match (password, old) {
            (Ok(new), Some(old)) if new.expose_secret() == old.password.expose_secret() => {}
            (Ok(new), _) => {
                self.keys.store(Some(Arc::new(self.derive(new)?)));
                self.limiter.on(Event::SecretChanged);
            }
            (Err(_), Some(_)) => {}
            (Err(why), None) => return Err(why),
        }
        Ok(())
    }

    fn derive(&self, password: SecretString) -> Result<Keys, String> {
        let nt_hash = match &self.nt_hash {
            Some(hex) => u128::from_str_radix(hex.read()?.expose_secret(), 16)
                .map_err(|_| "the NT hash is not hexadecimal")?
                .to_be_bytes(),
            None => ntlm::nt_hash(password.expose_secret()),
        };
        let pair = SecretString::from(format!("{}:{}", self.username, password.expose_secret()));
        let basic = field("Basic", pair.expose_secret().as_bytes());
        Ok(Keys {
            username: self.username.clone(),
            password,
            nt_hash: Box::new(nt_hash).into(),
            basic,
        })
    }
}

/// A value of `Proxy-Authorization` that holds one token.
pub fn field(scheme: &str, token: &[u8]) -> HeaderValue {
    let text = format!("{scheme} {}", BASE64_STANDARD.encode(token));
    let mut value = HeaderValue::try_from(text).expect("base64 is a valid field value");
    value.set_sensitive(true);
    value
}
