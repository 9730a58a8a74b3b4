//! The trainer's side of lowering on the fleet. Ranks that trace the same graphs wait for one job.

use std::time::{Duration, Instant};

use stoker_ir::program::Lowered;
use stoker_storage::{Server, ServerError, decode, hex};

use super::client::{CLAIM_SECONDS, REVIEW_EVERY, pause_since};
use super::{Lane, Work, failure_key, lowered_key, lowering_id};

/// `None` leaves it to this machine. The builds that follow tell the user what is wrong with the fleet.
pub fn lower(
    server: &Server,
    job: &stoker_passes::Job,
    patience: Duration,
    keep_going: &dyn Fn() -> bool,
) -> Result<Option<Vec<Lowered>>, ServerError> {
    let (lane, id) = (Lane::new(server, Work::Lowering), lowering_id(job));
    let (claim, answers) = (server.key("claim", &hex(&id)), [lowered_key(server, &id), failure_key(server, &id)]);
    let (started, mut next_review, mut _waiting) = (Instant::now(), Instant::now(), None);
    while keep_going() && started.elapsed() < patience {
        match &server.get_signed(&answers, None)?[..] {
            [Some(lowered), _] => return Ok(decode(lowered).ok()),
            [_, Some(_)] => break,
            _ => {}
        }
        if Instant::now() >= next_review {
            if !lane.has_worker(server)? {
                break;
            }
            _waiting.get_or_insert_with(|| tracing::info_span!("queue", graphs = job.graphs() as i64).entered());
            // The claim lapses, so a job that the server has lost is queued again. A worker skips one that is done.
            let mut claiming = redis::pipe();
            claiming.cmd("SET").arg(&claim).arg(1).arg("NX").arg("EX").arg(CLAIM_SECONDS);
            if server.query::<(Option<String>,)>(&claiming)?.0.is_some() && !lane.add(server, job.clone())? {
                break;
            }
            next_review = Instant::now() + REVIEW_EVERY;
        }
        pause_since(started);
    }
    Ok(None)
}
