//! The threads that stages run on.

use std::cell::Cell;
use std::{io, thread};

use actix::{Actor, Context, System};
use stoker_process::forks;
use tracing::{Dispatch, dispatcher};

use crate::mailbox::Mailbox;

/// The tracer recurses once for each Python frame that it inlines. Untouched pages cost nothing.
pub const DEEP_STACK: usize = 128 << 20;
pub const SHALLOW_STACK: usize = 16 << 20;

thread_local! {
    static ON_ACTOR_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Code on such a thread must never wait for a compile, which could be waiting for it.
pub fn on_actor_thread() -> bool {
    ON_ACTOR_THREAD.get()
}

/// Runs `work` on a thread like a stage's, and waits for it. Python runs no signal handler there.
pub fn run_apart<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let apart =
            thread::Builder::new().name("stoker-apart".into()).stack_size(DEEP_STACK).spawn_scoped(scope, || {
                forks::busy_until_exit();
                ON_ACTOR_THREAD.set(true);
                work()
            })?;
        Ok(apart.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

pub fn spawn(
    name: &str,
    stack_bytes: usize,
    dispatch: Dispatch,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<()> {
    thread::Builder::new().name(name.into()).stack_size(stack_bytes).spawn(move || {
        forks::busy_until_exit();
        ON_ACTOR_THREAD.set(true);
        dispatcher::with_default(&dispatch, work);
    })?;
    Ok(())
}

pub fn spawn_actor<A>(
    name: &str,
    stack_bytes: usize,
    actor: A,
    capacity: usize,
    dispatch: &Dispatch,
) -> io::Result<Mailbox<A>>
where
    A: Actor<Context = Context<A>> + Send,
{
    let (mailbox, receiver) = Mailbox::new(capacity);
    spawn(name, stack_bytes, dispatch.clone(), move || {
        let system = System::new();
        system.block_on(async { Context::with_receiver(receiver).run(actor) });
        forks::resting(|| system.run()).expect("nothing stops an actor's system");
    })?;
    Ok(mailbox)
}
