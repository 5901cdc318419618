//! An upstream's challenges, and the answers to them.

use base64::prelude::{BASE64_STANDARD, Engine as _};

use super::checks::assert_one_line;
use crate::upstream::auth::digest::Nonce;
use crate::upstream::auth::{Offer, ntlm};

pub fn login(bytes: &[u8]) {
    let fields = || bytes.split(|&byte| byte == b'\n');
    let offer = Offer::parse(fields());
    offer.schemes().iter().for_each(|scheme| assert_one_line(scheme));
    digest(&offer);
    offer.token("NTLM").iter().for_each(|message| authenticate(message));
    authenticate(bytes);

    // No field hides a later one.
    assert!(Offer::parse(fields().chain([&b"Basic realm=\"a\""[..]])).has("basic"));
    let field = format!("Basic realm=\"a, b\", NTLM {}", BASE64_STANDARD.encode(bytes));
    assert_eq!(Offer::parse([field.as_bytes()]).token("ntlm").unwrap_or_default(), bytes);
}

/// What is echoed of a challenge stays inside its quotes.
fn digest(offer: &Offer) {
    let Some(mut nonce) = Nonce::offered(offer) else { return };
    let Ok(answer) = nonce.answer("me", "password", "CONNECT", "origin:443") else { return };
    let sent = Offer::parse([answer.as_bytes()]);
    assert_eq!(sent.schemes(), ["Digest"], "{answer:?}");
    let params = || sent.of("Digest").flat_map(|it| &it.params);
    for name in ["username", "realm", "nonce", "uri", "response"] {
        assert_eq!(params().filter(|(key, _)| key == name).count(), 1, "{answer:?}");
    }
    assert!(params().any(|(key, value)| key == "uri" && value == b"origin:443"), "{answer:?}");
}

/// The AUTHENTICATE_MESSAGE is well formed, and vouches only for our own service and binding.
fn authenticate(challenge: &[u8]) {
    let login = ntlm::Login {
        username: r"CORP\me",
        key: &[7; 16],
        service: "HTTP/proxy",
        binding: Some(b"binding"),
    };
    let Some(message) = ntlm::Challenge::parse(challenge).and_then(|it| it.answer(&login)) else {
        return;
    };
    let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |sum, &b| sum << 8 | usize::from(b));

    let mut end = 88;
    let parts = [12, 20, 28, 36, 44, 52].map(|at| {
        let start = number(&message[at + 4..at + 8]);
        assert_eq!(start, end);
        end += number(&message[at..at + 2]);
        &message[start..end]
    });
    assert_eq!(end, message.len());

    // The proof and the fixed part of the blob come before the attributes.
    let (mut info, mut attributes) = (&parts[1][44..], Vec::new());
    while number(&info[..2]) != 0 {
        let (value, rest) = info[4..].split_at(number(&info[2..4]));
        attributes.push((number(&info[..2]), value));
        info = rest;
    }
    assert_eq!(info, [0; 8]);
    let values = |id: usize| attributes.iter().filter(move |it| it.0 == id).map(|it| it.1);
    let service: Vec<u8> = login.service.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(values(9).eq([&service[..]]));
    assert_eq!(values(10).count(), 1);
}
