//! The addresses that firsthop makes up for names which only the upstream can resolve.
//!
//! A client may keep an address for long, and one that led to another name would send it to the
//! wrong server. So an address is on disk before a client hears of it, a name is forgotten only to
//! make room and once it is idle, and its address is not given again until the whole range has been.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ipnet::Ipv4Net;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::target::Name;
use crate::{sys, text};

/// Is reserved for benchmarks (RFC 2544), so no server on the internet has an address in it.
pub const STAND_IN_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);

const FILE_NAME: &str = "stand-ins.json";
const VERSION: u64 = 1;
const MAX_NAMES: usize = 16_384;
/// That many of the longest names take less.
const MAX_SIZE: usize = 8 << 20;
/// A name is in use for this long after it was last asked for or connected to.
const IN_USE: Duration = Duration::from_mins(10);

pub struct StandIns {
    book: Mutex<Book>,
    /// Held while a name is added and stored, and closed once a successor has the file.
    adding: Semaphore,
    has_write_failed: AtomicBool,
}

struct Book {
    addresses: HashMap<Name, Ipv4Addr>,
    /// Each name with the time of its last use.
    names: HashMap<Ipv4Addr, (Name, Instant)>,
    /// The search for a free address goes on from here.
    last: Ipv4Addr,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Stored {
    version: u64,
    last: Ipv4Addr,
    /// The least recently used first.
    names: Vec<(String, Ipv4Addr)>,
}

pub fn is_stand_in(address: &IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if STAND_IN_RANGE.contains(address))
}

impl StandIns {
    /// Starts from what an earlier run has left in `state_dir`. It blocks.
    pub fn load(state_dir: Option<&Path>) -> Self {
        let stored = state_dir.and_then(|directory| Stored::read(&directory.join(FILE_NAME)));
        let book = stored.map_or_else(Book::empty, Book::restore);
        Self { book: book.into(), adding: Semaphore::new(1), has_write_failed: false.into() }
    }

    /// The name for which `address` stands.
    pub fn name(&self, address: Ipv4Addr) -> Option<Name> {
        self.book.lock().touch(address)
    }

    /// The address of `name`. A new name gets none if there is no room, or after a hand-over.
    pub async fn address(&self, name: &Name, state_dir: Option<&Path>) -> Option<Ipv4Addr> {
        if let known @ Some(_) = self.book.lock().address(name) {
            return known;
        }
        let _turn = self.adding.acquire().await.ok()?;
        let (address, stored) = {
            let mut book = self.book.lock();
            if let known @ Some(_) = book.address(name) {
                return known;
            }
            (book.add(name)?, book.names.clone())
        };
        let Some(path) = state_dir.map(|directory| directory.join(FILE_NAME)) else {
            return Some(address);
        };
        let file = path.clone();
        let written = spawn_blocking(move || Stored::new(address, stored).write(&file)).await;
        let written = written.unwrap_or_else(|error| Err(error.into()));
        if let (false, Err(why)) = (self.has_write_failed.swap(written.is_err(), Relaxed), written)
        {
            tracing::warn!("stand-in addresses cannot be stored in {}: {why}", path.display());
        }
        Some(address)
    }

    /// Adds no name while a successor is `starting` from the file, nor ever again once it has.
    pub async fn hand_over<T, E>(
        &self,
        starting: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let _turn = self.adding.acquire().await;
        starting.await.inspect(|_| self.adding.close())
    }
}

impl Book {
    /// It starts anywhere in the range, as clients may still hold the addresses of a lost file.
    fn empty() -> Self {
        let last = within_range(u32::from_ne_bytes(sys::random().unwrap_or_default()));
        Self { addresses: HashMap::new(), names: HashMap::new(), last }
    }

    /// Every stored name counts as used just now, because the file does not say when it was.
    fn restore(stored: Stored) -> Self {
        let (mut book, now) = (Self { last: stored.last, ..Self::empty() }, Instant::now());
        for (rank, (name, address)) in (0..).zip(stored.names.into_iter().take(MAX_NAMES)) {
            if let Ok(name) = name.parse::<Name>()
                && STAND_IN_RANGE.contains(&address)
                && !book.names.contains_key(&address)
            {
                book.addresses.insert(name.clone(), address);
                book.names.insert(address, (name, now + Duration::from_nanos(rank)));
            }
        }
        book
    }

    fn touch(&mut self, address: Ipv4Addr) -> Option<Name> {
        let (name, used) = self.names.get_mut(&address)?;
        *used = Instant::now();
        Some(name.clone())
    }

    fn address(&mut self, name: &Name) -> Option<Ipv4Addr> {
        let address = *self.addresses.get(name)?;
        self.touch(address).map(|_| address)
    }

    fn add(&mut self, name: &Name) -> Option<Ipv4Addr> {
        if self.names.len() >= MAX_NAMES {
            let (&idlest, (_, used)) = self.names.iter().min_by_key(|(_, (_, used))| *used)?;
            if used.elapsed() < IN_USE {
                return None;
            }
            self.addresses.remove(&self.names.remove(&idlest)?.0);
        }
        // Some programs take an address that ends in 0 or 255 for a network's.
        let is_free = |address: &Ipv4Addr| {
            !matches!(address.octets()[3], 0 | 255) && !self.names.contains_key(address)
        };
        let after = |step| within_range(self.last.to_bits().wrapping_add(step));
        self.last = (1..).map(after).find(is_free)?;
        self.addresses.insert(name.clone(), self.last);
        self.names.insert(self.last, (name.clone(), Instant::now()));
        Some(self.last)
    }
}

impl Stored {
    fn new(last: Ipv4Addr, names: HashMap<Ipv4Addr, (Name, Instant)>) -> Self {
        let mut names = Vec::from_iter(names);
        names.sort_unstable_by_key(|&(_, (_, used))| used);
        let names = names.into_iter().map(|(address, (name, _))| (name.to_string(), address));
        Self { version: VERSION, last, names: names.collect() }
    }

    /// To a command other than the daemon the file is often unreadable, and of no concern.
    fn read(path: &Path) -> Option<Self> {
        let read = text::read_bytes(path, MAX_SIZE).and_then(|it| sys::state::parse(&it, VERSION));
        let is_ours = sys::state::is_writable() && path.is_file();
        read.map_err(|error| is_ours.then(|| sys::state::pass_over(path, &error, true))).ok()
    }

    /// The names tell where this host's clients go, so the file is its owner's alone.
    fn write(&self, path: &Path) -> io::Result<()> {
        sys::state::write(path, &serde_json::to_vec(self)?, 0o600)
    }
}

fn within_range(bits: u32) -> Ipv4Addr {
    STAND_IN_RANGE.network() | (STAND_IN_RANGE.hostmask() & Ipv4Addr::from_bits(bits))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use futures_util::FutureExt as _;

    use super::*;

    fn name(number: usize) -> Name {
        format!("n{number}.example.com").parse().unwrap()
    }

    #[test]
    fn version_1_opens_whole() {
        let fixture = include_str!("../../../tests/seeds/state/stand-ins.json");
        let mut book = Book::restore(sys::state::parse(fixture.as_bytes(), VERSION).unwrap());

        let again = serde_json::to_string(&Stored::new(book.last, book.names.clone())).unwrap();
        assert_eq!(again, fixture.trim_end());
        assert_eq!(book.touch([198, 19, 255, 254].into()).unwrap().as_str(), "github.com");
        // The range starts over, and its first address is taken.
        assert_eq!(book.add(&name(0)), Some([198, 18, 0, 2].into()));
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_idle_name_makes_room_and_its_address_is_not_given_again() {
        let mut book = Book::empty();
        let given: Vec<_> = (0..MAX_NAMES).map(|it| book.add(&name(it)).unwrap()).collect();
        assert_eq!(HashSet::<_>::from_iter(&given).len(), MAX_NAMES);
        assert_eq!(book.add(&name(MAX_NAMES)), None);

        tokio::time::advance(IN_USE).await;
        given[1..].iter().for_each(|&address| _ = book.touch(address));
        let new = book.add(&name(MAX_NAMES)).unwrap();

        assert!(!given.contains(&new));
        assert_eq!((book.touch(given[0]), book.address(&name(0))), (None, None));
        assert_eq!(book.add(&name(MAX_NAMES + 1)), None);
    }

    #[tokio::test]
    async fn no_name_is_added_behind_the_back_of_a_successor() {
        let stand_ins = StandIns::load(None);
        let failing = async { Err::<(), _>(stand_ins.address(&name(0), None).now_or_never()) };
        assert_eq!(stand_ins.hand_over(failing).await, Err(None));
        let known = stand_ins.address(&name(0), None).await.unwrap();

        stand_ins.hand_over(async { Ok::<_, ()>(()) }).await.unwrap();

        assert_eq!(stand_ins.address(&name(0), None).await, Some(known));
        assert_eq!(stand_ins.address(&name(1), None).await, None);
    }
}
