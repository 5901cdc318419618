//! A thread that owns an engine.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread;

use super::arguments::Arguments;
use super::control::{Lookups, RunControl};
use super::engine::{self, Engine, SharedControl};
use super::fault::Fault;

/// The thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct Worker(mpsc::Sender<Job>);

pub struct Job {
    /// `None` only loads the script, and has an empty answer.
    pub arguments: Option<Arguments>,
    pub control: RunControl,
    /// Called on the thread, once it is free again.
    pub finish: Box<dyn FnOnce(Outcome) + Send>,
}

/// `None` if the run was stopped.
pub type Outcome = Option<Result<String, Fault>>;

impl Worker {
    pub fn spawn(text: Arc<str>, memory: usize) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let builder = thread::Builder::new().name("pac".into()).stack_size(2 * engine::STACK);
        builder.spawn(move || {
            let control = Rc::new(RefCell::new(RunControl::new(Lookups::new()).0));
            let mut engine = None;
            for job in jobs {
                control.replace(job.control);
                let load = || Engine::load(&text, memory, &control);
                let is_used = engine.is_some();
                let mut run = || run(&mut engine, load, job.arguments.as_ref(), &control);
                (job.finish)(match run() {
                    // Earlier calls may have filled the engine, so this one gets a fresh one.
                    Some(Err(Fault::Memory)) if is_used => run(),
                    outcome => outcome,
                });
            }
        })?;
        Ok(Self(sender))
    }

    /// If the thread has died, the job is dropped unfinished.
    pub fn start(&self, job: Job) {
        _ = self.0.send(job);
    }
}

/// Calls the script in `engine`, which is loaded first if need be, and dropped if the call spoils it.
fn run(
    engine: &mut Option<Engine>,
    load: impl FnOnce() -> Result<Engine, Fault>,
    arguments: Option<&Arguments>,
    control: &SharedControl,
) -> Outcome {
    let result = engine.take().map_or_else(load, Ok).and_then(|loaded| {
        let loaded = engine.insert(loaded);
        arguments.map_or(Ok(String::new()), |arguments| loaded.call(arguments))
    });
    let stopped = control.borrow().stopped;
    if stopped || result == Err(Fault::Memory) {
        *engine = None;
    }
    (!stopped).then_some(result)
}
