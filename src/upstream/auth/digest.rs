//! Digest (RFC 7616), over bytes: a realm is hashed and sent back in whatever encoding it came in.

use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, SHA512_256, digest};
use data_encoding::HEXLOWER;
use http::HeaderValue;
use md5::{Digest as _, Md5};

use super::challenge::{Challenge, Offer};

/// A nonce of the upstream's, and how often it was used.
pub struct Nonce {
    value: Vec<u8>,
    realm: Vec<u8>,
    opaque: Option<Vec<u8>>,
    algorithm: Algorithm,
    /// Without it, the exchange is that of RFC 2069.
    has_qop: bool,
    hashes_user: bool,
    is_renewal: bool,
    count: u32,
}

#[derive(Clone, Copy)]
struct Algorithm {
    name: &'static str,
    hash: Hash,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Hash {
    Md5,
    Sha256,
    Sha512_256,
}

impl Nonce {
    /// From the strongest Digest challenge that can be answered.
    pub fn offered(offer: &Offer) -> Option<Self> {
        let usable = offer.of("Digest").filter_map(Self::read);
        usable.min_by_key(|nonce| nonce.algorithm.hash == Hash::Md5)
    }

    fn read(challenge: &Challenge) -> Option<Self> {
        let says = |name| challenge.param(name).is_some_and(|it| it.eq_ignore_ascii_case(b"true"));
        let qop = challenge.param("qop");
        // `auth-int` alone would need the whole body before the head could be sent.
        let is_auth = |option: &[u8]| option.trim_ascii().eq_ignore_ascii_case(b"auth");
        qop.is_none_or(|qop| qop.split(|&byte| byte == b',').any(is_auth)).then_some(Self {
            value: challenge.param("nonce")?.into(),
            realm: challenge.param("realm")?.into(),
            opaque: challenge.param("opaque").map(Vec::from),
            algorithm: Algorithm::named(challenge.param("algorithm").unwrap_or(b"MD5"))?,
            has_qop: qop.is_some(),
            hashes_user: says("userhash"),
            is_renewal: says("stale"),
            count: 0,
        })
    }

    /// Whether the upstream says that only the previous nonce was wrong, not the password.
    pub fn is_renewal(&self) -> bool {
        self.is_renewal
    }

    pub fn is(&self, other: &Self) -> bool {
        self.value == other.value
    }

    /// The value of `Proxy-Authorization` for one request.
    pub fn answer(
        &mut self,
        username: &str,
        password: &str,
        method: &str,
        uri: &str,
    ) -> Result<HeaderValue, &'static str> {
        let cnonce = self.cnonce().ok_or("the system gives no random numbers")?;
        self.count = self.count.checked_add(1).ok_or("its nonce is used up")?;
        let field = self.field([username, password, method, uri, &cnonce].map(str::as_bytes));
        let mut field = HeaderValue::try_from(field)
            .map_err(|_| "the user or the challenge holds a control character")?;
        field.set_sensitive(true);
        Ok(field)
    }

    /// For a `-sess` algorithm, some servers derive the session key from the first cnonce and others
    /// from each request's. One cnonce for each nonce suits both, even when requests overlap.
    fn cnonce(&self) -> Option<String> {
        static KEY: LazyLock<Option<[u8; 16]>> = LazyLock::new(|| crate::sys::random().ok());
        let sum = digest(&SHA256, &[&KEY.as_ref()?[..], &self.value].concat());
        Some(HEXLOWER.encode(&sum.as_ref()[..16]))
    }

    fn field(&self, [user, password, method, uri, cnonce]: [&[u8]; 5]) -> Vec<u8> {
        let Self { value: nonce, realm, algorithm: Algorithm { name, hash }, .. } = self;
        let count = format!("{:08x}", self.count);
        let mut who = hash.of(&[user, realm, password]);
        let is_session = name.ends_with("-sess");
        if is_session {
            who = hash.of(&[&who, nonce, cnonce]);
        }
        let what = hash.of(&[method, uri]);
        let response = match self.has_qop {
            true => hash.of(&[&who, nonce, count.as_bytes(), cnonce, b"auth", &what]),
            false => hash.of(&[&who, nonce, &what]),
        };

        // Any name goes as it is, in UTF-8: squid does not know the RFC's `username*`.
        let hashed = self.hashes_user.then(|| hash.of(&[user, realm]));
        let mut params = vec![
            quoted("username", hashed.as_deref().unwrap_or(user)),
            quoted("realm", realm),
            quoted("uri", uri),
            quoted("nonce", nonce),
            quoted("response", &response),
        ];
        params.extend((self.has_qop || *name != "MD5").then(|| format!("algorithm={name}").into()));
        params.extend(self.has_qop.then(|| format!("qop=auth, nc={count}").into()));
        params.extend((self.has_qop || is_session).then(|| quoted("cnonce", cnonce)));
        params.extend(self.opaque.as_ref().map(|opaque| quoted("opaque", opaque)));
        params.extend(self.hashes_user.then(|| "userhash=true".into()));
        [b"Digest ", &params.join(&b", "[..])[..]].concat()
    }
}

impl Algorithm {
    fn named(name: &[u8]) -> Option<Self> {
        let known = [
            ("MD5", Hash::Md5),
            ("MD5-sess", Hash::Md5),
            ("SHA-256", Hash::Sha256),
            ("SHA-256-sess", Hash::Sha256),
            ("SHA-512-256", Hash::Sha512_256),
            ("SHA-512-256-sess", Hash::Sha512_256),
        ];
        let (name, hash) =
            known.into_iter().find(|it| name.eq_ignore_ascii_case(it.0.as_bytes()))?;
        Some(Self { name, hash })
    }
}

impl Hash {
    /// Of `parts` with colons between them, in hexadecimal.
    fn of(self, parts: &[&[u8]]) -> Vec<u8> {
        let text = parts.join(&b':');
        let sum = match self {
            Self::Md5 => HEXLOWER.encode(&Md5::digest(text)),
            Self::Sha256 => HEXLOWER.encode(digest(&SHA256, &text).as_ref()),
            Self::Sha512_256 => HEXLOWER.encode(digest(&SHA512_256, &text).as_ref()),
        };
        sum.into()
    }
}

fn quoted(name: &str, value: &[u8]) -> Vec<u8> {
    let mut param = [name.as_bytes(), b"=\""].concat();
    for &byte in value {
        param.extend(matches!(byte, b'"' | b'\\').then_some(b'\\'));
        param.push(byte);
    }
    param.push(b'"');
    param
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offered(parameters: &[&str]) -> Option<Nonce> {
        let nonce = "7ypf/xlj9XXwfDPEoM4URrv/xwf94BcCAzFZH4GiTo0v";
        let field = |it| format!(r#"Digest realm="http-auth@example.org", nonce="{nonce}", {it}"#);
        let fields: Vec<_> = parameters.iter().map(field).collect();
        Nonce::offered(&Offer::parse(fields.iter().map(String::as_bytes)))
    }

    /// For the request of RFC 7616, 3.9.1.
    fn answer(parameters: &[&str]) -> String {
        let cnonce = "f2/wE4q74E6zIJEtWaHKaf5wv/H5QzzpXusqGemxURZJ";
        let request = ["Mufasa", "Circle of Life", "GET", "/dir/index.html", cnonce];
        let nonce = Nonce { count: 1, ..offered(parameters).unwrap() };
        String::from_utf8(nonce.field(request.map(str::as_bytes))).unwrap()
    }

    #[test]
    fn strongest_algorithm_gives_the_response_of_the_rfc() {
        let (md5, sha256) = ("qop=auth, algorithm=md5", r#"qop=auth, algorithm="SHA-256""#);
        for (offers, response) in [
            (["algorithm=SHA-3", md5], "8ca523f5e9506fed4657c9700eebdbec"),
            ([md5, sha256], "753927fa0e85d155564e2e272a28d1802ca10daf4496794697cf8db5856cb6c1"),
        ] {
            assert!(answer(&offers).contains(response), "{offers:?}");
        }
    }

    /// The sums are from Python's hashlib.
    #[test]
    fn each_variant_is_answered_in_its_own_way() {
        for (offer, part) in [
            ("", "7b2cc3b30e75b4777ea31027084363fd"),
            ("qop=auth, algorithm=MD5-sess", "e783283f46242139c486a698fec7211d"),
            ("qop=auth, algorithm=SHA-512-256", "430d05014cecc49cab6fbe03176d41a1"),
            ("qop=auth, userhash=true", r#"username="4238f3a16167373febb9bc4d43db9cc4""#),
            (r#"opaque="a\"ö""#, r#"opaque="a\"ö""#),
        ] {
            assert!(answer(&[offer]).contains(part), "{offer}");
        }
    }

    #[test]
    fn each_nonce_has_one_cnonce() {
        let cnonce = |nonce: &mut Nonce| {
            let field = nonce.answer("ann", "secret", "GET", "/").unwrap();
            field.to_str().unwrap().split_once("cnonce=").unwrap().1.to_owned()
        };
        let offer = || offered(&["qop=auth, algorithm=MD5-sess"]).unwrap();
        let (mut nonce, mut other) = (offer(), Nonce { value: b"other".into(), ..offer() });
        let first = cnonce(&mut nonce);

        assert_eq!([cnonce(&mut nonce), cnonce(&mut offer())], [first.as_str(); 2]);
        assert_ne!(cnonce(&mut other), first);
    }

    #[test]
    fn challenge_that_needs_the_body_is_passed_over() {
        assert!(offered(&["qop=auth-int"]).is_none());
    }
}
