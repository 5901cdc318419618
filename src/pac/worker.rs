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
            let mut runner = Runner { text, memory, control, engine: None };
            for job in jobs {
                runner.control.replace(job.control);
                (job.finish)(runner.run(job.arguments.as_ref()));
            }
        })?;
        Ok(Self(sender))
    }

    /// If the thread has died, the job is dropped unfinished.
    pub fn start(&self, job: Job) {
        _ = self.0.send(job);
    }
}

struct Runner {
    text: Arc<str>,
    memory: usize,
    control: SharedControl,
    engine: Option<Engine>,
}

impl Runner {
    fn run(&mut self, arguments: Option<&Arguments>) -> Outcome {
        let used = self.engine.is_some();
        match self.attempt(arguments) {
            // Earlier calls may have filled the engine, so this one gets a try in a fresh one.
            Some(Err(Fault::Memory)) if used => self.attempt(arguments),
            outcome => outcome,
        }
    }

    fn attempt(&mut self, arguments: Option<&Arguments>) -> Outcome {
        let load = || Engine::load(&self.text, self.memory, &self.control);
        let result = self.engine.take().map_or_else(load, Ok).and_then(|engine| {
            let engine = self.engine.insert(engine);
            arguments.map_or(Ok(String::new()), |arguments| engine.call(arguments))
        });
        let stopped = self.control.borrow().has_stopped();
        if stopped || result == Err(Fault::Memory) {
            self.engine = None;
        }
        (!stopped).then_some(result)
    }
}
