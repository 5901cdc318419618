//! Reads a message's head, and leaves it and whatever follows in the stream.

use std::io;

use crate::net::stream::Stream;

/// The most fields in one head.
pub const MAX_FIELDS: usize = 512;

pub enum Error<E> {
    Io(io::Error),
    TooLarge,
    Parse(E),
}

/// Reads until `parse`, given all the bytes so far, finds a head. It gives the head's length too.
pub async fn read<T, E>(
    stream: &mut Stream,
    limit: usize,
    mut parse: impl FnMut(&[u8]) -> Result<Option<(T, usize)>, E>,
) -> Result<(T, usize), Error<E>> {
    let mut seen = 0_usize;
    loop {
        if seen == 0 {
            has_begun(stream);
        }
        let bytes = &stream.ahead()[..stream.ahead().len().min(limit)];
        // Parsing the first piece refuses nonsense at once. Parsing every later one would let a
        // peer that drips its head cost quadratic time.
        if (seen == 0 || has_blank_line(&bytes[seen.saturating_sub(2)..]))
            && let Some(head) = parse(bytes).map_err(Error::Parse)?
        {
            return Ok(head);
        }
        seen = bytes.len();
        if seen == limit {
            return Err(Error::TooLarge);
        }
        if stream.fill().await.map_err(Error::Io)? == 0 {
            return Err(Error::Io(io::ErrorKind::UnexpectedEof.into()));
        }
    }
}

/// Drops the empty lines that may come before a head (RFC 9112, 2.2), and says whether more is there.
pub fn has_begun(stream: &mut Stream) -> bool {
    while let [b'\r' | b'\n', ..] = stream.ahead() {
        stream.consume(1);
    }
    !stream.ahead().is_empty()
}

fn has_blank_line(bytes: &[u8]) -> bool {
    bytes.windows(2).any(|pair| pair == b"\n\n") || bytes.windows(3).any(|three| three == b"\n\r\n")
}
