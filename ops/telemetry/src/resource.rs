//! The attributes that say which process a span or a metric comes from.

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::IdGenerator;
use percent_encoding::percent_decode_str;

use crate::ids::FromSystem;
use crate::signal::variable;

/// `OTEL_SERVICE_NAME` beats `OTEL_RESOURCE_ATTRIBUTES`, which beats our own attributes.
pub fn describe(service: &'static str) -> Resource {
    let ours = [
        KeyValue::new("service.name", service),
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        // Each stream of metrics may have only one writer, and containers all have the same process number.
        KeyValue::new("service.instance.id", FromSystem.new_trace_id().to_string()),
        KeyValue::new("process.pid", i64::from(std::process::id())),
    ];
    // The values are percent-encoded, which the SDK does not undo.
    let given = EnvResourceDetector::new().detect();
    let decoded = given.iter().map(|(key, value)| {
        KeyValue::new(key.clone(), percent_decode_str(&value.as_str()).decode_utf8_lossy().into_owned())
    });
    Resource::builder_empty()
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_attributes(ours)
        .with_attributes(decoded)
        .with_attributes(variable("OTEL_SERVICE_NAME").map(|name| KeyValue::new("service.name", name)))
        .build()
}
