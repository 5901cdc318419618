//! A thread that owns an engine.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::thread;

use super::engine::{self, Engine, Slot};
use super::leash::{Known, RunControl};
use super::{Fault, Question};

/// The thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct Worker(mpsc::Sender<Job>);

pub struct Job {
    /// `None` only loads the script, and has an empty answer.
    pub question: Option<Question>,
    pub leash: RunControl,
    /// Called on the thread, once it is free again.
    pub finish: Box<dyn FnOnce(Outcome) + Send>,
}

/// `None` if the leash stopped the run.
pub type Outcome = Option<Result<String, Fault>>;

impl Worker {
    pub fn spawn(text: Arc<str>, memory: usize) -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let builder = thread::Builder::new().name("pac".into()).stack_size(2 * engine::STACK);
        builder.spawn(move || {
            let leash = Rc::new(RefCell::new(RunControl::new(Known::new()).0));
            let mut state = State { text, memory, leash, engine: None };
            for job in jobs {
                state.leash.replace(job.leash);
                (job.finish)(state.run(job.question.as_ref()));
            }
        })?;
        Ok(Self(sender))
    }

    /// If the thread has died, the job is dropped unfinished.
    pub fn start(&self, job: Job) {
        _ = self.0.send(job);
    }
}

struct State {
    text: Arc<str>,
    memory: usize,
    leash: Slot,
    engine: Option<Engine>,
}

impl State {
    fn run(&mut self, question: Option<&Question>) -> Outcome {
        let used = self.engine.is_some();
        match self.attempt(question) {
            // What earlier calls left in the script's variables is no fault of this one.
            Some(Err(Fault::Memory)) if used => self.attempt(question),
            outcome => outcome,
        }
    }

    fn attempt(&mut self, question: Option<&Question>) -> Outcome {
        let load = || Engine::load(&self.text, self.memory, &self.leash);
        let result = self.engine.take().map_or_else(load, Ok).and_then(|engine| {
            let engine = self.engine.insert(engine);
            question.map_or(Ok(String::new()), |question| engine.call(question))
        });
        let stopped = self.leash.borrow().has_stopped();
        if stopped || result == Err(Fault::Memory) {
            self.engine = None;
        }
        (!stopped).then_some(result)
    }
}
