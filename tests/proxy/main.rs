//! The binary against scripted peers on loopback. Needs no privilege and no other program.

#![allow(clippy::unwrap_used)]

mod auth;
mod clients;
mod commands;
mod connect;
mod corporate_ca;
mod dialects;
mod discovery;
mod doctor;
mod failover;
mod faults;
mod files;
mod forwarding;
mod lifecycle;
mod limits;
mod manual;
mod pac;
mod pods;
mod report;
mod routing;
mod setup;
mod status;
mod support;
mod upstreams;
