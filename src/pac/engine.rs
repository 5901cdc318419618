//! One QuickJS engine with a script loaded. Everything here blocks.
//!
//! QuickJS checks its deadline once in 10,000 steps, so a loop around a costly built-in function,
//! such as a search in a huge string, can hold its thread past the deadline. The request still
//! fails on time, but if as many URLs do this as there are threads, others that need the script
//! fail too.

use std::cell::RefCell;
use std::rc::Rc;

use rquickjs::context::EvalOptions;
use rquickjs::{Coerced, Context, Ctx, Function, Persistent, Runtime, Value};

use super::arguments::Arguments;
use super::control::RunControl;
use super::fault::Fault;
use super::helpers;

/// The stack for a script and for its parser, which recurses at each `else if`. The thread's own
/// stack has to be larger. It cannot pass 16 MiB, because rquickjs takes that to mean no limit.
pub const STACK: usize = 8 << 20;

/// How the script appears in a stack trace.
const FILE: &str = "PAC";

/// `typeof` also sees what the script declared with `const` or `let`.
const ENTRY: &str = "typeof FindProxyForURLEx == 'function' ? FindProxyForURLEx
    : typeof FindProxyForURL == 'function' ? FindProxyForURL : undefined";

/// The control of the run in progress, which the engine's callbacks share with its thread.
pub type SharedControl = Rc<RefCell<RunControl>>;

pub struct Engine {
    // Declared first, since it must be dropped before its context.
    entry: Persistent<Function<'static>>,
    context: Context,
}

impl Engine {
    /// Runs the top level of `text`, with `memory` bytes for it and for all later calls.
    pub fn load(text: &str, memory: usize, control: &SharedControl) -> Result<Self, Fault> {
        let runtime = Runtime::new().map_err(|_| Fault::Memory)?;
        let context = Context::full(&runtime).map_err(|_| Fault::Memory)?;
        let (for_lookups, for_ticks) = (control.clone(), control.clone());
        let resolve = move |name| for_lookups.borrow_mut().resolve(name);
        context.with(|ctx| {
            let statics = if may_read_statics(text) { include_str!("statics.js") } else { "" };
            let installed =
                helpers::install(&ctx, resolve).and_then(|()| ctx.eval::<(), _>(statics));
            installed.map_err(|error| fault(&ctx, error))
        })?;

        runtime.set_memory_limit(memory);
        runtime.set_max_stack_size(STACK);
        runtime.set_interrupt_handler(Some(Box::new(move || for_ticks.borrow_mut().tick())));
        let entry = context.with(|ctx| {
            let mut options = EvalOptions::default();
            // Scripts assign to variables that they never declared.
            options.strict = false;
            options.filename = Some(FILE.into());
            let entry = ctx
                .eval_with_options(text, options)
                .and_then(|()| ctx.eval::<Option<Function>, _>(ENTRY))
                .map_err(|error| fault(&ctx, error))?;
            Ok(Persistent::save(&ctx, entry.ok_or(Fault::NoEntry)?))
        })?;
        Ok(Self { entry, context })
    }

    pub fn call(&self, arguments: &Arguments) -> Result<String, Fault> {
        self.context.with(|ctx| {
            let arguments = (arguments.url.as_str(), arguments.host.as_str());
            let value: Value = (self.entry.clone().restore(&ctx))
                .and_then(|entry| entry.call(arguments))
                .map_err(|error| fault(&ctx, error))?;
            let text = value.as_string().ok_or(Fault::NotText(value.type_name()))?;
            text.to_string().map_err(|error| fault(&ctx, error))
        })
    }
}

/// Keeping `RegExp.$1` and its kin slows every match, so a script that only ever calls `RegExp`
/// goes without.
fn may_read_statics(text: &str) -> bool {
    text.split("RegExp").skip(1).any(|after| !after.trim_start().starts_with('('))
}

fn fault(ctx: &Ctx<'_>, error: rquickjs::Error) -> Fault {
    if !error.is_exception() {
        return Fault::Threw(error.to_string());
    }
    let thrown = ctx.catch();
    // The less memory is left, the less QuickJS says: in the end it throws null.
    let is_memory = |text: &str| text == "InternalError" || text.contains("Error: out of memory");
    let text = match thrown.get::<Coerced<String>>() {
        Ok(text) if !thrown.is_null() && !is_memory(&text) => text,
        _ => return Fault::Memory,
    };
    let trace = thrown.as_exception().and_then(|exception| exception.stack()).unwrap_or_default();
    let line = trace.split_once(&format!("{FILE}:")).and_then(|(_, rest)| rest.split(':').next());
    Fault::Threw(match line.and_then(|line| line.parse::<u32>().ok()) {
        Some(line) => format!("{:.200} at line {line}", *text),
        None => format!("{:.200}", *text),
    })
}
