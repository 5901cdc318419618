//! Request heads, answers to CONNECT, chunked bodies, and a redirected client's first bytes.

use std::net::{Ipv4Addr, SocketAddr};

use ::http::Uri;

use super::checks::{assert_canonical, assert_one_line};
use crate::inbound::head::{Head, redirected_target};
use crate::inbound::sniff::SniffedHost;
use crate::inbound::socks4;
use crate::net::http::Framing;
use crate::target::Host;
use crate::upstream::reply::Reply;

const VIA: &str = "1.1 firsthop";

pub fn http(bytes: &[u8]) {
    // The last byte chooses where the network cuts the message.
    let cut = bytes.last().map_or(1, |&byte| usize::from(byte) + 1);
    let dialled = SocketAddr::from((Ipv4Addr::LOCALHOST, 80));
    request(bytes, cut, None);
    request(bytes, cut, Some(dialled));
    sniff(bytes, cut, dialled);
    socks4(bytes, cut);
    reply(bytes, cut);
    chunked(bytes, cut);
}

fn request(bytes: &[u8], cut: usize, original: Option<SocketAddr>) {
    let (head, length) = match Head::parse(bytes, VIA, original) {
        Ok(Some(parsed)) => parsed,
        Ok(None) => return,
        Err(failure) => return assert_one_line(&failure.to_string()),
    };
    assert_ends_at(length, bytes, cut, |bytes| {
        Head::parse(bytes, VIA, original).ok().map(|head| head.map(|(_, length)| length))
    });
    assert_canonical(&head.target);

    // Nothing that a client sends adds a line of its own to our CONNECT.
    for line in head.fields.split_inclusive(|&byte| byte == b'\n') {
        assert!(line.starts_with(b"User-Agent: ") || line.starts_with(b"Via: "));
        assert!(line.strip_suffix(b"\r\n").is_some_and(|line| !line.contains(&b'\r')));
    }
    assert!(head.fields.ends_with(format!("Via: {VIA}\r\n").as_bytes()));

    // The rules judge the host that hyper will name.
    if head.plain.is_some() && original.is_none() {
        let bytes = head.escaped_head.as_deref().unwrap_or(bytes);
        let uri = bytes.split(|&byte| byte == b' ').nth(1).and_then(|it| Uri::try_from(it).ok());
        let uri = uri.expect("hyper takes the URI");
        assert_eq!(uri.host().map(str::parse::<Host>), Some(Ok(head.target.host)));
        assert!(uri.port_u16().is_none_or(|port| port == head.target.port));
    }
}

fn socks4(bytes: &[u8], cut: usize) {
    match socks4::parse(bytes) {
        Ok(Some((target, length))) => {
            assert_canonical(&target);
            assert!(matches!(socks4::parse(&bytes[..cut.min(length - 1)]), Ok(None)));
            assert_eq!(socks4::parse(&bytes[..length]).ok().flatten(), Some((target, length)));
        }
        Ok(None) => assert!(bytes.len() < 8 + 2 * 256, "a request has a bound"),
        Err(failure) => assert_one_line(&failure.to_string()),
    }
}

fn sniff(bytes: &[u8], cut: usize, dialled: SocketAddr) {
    let whole = SniffedHost::parse(bytes, VIA);
    if let Some(early) = SniffedHost::parse(&bytes[..cut.min(bytes.len())], VIA) {
        assert_eq!(Some(early), whole);
    }
    assert_canonical(&redirected_target(
        whole.as_ref().and_then(SniffedHost::name).cloned(),
        dialled,
    ));
}

fn reply(bytes: &[u8], cut: usize) {
    let Ok(Some((reply, length))) = Reply::parse(bytes) else { return };
    assert_ends_at(length, bytes, cut, |bytes| {
        Reply::parse(bytes).ok().map(|reply| reply.map(|(_, length)| length))
    });
    assert_eq!(reply.challenge.is_some(), reply.status.as_u16() == 407);
    assert!(!reply.location.unwrap_or_default().contains(['?', '#']), "a query may hold a token");
    if let Some(body) = reply.challenge.and_then(|challenge| challenge.body) {
        assert_any_split(body, &bytes[length..], cut);
    }
}

/// A head ends in a blank line, as its reader assumes. Less of it is neither a head nor an error.
fn assert_ends_at(
    length: usize,
    bytes: &[u8],
    cut: usize,
    length_of: impl Fn(&[u8]) -> Option<Option<usize>>,
) {
    let head = &bytes[..length];
    assert!(head.ends_with(b"\n\n") || head.ends_with(b"\n\r\n"));
    assert_eq!(length_of(head), Some(Some(length)));
    for shorter in [cut % length, length - 1] {
        assert_eq!(length_of(&head[..shorter]), Some(None));
    }
}

fn chunked(bytes: &[u8], cut: usize) {
    let field = httparse::Header { name: "Transfer-Encoding", value: b"chunked" };
    let start = Framing::declared(&[field]).ok().flatten().expect("chunked is known");
    assert_any_split(start, bytes, cut);

    // No content ends a body early, or draws the next message into it.
    let mut coded = Vec::new();
    for chunk in bytes.chunks(cut) {
        coded.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    coded.extend(b"0\r\n\r\n");
    let length = coded.len();
    coded.extend(bytes);
    assert_eq!(advance(start, &coded, cut), Ok((Framing::EMPTY, length)));
}

fn assert_any_split(body: Framing, bytes: &[u8], cut: usize) {
    let whole = advance(body, bytes, usize::MAX);
    assert_eq!(advance(body, bytes, 1), whole);
    assert_eq!(advance(body, bytes, cut), whole);
}

fn advance(mut body: Framing, bytes: &[u8], step: usize) -> Result<(Framing, usize), &'static str> {
    let taken = bytes.chunks(step).map(|piece| body.advance(piece)).sum::<Result<usize, _>>()?;
    Ok((body, taken))
}
