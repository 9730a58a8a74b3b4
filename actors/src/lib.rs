//! The five actors that take a miss to an installed plan.
//!
//! ```text
//! Interceptor ─► Cache ── hit ───────────────────────────────┐
//!                  │ miss                                    ▼
//!                Tracer ─► GuardBuilder ─► Codegen ─► Interceptor installs ─► Cache stores
//! ```
//!
//! Each owns its stage, and the state that goes with it. What needs Python is behind [`Host`].
//!
//! A compile is one message, so it sits in one mailbox at a time. No more are admitted than a mailbox holds, and so a
//! full queue only ever refuses a new compile: it never loses one that is under way.

mod cache;
mod codegen;
mod compile;
pub mod counters;
mod guard_builder;
mod host;
mod interceptor;
pub mod machine;
mod mailbox;
mod pipeline;
mod threads;
mod ticket;
mod tracer;

pub use host::{Fault, Finished, Host, Origin, UNSERVED_GPU};
pub use interceptor::{Full, Ledger, Life, Refusal};
pub use pipeline::{Pipeline, Recipe, Request, Start};
pub use stoker_workers::runs_own_kernels;
pub use threads::{on_actor_thread, run_apart};
pub use ticket::{Caller, Milestone, Parked, Ticket};
