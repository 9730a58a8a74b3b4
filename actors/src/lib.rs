//! The five actors that take a miss to an installed plan.
//!
//! ```text
//! Interceptor ─► Cache ── hit ───────────────────────────────┐
//!                  │ miss                                    ▼
//!                Tracer ─► GuardBuilder ─► Codegen ─► Interceptor installs ─► Cache stores
//! ```
//!
//! They queue, cancel, contain panics and open spans. What a stage does is behind [`Stages`].
//!
//! A compile is one message, so it sits in one mailbox at a time. [`Pipeline`] admits no more compiles than a
//! mailbox holds, and so a full queue only ever refuses a new compile: it never loses one that is under way.

mod actors;
mod compile;
mod contain;
mod mailbox;
mod pipeline;
mod stages;
mod threads;
mod ticket;

pub use contain::contain;
pub use pipeline::{Full, Pipeline, Request, Start};
pub use stages::{Fault, Lookup, Stages};
pub use threads::{on_actor_thread, run_apart};
pub use ticket::{Caller, Milestone, Parked, Ticket};
