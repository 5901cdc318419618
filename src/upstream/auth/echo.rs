//! Finds our own credentials in what an upstream says, as some repeat the request in an error.

use http::HeaderValue;
use percent_encoding::percent_decode;

/// Takes the place of a text that repeats them.
pub const HIDDEN: &str = "(hidden: it repeats our credentials)";

/// So many characters of a token in a row are no accident.
pub const PIECE: usize = 8;
/// How much of a token is looked for. One that is cut short still has its beginning.
const MAX_SEARCHED: usize = 128;

/// The secret part of a `Proxy-Authorization`, without its padding.
pub fn token(authorization: &HeaderValue) -> &[u8] {
    let mut words = authorization.as_bytes().split(|&byte| byte == b' ');
    // The rest of a Digest field, such as the URI, may well appear in an honest answer.
    let response = words.clone().find_map(|word| word.strip_prefix(b"response=\""));
    let token = response.or(words.nth(1)).unwrap_or_default();
    token.split(|byte| b"=\"".contains(byte)).next().unwrap_or_default()
}

/// Whether `text` holds all of `secret`.
pub fn holds(text: &[u8], secret: &[u8]) -> bool {
    !secret.is_empty() && text.windows(secret.len()).any(|it| it.eq_ignore_ascii_case(secret))
}

/// Whether `text` holds `password` or a piece of one of `tokens`, even in percent-encoding.
pub fn resembles<'a>(
    text: &[u8],
    password: &'a [u8],
    tokens: impl IntoIterator<Item = &'a [u8]>,
) -> bool {
    let decoded: Vec<u8> = percent_decode(text).collect();
    let pieces = tokens.into_iter().flat_map(|token| {
        token[..token.len().min(MAX_SEARCHED)].windows(token.len().clamp(1, PIECE))
    });
    holds(text, password) || pieces.chain([password]).any(|piece| holds(&decoded, piece))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_found_however_they_are_repeated() {
        let basic = HeaderValue::from_static("Basic YW5uOnM+Y3JldCE=");
        let digest = HeaderValue::from_static(
            r#"Digest uri="a.example:443", response="6629fae49393a053", nc=00000001"#,
        );
        for (text, is_echo) in [
            ("Bad header Basic YW5uOnM+Y3JldCE=", true),
            ("got yw5uonm+y3...", true),
            ("http://portal/YW5uOnM%2BY3JldCE%3D", true),
            ("no such login ann:s>cret!", true),
            ("wrong response 6629fae49393a053", true),
            ("a.example:443 is blocked for ann by Basic policy", false),
            ("", false),
        ] {
            let tokens = [token(&basic), token(&digest)];
            assert_eq!(resembles(text.as_bytes(), b"s>cret!", tokens), is_echo, "{text}");
        }
        assert!(!resembles(b"Forbidden", b"", [&b""[..]]));
    }
}
