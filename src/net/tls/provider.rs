//! What both sides of TLS have in common.

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;

/// The only protocol that is offered.
pub const ALPN: &[u8] = b"http/1.1";

/// The first byte of a handshake record.
pub const HANDSHAKE: u8 = 0x16;

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
