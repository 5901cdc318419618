//! firsthop, a node-local forwarding proxy. Its interface is its command line.
//!
//! The modules stand in layers, and each uses only those above it.

// No I/O: what is asked for, what went wrong, which way it goes.
mod failure;
mod route;
mod target;
mod text;

mod config;

mod command;
mod net;
mod sys;
mod telemetry;

mod node;

mod discover;
mod pac;
mod upstream;

mod gateway;

mod admin;
mod inbound;

mod daemon;

mod doctor;
mod setup;

mod cli;

pub use cli::main;

#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
