//! What a stream is meant to carry, and how what it did carry is judged.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::rig::payload::{Payload, scramble};

/// How long a stream that its client has given up may take to reach the origin.
const ARRIVAL: Duration = Duration::from_millis(200);
/// How long a reader that pauses takes nothing, while its sender finishes and closes.
const READER_PAUSE: Duration = Duration::from_secs(7);
/// What a slow reader takes in a second.
const SLOW_RATE: f64 = 512.0 * 1024.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Http,
    Connect,
    Socks5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub protocol: Protocol,
    pub tls: bool,
    pub upstream: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub id: u64,
    pub up: Flow,
    pub down: Flow,
    pub order: Order,
}

/// Who ends its flow before the other begins: a half-close.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Together,
    ClientFirst,
    OriginFirst,
}

/// One direction of a stream.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    seed: u64,
    pub length: usize,
    /// Sent in pieces of this size, with a pause before each but the first.
    piece: usize,
    pause: Duration,
    /// The sender gives up half way.
    pub cut: bool,
    reader: Reader,
}

/// How the receiver of a flow takes it.
#[derive(Clone, Copy, Debug)]
enum Reader {
    Prompt,
    Slow,
    /// Stops once, after the first bytes.
    Paused,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Whole,
    /// Cut, and the receiver was told so.
    Broken,
    /// Cut, and it looked complete.
    Truncated,
    Corrupt,
}

/// The same choices in every run.
pub struct Dice(pub u64);

impl Dice {
    pub fn roll(&mut self, sides: u64) -> u64 {
        self.0 = scramble(self.0);
        self.0 % sides
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.roll(choices.len() as u64) as usize]
    }
}

impl Plan {
    pub fn choose(dice: &mut Dice) -> Self {
        let (mut up, mut down) = (Flow::choose(dice), Flow::choose(dice));
        let fault = dice.roll(16);
        (up.cut, down.cut) = (fault == 0, fault == 1);
        let order = dice.pick(&[Order::Together, Order::ClientFirst, Order::OriginFirst]);
        Self { id: dice.roll(u64::MAX), up, down, order }
    }

    /// Leaves the plan where the origin finds it by the id that the stream carries.
    pub fn announce(self) -> Ticket {
        let (report, outcome) = oneshot::channel();
        announced().insert(self.id, (self, report));
        Ticket { id: self.id, outcome }
    }

    /// The plan, and where to tell the client how the upload arrived.
    pub fn claim(id: u64) -> Option<Announcement> {
        announced().remove(&id)
    }
}

type Announcement = (Plan, oneshot::Sender<Outcome>);

fn announced() -> MutexGuard<'static, HashMap<u64, Announcement>> {
    static ANNOUNCED: LazyLock<Mutex<HashMap<u64, Announcement>>> = LazyLock::new(Mutex::default);
    ANNOUNCED.lock()
}

pub struct Ticket {
    id: u64,
    outcome: oneshot::Receiver<Outcome>,
}

impl Ticket {
    /// How the stream looked to the origin. For a client that is done with it.
    pub async fn outcome(mut self) -> Outcome {
        let report = match timeout(ARRIVAL, &mut self.outcome).await {
            Ok(report) => report,
            Err(_) => {
                // Withdraws the plan, unless the origin is still at work on it.
                Plan::claim(self.id);
                self.outcome.await
            }
        };
        report.unwrap_or(Outcome::Broken)
    }
}

impl Flow {
    fn choose(dice: &mut Dice) -> Self {
        let (length, piece, pause) = match dice.roll(200) {
            // Slow enough to outlive a reload or two.
            0..3 => (2048, 100, 100),
            3..7 => (1 << 20 | dice.roll(4 << 20), u64::MAX, 0),
            7..30 => (2 + dice.roll(256 << 10), 1024 + dice.roll(64 << 10), 0),
            _ => (2 + dice.roll(4096), u64::MAX, 0),
        };
        let (seed, pause) = (dice.roll(u64::MAX), Duration::from_millis(pause));
        // Only a flow that is larger than the reader's window leaves bytes waiting in the proxy.
        let reader = match dice.roll(8) {
            0 if length >= 1 << 20 => Reader::Slow,
            1 if length >= 1 << 20 => Reader::Paused,
            _ => Reader::Prompt,
        };
        Self { seed, length: length as usize, piece: piece as usize, pause, cut: false, reader }
    }

    pub fn source(self) -> Source {
        let left = if self.cut { self.length / 2 } else { self.length };
        Source { flow: self, payload: Payload::new(self.seed), left, begun: false }
    }

    pub fn sink(self) -> Sink {
        Sink { payload: Payload::new(self.seed), left: self.length, reader: self.reader }
    }
}

pub struct Source {
    flow: Flow,
    payload: Payload,
    left: usize,
    begun: bool,
}

impl Source {
    /// The next piece, or the error that a flow which is to be cut ends with.
    pub async fn next(&mut self) -> Result<Option<&'static [u8]>, Outcome> {
        if self.left == 0 && self.flow.cut {
            // Sometimes after the bytes have arrived, and sometimes on their heels.
            if self.flow.seed.is_multiple_of(2) {
                sleep(Duration::from_millis(2)).await;
            }
            return Err(Outcome::Broken);
        }
        if self.begun && !self.flow.pause.is_zero() {
            sleep(self.flow.pause).await;
        }
        let piece = self.payload.take(self.left.min(self.flow.piece));
        (self.left, self.begun) = (self.left - piece.len(), true);
        Ok(Some(piece).filter(|piece| !piece.is_empty()))
    }
}

/// Compares each byte that arrives with the one that was sent.
pub struct Sink {
    payload: Payload,
    left: usize,
    reader: Reader,
}

impl Sink {
    pub async fn accept(&mut self, bytes: &[u8]) -> Result<(), Outcome> {
        match self.reader {
            Reader::Prompt => {}
            Reader::Slow => sleep(Duration::from_secs_f64(bytes.len() as f64 / SLOW_RATE)).await,
            Reader::Paused => {
                self.reader = Reader::Prompt;
                sleep(READER_PAUSE).await;
            }
        }
        self.left = self.left.checked_sub(bytes.len()).ok_or(Outcome::Corrupt)?;
        if self.payload.matches(bytes) { Ok(()) } else { Err(Outcome::Corrupt) }
    }

    /// For a stream that has ended without an error.
    pub fn finish(self) -> Result<(), Outcome> {
        if self.left == 0 { Ok(()) } else { Err(Outcome::Truncated) }
    }
}
