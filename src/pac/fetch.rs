//! Gets a script from its URL. Always direct: the script is what names the proxies.

use std::error::Error;
use std::path::Path;

use bytes::Bytes;
use encoding_rs::{Encoding, WINDOWS_1252};
use http::header::{ACCEPT, CONNECTION, CONTENT_TYPE, HOST, LOCATION, USER_AGENT};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty, LengthLimitError, Limited};
use hyper_util::rt::TokioIo;

use crate::failure::Hop;
use crate::net::Dialer;
use crate::net::tls::{Connector, Trust};
use crate::target::{Target, UrlParts};
use crate::text;

const REDIRECTS: usize = 10;

/// Its text never holds the URL's path or query, which may be a secret.
type Why = Box<dyn Error + Send + Sync>;

pub struct Fetcher<'a> {
    pub dialer: &'a Dialer,
    /// Roots on top of the system's.
    pub ca_file: Option<&'a Path>,
    pub largest: usize,
}

struct Url {
    secure: bool,
    authority: String,
    /// With the query.
    path: String,
}

impl Fetcher<'_> {
    pub async fn fetch(&self, url: &str) -> Result<String, Why> {
        let limit = self.dialer.timeouts.upstream;
        let text = tokio::time::timeout(limit, self.follow(Url::parse(url)?)).await;
        text.map_err(|_| format!("its server did not send it within {limit:?}"))?
    }

    async fn follow(&self, mut url: Url) -> Result<String, Why> {
        for _ in 0..=REDIRECTS {
            let response = self.get(&url).await?;
            let field = |name| response.headers().get(name)?.to_str().ok();
            match (response.status(), field(LOCATION)) {
                (StatusCode::OK, _) => return Ok(decode(response.body(), field(CONTENT_TYPE))),
                (status, Some(location)) if status.is_redirection() => url = url.join(location)?,
                (status, _) => return Err(format!("{} answered {status}", url.authority).into()),
            }
        }
        Err(format!("its server answered with more than {REDIRECTS} redirects").into())
    }

    /// Reads the body only of a 200.
    async fn get(&self, url: &Url) -> Result<Response<Bytes>, Why> {
        let target = Target::parse(&url.authority, Some(if url.secure { 443 } else { 80 }))?;
        let hop = Hop::Origin(target.clone());
        let request = Request::get(&url.path)
            .header(HOST, &url.authority)
            .header(USER_AGENT, concat!("firsthop/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, "application/x-ns-proxy-autoconfig, */*")
            .header(CONNECTION, "close")
            .body(Empty::<Bytes>::new())?;

        let mut stream = self.dialer.dial(&target, &hop).await?;
        if url.secure {
            let connector = Connector::new(Trust::system(self.ca_file)?, None)?;
            stream =
                connector.connect(stream, &target.host, &hop, self.dialer.timeouts.tls).await?;
        }
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        // It ends when the sender and the body are dropped.
        tokio::spawn(connection);

        let response = sender.send_request(request).await;
        let (head, body) =
            response.map_err(|why| format!("{target} broke off: {why}"))?.into_parts();
        if head.status != StatusCode::OK {
            return Ok(Response::from_parts(head, Bytes::new()));
        }
        match Limited::new(body, self.largest).collect().await {
            Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
            Err(why) if why.is::<LengthLimitError>() => {
                Err(format!("it is larger than {} bytes (limits.pac_size)", self.largest).into())
            }
            Err(why) => Err(format!("{target} broke off: {why}").into()),
        }
    }
}

impl Url {
    fn parse(text: &str) -> Result<Self, Why> {
        let UrlParts { scheme, authority, rest } = UrlParts::of(text);
        let secure = match scheme.map(str::to_ascii_lowercase).as_deref() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err("a redirect leads to neither http:// nor https://".into()),
        };
        let path = rest.split('#').next().unwrap_or(rest).replace(' ', "%20");
        let path = if path.starts_with('/') { path } else { format!("/{path}") };
        Ok(Self { secure, authority: authority.to_owned(), path })
    }

    /// Where a redirect from here leads (RFC 3986, 5.2). Dot segments are left to the server.
    fn join(&self, location: &str) -> Result<Self, Why> {
        let scheme = if self.secure { "https" } else { "http" };
        let path = self.path.split('?').next().unwrap_or(&self.path);
        let directory = path.trim_end_matches(|c| c != '/');
        let origin = format!("{scheme}://{}", self.authority);
        let next = Self::parse(&match location.as_bytes() {
            _ if UrlParts::of(location).scheme.is_some() => location.to_owned(),
            [b'/', b'/', ..] => format!("{scheme}:{location}"),
            [b'/', ..] => format!("{origin}{location}"),
            [b'?', ..] => format!("{origin}{path}{location}"),
            _ => format!("{origin}{directory}{location}"),
        })?;
        if self.secure && !next.secure {
            return Err(format!("{} redirects from https:// to http://", self.authority).into());
        }
        Ok(next)
    }
}

/// A script's text. One that is not UTF-8, and whose server names no charset, is read as Latin-1,
/// as browsers read it.
pub fn decode(bytes: &[u8], content_type: Option<&str>) -> String {
    let latin_1 = || str::from_utf8(bytes).is_err().then_some(WINDOWS_1252);
    text::decode(bytes, content_type.and_then(charset).or_else(latin_1)).lossy
}

fn charset(content_type: &str) -> Option<&'static Encoding> {
    let mut parameters = content_type.split(';').filter_map(|parameter| parameter.split_once('='));
    let (_, label) = parameters.find(|(key, _)| key.trim().eq_ignore_ascii_case("charset"))?;
    Encoding::for_label_no_replacement(label.trim().trim_matches('"').as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| -> Vec<u8> {
            text.encode_utf16().flat_map(bytes).collect()
        };
        for (bytes, content_type) in [
            ("// Büro".into(), None),
            ("\u{feff}// Büro".into(), None),
            ("\u{feff}// Büro".into(), Some("text/plain; charset=iso-8859-1")),
            (b"// B\xfcro".to_vec(), None),
            (b"// B\xfcro".to_vec(), Some("text/plain; charset=nonsense")),
            (b"// B\x9fro".to_vec(), Some("text/plain; Charset=\"macintosh\"")),
            (utf16("\u{feff}// Büro", u16::to_le_bytes), None),
            (utf16("\u{feff}// Büro", u16::to_be_bytes), None),
            (utf16("// Büro", u16::to_le_bytes), None),
            (utf16("// Büro", u16::to_be_bytes), None),
        ] {
            assert_eq!(decode(&bytes, content_type), "// Büro", "{bytes:?}");
        }
    }
}
