//! A proxy's answer to a request that hyper does not carry.

use std::mem::MaybeUninit;

use http::StatusCode;

use super::auth::Offer;
use crate::net::Stream;
use crate::net::http::{Framing, MAX_FIELDS};
use crate::target::without_secrets;

/// The longest body of a 407 that is read past, to keep its connection.
pub const MAX_CHALLENGE_BODY: usize = 1 << 20;

/// The head of a proxy's answer.
pub struct Reply {
    pub status: StatusCode,
    /// Empty for a success, where nobody reads it.
    pub reason: String,
    pub location: Option<String>,
    pub challenge: Option<Box<Challenge>>,
}

/// What matters of a 407.
pub struct Challenge {
    pub offer: Offer,
    /// Its body, unless the connection ends with it.
    pub body: Option<Framing>,
}

impl Reply {
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, httparse::Error> {
        let mut fields = [const { MaybeUninit::uninit() }; MAX_FIELDS];
        let mut head = httparse::Response::new(&mut []);
        let parsed = httparse::ParserConfig::default()
            .allow_multiple_spaces_in_response_status_delimiters(true)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .parse_response_with_uninit_headers(&mut head, bytes, &mut fields)?;
        let httparse::Status::Complete(length) = parsed else { return Ok(None) };
        let status = head.code.and_then(|code| StatusCode::from_u16(code).ok());
        let status = status.ok_or(httparse::Error::Status)?;
        let location =
            head.headers.iter().find(|field| field.name.eq_ignore_ascii_case("location"));
        let reason = head.reason.filter(|_| !status.is_success()).unwrap_or_default().to_owned();
        let location = location.map(|field| without_secrets(&String::from_utf8_lossy(field.value)));
        let challenge = (status == StatusCode::PROXY_AUTHENTICATION_REQUIRED)
            .then(|| Box::new(Challenge::read(&head)));
        Ok(Some((Self { status, reason, location, challenge }, length)))
    }
}

impl Challenge {
    fn read(head: &httparse::Response) -> Self {
        let values = |name| {
            let named = head.headers.iter().filter(move |it| it.name.eq_ignore_ascii_case(name));
            named.map(|field| field.value)
        };
        let says = |option: &str| {
            let values = values("connection").chain(values("proxy-connection"));
            let mut options = values.flat_map(|value| value.split(|&byte| byte == b','));
            options.any(|it| it.trim_ascii().eq_ignore_ascii_case(option.as_bytes()))
        };
        let offer = Offer::parse(values("proxy-authenticate"));
        // A proxy that goes on with a handshake means to keep the connection, however it frames that.
        let goes_on = offer.token("NTLM").or_else(|| offer.token("Negotiate")).is_some();
        let is_kept = !says("close") && (head.version == Some(1) || says("keep-alive") || goes_on);
        let body =
            Framing::declared(head.headers).ok().flatten().or(goes_on.then_some(Framing::EMPTY));
        Self { offer, body: body.filter(|_| is_kept) }
    }
}

/// Reads past a body, and says whether `stream` can carry another request.
pub async fn skip(stream: &mut Stream, mut body: Framing) -> bool {
    let mut skipped = 0;
    while let Ok(count) = body.advance(stream.ahead()) {
        stream.consume(count);
        skipped += count;
        if body.is_done() {
            return stream.ahead().is_empty();
        }
        if skipped > MAX_CHALLENGE_BODY || !matches!(stream.fill().await, Ok(1..)) {
            break;
        }
    }
    false
}
