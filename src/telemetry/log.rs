//! The process's `tracing` subscriber: events only, with a level and a format that a reload can change.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Once};
use std::time::Duration;

use parking_lot::RwLock;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata};

use super::writer::{self, Writer};
use super::{format, journal};
use crate::config::{Log, LogFormat};
use crate::sys::journal::Journal;

static SETTINGS: RwLock<Log> =
    RwLock::new(Log { level: LevelFilter::OFF, format: LogFormat::Text });
static WRITER: LazyLock<Writer> = LazyLock::new(Writer::default);

/// Starts logging to standard error, or changes how it is done.
pub fn configure(settings: Log) {
    static START: Once = Once::new();
    *SETTINGS.write() = settings;
    START.call_once(|| {
        let journal = Journal::of_stderr();
        let render = if journal.is_some() { journal::entry } else { format::line };
        let write = move || match journal {
            Some(socket) => WRITER.run(|entries| journal::write(&socket, entries)),
            None => WRITER.run(writer::write_lines),
        };
        if std::thread::Builder::new().name("log".into()).spawn(write).is_ok() {
            _ = tracing::subscriber::set_global_default(Subscriber { render });
        }
    });
    tracing::callsite::rebuild_interest_cache();
}

/// Gives the last lines a moment to be written, before the process exits.
pub fn flush() {
    WRITER.flush(Duration::from_secs(1));
}

/// How many lines a slow reader has cost.
pub fn dropped() -> u64 {
    WRITER.dropped.load(Relaxed)
}

fn settings() -> Log {
    *SETTINGS.read()
}

struct Subscriber {
    render: fn(&Event<'_>, LogFormat) -> String,
}

impl tracing::Subscriber for Subscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // Other crates' events could quote a header, and so a secret.
        let is_ours = metadata.target().starts_with(env!("CARGO_CRATE_NAME"));
        is_ours && metadata.is_event() && *metadata.level() <= settings().level
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(settings().level)
    }

    fn event(&self, event: &Event<'_>) {
        WRITER.push(&(self.render)(event, settings().format));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
