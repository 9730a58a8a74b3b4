//! Trace and span ids that stay unique across `fork`.

use opentelemetry::{SpanId, TraceId};
use opentelemetry_sdk::trace::IdGenerator;

/// The SDK's own generator keeps its state in the thread, so a forked child would repeat its parent's ids.
#[derive(Debug)]
pub struct FromSystem;

impl IdGenerator for FromSystem {
    fn new_trace_id(&self) -> TraceId {
        TraceId::from_bytes(random())
    }

    fn new_span_id(&self) -> SpanId {
        SpanId::from_bytes(random())
    }
}

/// If the system has no randomness the id is zero, which marks a span as invalid.
fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).ok();
    bytes
}
