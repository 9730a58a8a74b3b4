//! Carries a trace to another process, as a W3C `traceparent`.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

const FIELD: &str = "traceparent";

/// `None` if the span is not being exported.
pub fn traceparent(span: &Span) -> Option<String> {
    let mut fields = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut fields);
    fields.remove(FIELD)
}

/// Makes a span that has not been entered yet the child of one in another process.
pub fn adopt_parent(span: &Span, traceparent: &str) {
    let fields = HashMap::from([(FIELD.to_owned(), traceparent.to_owned())]);
    // This fails only for a span that is not being exported.
    span.set_parent(TraceContextPropagator::new().extract(&fields)).ok();
}
