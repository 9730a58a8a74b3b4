//! The memory that recordings share.
//!
//! A recording keeps its outputs, and leaves its temporaries to those that are made after it. Their outputs may so lie
//! where it works, and it may be replayed only while none of those is on loan.

use std::sync::{Arc, Mutex, MutexGuard};

use pyo3::prelude::*;
use stoker_cuda::Stream;

use super::recording::Recording;

/// One pool for each stream, since replays on two streams may overlap.
#[derive(Default)]
pub struct Pools(Mutex<Vec<Pool>>);

pub(super) struct Pool {
    stream: Stream,
    /// The `Recorder` of `stoker._cuda`, once there has been a capture.
    pub recorder: Option<Py<PyAny>>,
    /// In the order of their making.
    pub recordings: Vec<Arc<Recording>>,
}

impl Pools {
    /// It is held while Python runs, so nobody waits for it.
    pub(super) fn try_lock(&self) -> Option<MutexGuard<'_, Vec<Pool>>> {
        self.0.try_lock().ok()
    }
}

impl Pool {
    pub fn of_stream(pools: &mut Vec<Pool>, stream: Stream) -> &mut Pool {
        let position = pools.iter().position(|pool| pool.stream == stream).unwrap_or_else(|| {
            pools.push(Pool { stream, recorder: None, recordings: Vec::new() });
            pools.len() - 1
        });
        &mut pools[position]
    }

    /// Whether a replay would overwrite nothing that is still in use.
    pub fn may_replay(&self, recording: &Arc<Recording>) -> bool {
        self.recordings.iter().skip_while(|other| !Arc::ptr_eq(other, recording)).all(|other| other.is_free())
    }
}
