//! The messages of SOCKS4, and of SOCKS4a, which lets a client send a name.

use std::net::Ipv4Addr;

use crate::failure::{Cause, Failure, Hop, Phase};
use crate::net::Stream;
use crate::target::{Host, Invalid, Target};

pub const VERSION: u8 = 4;
pub const GRANTED: [u8; 8] = [0, 0x5a, 0, 0, 0, 0, 0, 0];
/// SOCKS4 has no codes for the causes that a proxy meets.
pub const REJECTED: [u8; 8] = [0, 0x5b, 0, 0, 0, 0, 0, 0];

const CONNECT: u8 = 1;
/// The longest user or name, as in SOCKS5.
const MAX_TEXT: usize = 255;

/// Reads a request. Whatever follows it stays in the stream.
pub async fn read(stream: &mut Stream) -> Result<Target, Failure> {
    loop {
        if let Some((target, length)) = parse(stream.ahead())? {
            stream.consume(length);
            return Ok(target);
        }
        match stream.fill().await {
            Ok(0) => return Err(Failure::client(Cause::Malformed, "left in mid-request")),
            Ok(_) => {}
            Err(error) => return Err(Failure::io(Hop::Client, Phase::Request, &error)),
        }
    }
}

/// Gives the target and the length of the request, once `bytes` hold all of it.
pub fn parse(bytes: &[u8]) -> Result<Option<(Target, usize)>, Failure> {
    let Some((&[_, command, high, low, a, b, c, d], rest)) = bytes.split_first_chunk() else {
        return Ok(None);
    };
    if command != CONNECT {
        let why = "asked for a SOCKS4 command other than CONNECT";
        return Err(Failure::client(Cause::UnsupportedCommand, why));
    }
    // The user's name comes with no password, so it proves nothing.
    let Some((_user, mut rest)) = text(rest)? else { return Ok(None) };
    let host = match [a, b, c, d] {
        [0, 0, 0, 1..=255] => {
            let Some((name, after)) = text(rest)? else { return Ok(None) };
            rest = after;
            str::from_utf8(name).map_err(|_| Invalid::Character).and_then(str::parse)
        }
        address => Ok(Host::Ip(Ipv4Addr::from(address).into())),
    };
    let target = match u16::from_be_bytes([high, low]) {
        0 => Err(Invalid::Port),
        port => host.map(|host| Target { host, port }),
    };
    let bad = |why| Failure::client(Cause::Malformed, format_args!("named a bad target: {why}"));
    Ok(Some((target.map_err(bad)?, bytes.len() - rest.len())))
}

/// A text that ends in a zero byte, and what follows it.
type Split<'a> = (&'a [u8], &'a [u8]);

fn text(bytes: &[u8]) -> Result<Option<Split<'_>>, Failure> {
    match bytes.iter().take(MAX_TEXT + 1).position(|&byte| byte == 0) {
        Some(end) => Ok(Some((&bytes[..end], &bytes[end + 1..]))),
        None if bytes.len() <= MAX_TEXT => Ok(None),
        None => Err(Failure::client(Cause::Malformed, "sent a SOCKS4 user or name over 255 bytes")),
    }
}
