//! What a worker does with one job.

use std::thread;
use std::time::{Duration, Instant};

use crossbeam::channel::{RecvTimeoutError, bounded};
use stoker_ir::Digest;
use stoker_ir::loops::{Kernel, Target};
use stoker_process::contain;
use stoker_storage::{Server, ServerError, encode};
use tracing::Span;

use super::jobs::{Job, decode};
use super::worker::HEARTBEAT;
use super::{Event, lowered_key, lowering_id};
use crate::builder::{Batch, build_library, build_span};
use crate::{Compiler, kernel_key, lowerer};

/// A job that outlives this many workers is taken to be what kills them.
const MOST_DELIVERIES: usize = 5;
/// Those who wait for a lowering fetch it at once, and then share the whole plan.
const LOWERED_SECONDS: u64 = 600;

pub struct Task<'a> {
    pub server: &'a Server,
    /// How many workers have been given this job, this one included.
    pub deliveries: usize,
    pub age: Duration,
    /// Shows that the job is still being worked on.
    pub renew: &'a dyn Fn(),
}

pub enum Outcome {
    /// It was no job, or was done already: one can be queued twice, or lose its worker just before the end.
    Nothing,
    Done(Event),
    Failed {
        ids: Vec<Digest>,
        reason: String,
    },
}

fn join_trace(span: Span, traceparent: Option<String>) -> Span {
    traceparent.inspect(|parent| stoker_telemetry::adopt_parent(&span, parent));
    span
}

impl Task<'_> {
    fn check_deliveries(&self) -> Result<(), String> {
        if self.deliveries > MOST_DELIVERIES { Err(format!("{MOST_DELIVERIES} workers died of it")) } else { Ok(()) }
    }

    pub fn lower(&self, bytes: &[u8]) -> Result<Outcome, ServerError> {
        let Some(Job { work, traceparent }) = decode::<Job<stoker_passes::Job>>(bytes) else {
            return Ok(Outcome::Nothing);
        };
        let id = lowering_id(&work);
        let key = [lowered_key(self.server, &id)];
        if self.server.get_signed(&key, None)?[0].is_some() {
            return Ok(Outcome::Nothing);
        }
        let span = join_trace(lowerer::lower_span(&work, self.age), traceparent);
        match self.check_deliveries().and_then(|()| span.in_scope(|| self.renewing(|| lowerer::run(&work)))?) {
            Ok(lowered) => {
                let mut storing = redis::pipe();
                self.server.set_signed(&mut storing, &key[0], &encode(&lowered), LOWERED_SECONDS);
                self.server.query::<()>(&storing).map(|()| Outcome::Done(Event::Lowered { graphs: lowered.len() }))
            }
            Err(reason) => Ok(Outcome::Failed { ids: vec![id], reason }),
        }
    }

    /// Passes cannot stop to renew their job, so they get a thread of their own.
    fn renewing<T: Send>(&self, work: impl FnOnce() -> T + Send) -> Result<T, String> {
        let (answer, answers) = bounded(1);
        thread::scope(|scope| {
            let apart = thread::Builder::new().stack_size(lowerer::STACK_BYTES);
            apart.spawn_scoped(scope, move || drop(answer.send(work()))).map_err(|error| error.to_string())?;
            loop {
                match answers.recv_timeout(HEARTBEAT) {
                    Err(RecvTimeoutError::Timeout) => (self.renew)(),
                    answer => return answer.map_err(|error| error.to_string()),
                }
            }
        })
    }

    pub fn build(&self, bytes: &[u8], compiler: &Compiler, target: Target) -> Result<Outcome, ServerError> {
        let Some(Job { work, traceparent }) = decode::<Job<Vec<Kernel>>>(bytes) else { return Ok(Outcome::Nothing) };
        let mut batch: Batch = work.into_iter().map(|kernel| (kernel_key(&kernel, target), kernel)).collect();
        let ids = |batch: &Batch| batch.iter().map(|(key, _)| *key).collect::<Vec<_>>();
        let libraries = self.server.libraries(&ids(&batch))?;
        batch.retain(|(key, _)| !libraries.iter().any(|library| library.kernels.contains(key)));
        if batch.is_empty() {
            return Ok(Outcome::Nothing);
        }
        let mut renewed = Instant::now();
        let mut keep_going = || {
            if renewed.elapsed() > HEARTBEAT {
                (self.renew)();
                renewed = Instant::now();
            }
            true
        };
        let build = || {
            self.check_deliveries()?;
            batch.iter().try_for_each(|(_, kernel)| kernel.verify()).map_err(|invalid| invalid.to_string())?;
            let span = join_trace(build_span(batch.len(), target, self.age), traceparent);
            build_library(compiler, &batch, target, &span, &mut keep_going).map_err(|error| error.to_string())
        };
        match contain(build).flatten() {
            Ok(library) => self
                .server
                .store_library(&library)
                .map(|()| Outcome::Done(Event::Built { kernels: batch.len(), target })),
            Err(reason) => Ok(Outcome::Failed { ids: ids(&batch), reason }),
        }
    }
}
