//! firsthop, a node-local forwarding proxy. Its interface is its command line.
//!
//! The modules stand in layers, and each uses only its own and those listed before it.

mod failure;
mod route;
mod sys;
mod target;
mod text;

mod config;

mod command;
mod net;
mod telemetry;

mod node;

mod discover;
mod pac;
mod upstream;

mod gateway;

mod inbound;
mod probe;

mod admin;

mod daemon;

mod doctor;
mod setup;

mod cli;

pub use cli::main;

#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
