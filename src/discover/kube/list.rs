//! Reads a list as it arrives, one object at a time.
//!
//! The watch cache sends a whole list as one page, which may be hundreds of megabytes once it is
//! inflated. So only each object's facts are kept, and what is bounded is the size of one object.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

use bytes::{Buf as _, Bytes};
use flate2::read::GzDecoder;
use http::Response;
use http::header::CONTENT_ENCODING;
use hyper::body::Incoming;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::client::{self, Error, MAX_OBJECT, TIMEOUT};
use super::objects::{Kind, Metadata, Object};
use super::update::{MAX_SIZE, size_of_object};
use crate::node::facts::Facts;
use crate::target::Host;

#[derive(Default)]
pub struct Page {
    pub metadata: Metadata,
    pub facts: Facts,
    /// What it counts toward [`MAX_SIZE`].
    pub size: usize,
}

impl Page {
    pub async fn read(answer: Response<Incoming>, kind: Kind, server: Host) -> Result<Self, Error> {
        let is_gzip = answer.headers().get(CONTENT_ENCODING).is_some_and(|it| it == "gzip");
        let (sender, receiver) = mpsc::channel(2);
        let parsed = spawn_blocking(move || {
            let body = Pieces { receiver, piece: Bytes::new() };
            match is_gzip {
                true => parse(GzDecoder::new(body), kind, &server),
                false => parse(body, kind, &server),
            }
        });
        let mut body = answer.into_body();
        while let Some(piece) = client::next_piece(&mut body, TIMEOUT).await?
            && sender.send(piece).await.is_ok()
        {}
        drop(sender);
        parsed.await.map_err(Error::misbehaved)?
    }

    pub fn add(&mut self, object: Object, kind: Kind, server: &Host) -> Result<(), Error> {
        let from = kind.provenance(&object);
        let found = kind.facts(object, server).map_err(Error::Content)?;
        // Every object counts for something, so that no list is endless.
        self.size += size_of_object(&found).max(1);
        self.facts.0.extend((!found.is_empty()).then_some((from, found)));
        if self.size > MAX_SIZE { Err(Error::TooLarge) } else { Ok(()) }
    }
}

fn parse(json: impl Read, kind: Kind, server: &Host) -> Result<Page, Error> {
    let left = &Cell::new(MAX_OBJECT);
    let mut parser =
        Parser { kind, server, left, page: Page::default(), has_items: false, fault: None };
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(Rationed { json, left }));
    match json.deserialize_map(&mut parser).and_then(|()| json.end()) {
        Err(_) if left.get() == 0 => Err(Error::oversized()),
        Err(_) => Err(parser.fault.unwrap_or_else(Error::garbled)),
        // Any JSON object would pass for an empty list.
        Ok(()) if !parser.has_items && parser.page.metadata.resource_version.is_empty() => {
            Err(Error::misbehaved("answered with something other than a list"))
        }
        Ok(()) => Ok(parser.page),
    }
}

/// A body, for a thread that may block.
struct Pieces {
    receiver: mpsc::Receiver<Bytes>,
    piece: Bytes,
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty()
            && let Some(next) = self.receiver.blocking_recv()
        {
            self.piece = next;
        }
        (&mut self.piece).reader().read(buffer)
    }
}

/// Ends when no bytes are `left`. The parser renews them after each object.
struct Rationed<'a, R> {
    json: R,
    left: &'a Cell<usize>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (&mut self.json).take(self.left.get() as u64).read(buffer)?;
        self.left.set(self.left.get() - count);
        Ok(count)
    }
}

/// Visits a list, which is a map, and then its `items`.
struct Parser<'a> {
    kind: Kind,
    server: &'a Host,
    left: &'a Cell<usize>,
    page: Page,
    has_items: bool,
    fault: Option<Error>,
}

impl<'de> DeserializeSeed<'de> for &mut Parser<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, items: D) -> Result<(), D::Error> {
        items.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for &mut Parser<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while let Some(key) = list.next_key::<String>()? {
            match key.as_str() {
                "metadata" => self.page.metadata = list.next_value()?,
                "items" => list.next_value_seed(&mut *self)?,
                _ => _ = list.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_some<D: Deserializer<'de>>(self, items: D) -> Result<(), D::Error> {
        items.deserialize_seq(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.has_items = true;
        while let Some(object) = items.next_element()? {
            self.left.set(MAX_OBJECT);
            if let Err(fault) = self.page.add(object, self.kind, self.server) {
                self.fault = Some(fault);
                return Err(de::Error::custom("an object that cannot be kept"));
            }
        }
        Ok(())
    }
}
