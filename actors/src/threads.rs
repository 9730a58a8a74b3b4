//! The threads that stages run on.

use std::cell::Cell;
use std::{io, thread};

use actix::{Actor, Context, System};
use stoker_process::forks;
use tracing::{Dispatch, dispatcher};

use crate::mailbox::Mailbox;

/// The tracer recurses once for each Python frame that it inlines. Untouched pages cost nothing.
const STACK_BYTES: usize = 128 << 20;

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
            thread::Builder::new().name("stoker-apart".into()).stack_size(STACK_BYTES).spawn_scoped(scope, || {
                forks::busy_until_exit();
                ON_ACTOR_THREAD.set(true);
                work()
            })?;
        Ok(apart.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

pub fn spawn(name: &str, dispatch: Dispatch, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || {
        forks::busy_until_exit();
        ON_ACTOR_THREAD.set(true);
        dispatcher::with_default(&dispatch, work);
    })?;
    Ok(())
}

pub fn spawn_actor<A>(name: &str, actor: A, capacity: usize, dispatch: &Dispatch) -> io::Result<Mailbox<A>>
where
    A: Actor<Context = Context<A>> + Send,
{
    let (mailbox, receiver) = Mailbox::new(capacity);
    spawn(name, dispatch.clone(), move || {
        let system = System::new();
        system.block_on(async { Context::with_receiver(receiver).run(actor) });
        forks::resting(|| system.run()).expect("nothing stops an actor's system");
    })?;
    Ok(mailbox)
}
