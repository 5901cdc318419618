//! What a 407 offers: the `Proxy-Authenticate` fields (RFC 9110, 11.3), read leniently.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD_NO_PAD;

/// Every challenge of one answer, in order.
#[derive(Debug, Default)]
pub struct Offer(Vec<Challenge>);

#[derive(Debug)]
pub struct Challenge {
    scheme: String,
    token: Option<String>,
    /// Names and values. A value has lost its quotes and escapes, and is in no known encoding.
    pub params: Vec<(String, Vec<u8>)>,
}

impl Offer {
    /// Skips what makes no sense, so that one odd challenge does not hide the others.
    pub fn parse<'a>(fields: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut challenges: Vec<Challenge> = Vec::new();
        for field in fields {
            // One character for each byte, so that a value can be given back as it came.
            let field: String = field.iter().copied().map(char::from).collect();
            for element in elements(&field) {
                match (param(element), challenges.last_mut()) {
                    (Some(param), Some(challenge)) => challenge.params.push(param),
                    (Some(_), None) => {}
                    (None, _) => challenges.extend(Challenge::begin(element)),
                }
            }
        }
        Self(challenges)
    }

    pub fn of<'a>(&'a self, scheme: &'a str) -> impl Iterator<Item = &'a Challenge> {
        self.0.iter().filter(move |challenge| challenge.scheme.eq_ignore_ascii_case(scheme))
    }

    pub fn has(&self, scheme: &str) -> bool {
        self.of(scheme).next().is_some()
    }

    /// The decoded token with which `scheme` continues a handshake.
    pub fn token(&self, scheme: &str) -> Option<Vec<u8>> {
        let token = self.of(scheme).find_map(|challenge| challenge.token.as_ref())?;
        BASE64_STANDARD_NO_PAD.decode(token.trim_end_matches('=')).ok()
    }

    /// The names of the schemes, each once, as the upstream spells them.
    pub fn schemes(&self) -> Vec<String> {
        const MAX_NAMES: usize = 8;
        let mut names: Vec<String> = Vec::new();
        for Challenge { scheme, .. } in &self.0 {
            if names.len() < MAX_NAMES
                && !names.iter().any(|name| name.eq_ignore_ascii_case(scheme))
            {
                names.push(scheme.clone());
            }
        }
        names
    }
}

impl Challenge {
    pub fn param(&self, name: &str) -> Option<&[u8]> {
        self.params.iter().find(|(key, _)| key == name).map(|(_, value)| &value[..])
    }

    /// Reads a scheme, and the token or first parameter after it.
    fn begin(element: &str) -> Option<Self> {
        let (scheme, rest) = element.split_once([' ', '\t']).unwrap_or((element, ""));
        let rest = rest.trim_ascii();
        let bare = rest.trim_end_matches('=');
        let token = (!bare.is_empty() && !bare.contains('=')).then(|| rest.to_owned());
        let params = token.is_none().then(|| param(rest)).flatten().into_iter().collect();
        is_token(scheme).then(|| Self { scheme: scheme.to_owned(), token, params })
    }
}

/// Splits at the commas outside quotes.
fn elements(field: &str) -> impl Iterator<Item = &str> {
    let (mut quoted, mut escaped) = (false, false);
    let separates = move |c| {
        match c {
            _ if escaped => escaped = false,
            '\\' => escaped = quoted,
            '"' => quoted = !quoted,
            _ => return c == ',' && !quoted,
        }
        false
    };
    field.split(separates).map(str::trim_ascii)
}

fn param(element: &str) -> Option<(String, Vec<u8>)> {
    let (name, value) = element.split_once('=')?;
    let (name, value) = (name.trim_ascii_end(), value.trim_ascii_start());
    let value = value.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(value);
    is_token(name).then(|| (name.to_ascii_lowercase(), unescaped(value)))
}

fn unescaped(value: &str) -> Vec<u8> {
    let mut bytes = value.chars().map(|c| c as u8);
    let next =
        || bytes.next().and_then(|byte| if byte == b'\\' { bytes.next() } else { Some(byte) });
    std::iter::from_fn(next).collect()
}

fn is_token(text: &str) -> bool {
    let allowed = |b: u8| b.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&b);
    !text.is_empty() && text.bytes().all(allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(fields: &[&str]) -> Offer {
        Offer::parse(fields.iter().map(|field| field.as_bytes()))
    }

    #[test]
    fn challenges_are_found_within_and_across_fields() {
        let offer = offer(&[
            r#"Negotiate, ntlm,, Basic realm="a, \"NotAScheme\", b", charset = UTF-8"#,
            r#"Digest Realm="", qop="auth,auth-int", NTLM"#,
        ]);
        let params = |scheme| {
            let params = offer.of(scheme).flat_map(|challenge| &challenge.params);
            params
                .map(|(name, value)| format!("{name}={}", String::from_utf8_lossy(value)))
                .collect::<Vec<_>>()
        };

        assert_eq!(offer.schemes(), ["Negotiate", "ntlm", "Basic", "Digest"]);
        assert_eq!(params("basic"), [r#"realm=a, "NotAScheme", b"#, "charset=UTF-8"]);
        assert_eq!(params("digest"), ["realm=", "qop=auth,auth-int"]);
    }

    #[test]
    fn token_is_told_from_a_parameter_whatever_its_padding() {
        for (field, token) in [
            ("NTLM YQ==, Basic realm=x", Some(&b"a"[..])),
            ("Basic realm=x, NTLM YWI=", Some(b"ab")),
            ("NTLM, NTLM\tYWI", Some(b"ab")),
            ("NTLM realm=YWJj", None),
            ("NTLM !!!", None),
            ("NTLM", None),
        ] {
            assert_eq!(offer(&[field]).token("NTLM").as_deref(), token, "{field}");
        }
    }

    #[test]
    fn text_in_any_encoding_is_kept_and_hides_no_scheme() {
        for realm in ["Büro, voilà".as_bytes(), b"B\xfcro\xa0", b"\xe2"] {
            let offer = Offer::parse([&[b"Basic realm=\"", realm, b"\", NTLM"].concat()[..]]);

            assert_eq!(offer.schemes(), ["Basic", "NTLM"]);
            assert_eq!(offer.of("Basic").next().unwrap().param("realm"), Some(realm));
        }
    }

    #[test]
    fn odd_challenge_does_not_hide_the_next() {
        let fields = [&b"a=b, \"\x1b, ="[..], b"Basic realm=\"B\xfcro", b"", b"NTLM"];
        assert_eq!(Offer::parse(fields).schemes(), ["Basic", "NTLM"]);
    }
}
