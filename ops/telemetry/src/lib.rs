//! Exports `tracing` spans and a few metrics through OpenTelemetry, over OTLP/HTTP.
//!
//! Nothing here is global. A forked child forgets its parent's [`Telemetry`], whose threads it does not have, and
//! starts its own.

mod context;
mod ids;

use std::sync::mpsc;
use std::time::Duration;

pub use context::{adopt_parent, traceparent};
use opentelemetry::KeyValue;
use opentelemetry::metrics::MeterProvider;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{MetricExporter, RetryPolicy, SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::{IdGenerator, SdkTracerProvider};
use tracing::Dispatch;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Layer, SubscriberExt};

const SCOPE: &str = "stoker";

#[derive(Clone, Copy, Debug)]
pub enum Signal {
    Traces,
    Metrics,
}

impl Signal {
    fn name(self) -> &'static str {
        match self {
            Signal::Traces => "TRACES",
            Signal::Metrics => "METRICS",
        }
    }
}

/// Why a signal cannot be sent as the variables ask. The SDK would ignore the protocol, and lose it in silence.
pub fn obstacle(signal: Signal) -> Option<&'static str> {
    if !endpoint(signal)?.starts_with("http://") {
        return Some("the OTLP endpoint must start with http://");
    }
    let protocol = variable(&format!("OTEL_EXPORTER_OTLP_{}_PROTOCOL", signal.name()));
    let protocol = protocol.or_else(|| variable("OTEL_EXPORTER_OTLP_PROTOCOL"))?;
    protocol.eq_ignore_ascii_case("grpc").then_some("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, not grpc")
}

/// Where the standard `OTEL_*` variables send a signal, if anywhere.
pub fn endpoint(signal: Signal) -> Option<String> {
    let name = signal.name();
    let is_disabled = variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let names_otlp = |list: String| list.split(',').any(|exporter| exporter.trim().eq_ignore_ascii_case("otlp"));
    if is_disabled || !variable(&format!("OTEL_{name}_EXPORTER")).is_none_or(names_otlp) {
        return None;
    }
    variable(&format!("OTEL_EXPORTER_OTLP_{name}_ENDPOINT")).or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT"))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

#[derive(Clone)]
pub struct Telemetry {
    dispatch: Dispatch,
    traces: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
}

impl Telemetry {
    /// Without an endpoint this gives `None` and starts no thread. The error is a warning for the user.
    pub fn start(service: &'static str) -> Result<Option<Self>, String> {
        if endpoint(Signal::Traces).is_none() && endpoint(Signal::Metrics).is_none() {
            return Ok(None);
        }
        if let Some(obstacle) = obstacle(Signal::Traces).or_else(|| obstacle(Signal::Metrics)) {
            return Err(format!("spans will not be exported: {obstacle}"));
        }
        let failed = |cause| format!("spans will not be exported; check the OTEL_* settings: {cause}");
        // Retries would only hold up the exit of a process whose collector is gone.
        let once = RetryPolicy::disabled;
        let spans =
            endpoint(Signal::Traces).map(|_| SpanExporter::builder().with_http().with_retry_policy(once()).build());
        let meters =
            endpoint(Signal::Metrics).map(|_| MetricExporter::builder().with_http().with_retry_policy(once()).build());
        let (spans, meters) = (spans.transpose().map_err(failed)?, meters.transpose().map_err(failed)?);

        let resource = resource(service);
        let traces = spans.map(|exporter| {
            let builder = SdkTracerProvider::builder().with_id_generator(ids::FromSystem);
            builder.with_resource(resource.clone()).with_batch_exporter(exporter).build()
        });
        let metrics = meters.map(|exporter| {
            SdkMeterProvider::builder().with_resource(resource).with_periodic_exporter(exporter).build()
        });
        Ok(Some(Self { dispatch: traces.as_ref().map_or_else(Dispatch::none, subscriber), traces, metrics }))
    }

    /// Spans are exported from threads that have this as their default.
    pub fn dispatch(&self) -> Dispatch {
        self.dispatch.clone()
    }

    /// `read` is called on the exporter's thread.
    pub fn observe_counter(&self, name: &str, description: &str, read: impl Fn() -> u64 + Send + Sync + 'static) {
        if let Some(metrics) = &self.metrics {
            let meter = metrics.meter(SCOPE);
            let counter = meter.u64_observable_counter(name.to_owned()).with_description(description.to_owned());
            counter.with_callback(move |observer| observer.observe(read(), &[])).build();
        }
    }

    pub fn observe_gauge(&self, name: &str, description: &str, read: impl Fn() -> u64 + Send + Sync + 'static) {
        if let Some(metrics) = &self.metrics {
            let meter = metrics.meter(SCOPE);
            let gauge = meter.u64_observable_gauge(name.to_owned()).with_description(description.to_owned());
            gauge.with_callback(move |observer| observer.observe(read(), &[])).build();
        }
    }

    /// Sends the spans that have ended, waiting no longer than `timeout`.
    pub fn flush(&self, timeout: Duration) {
        let traces = self.traces.clone();
        within(timeout, move || drop(traces.map(|traces| traces.force_flush())));
    }

    /// Sends what is left, waiting no longer than `timeout`.
    pub fn shutdown(&self, timeout: Duration) {
        let (traces, metrics) = (self.traces.clone(), self.metrics.clone());
        within(timeout, move || {
            drop(traces.map(|traces| traces.shutdown()));
            drop(metrics.map(|metrics| metrics.shutdown()));
        });
    }
}

/// The SDK's own waits are fixed at several seconds, so they are left to a thread that nobody joins.
fn within(timeout: Duration, work: impl FnOnce() + Send + 'static) {
    let (done, finished) = mpsc::sync_channel::<()>(0);
    let spawned = std::thread::Builder::new().name("stoker-flush".to_owned()).spawn(move || {
        work();
        drop(done);
    });
    if spawned.is_ok() {
        finished.recv_timeout(timeout).ok();
    }
}

fn resource(service: &'static str) -> Resource {
    let mut resource = Resource::builder().with_attributes([
        KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        KeyValue::new("process.pid", i64::from(std::process::id())),
    ]);
    let is_given = |key: &str| variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|pairs| pairs.contains(key));
    // Each stream of metrics may have only one writer, and containers all have the same process number.
    if !is_given("service.instance.id=") {
        let id = ids::FromSystem.new_trace_id().to_string();
        resource = resource.with_attribute(KeyValue::new("service.instance.id", id));
    }
    if variable("OTEL_SERVICE_NAME").is_none() && !is_given("service.name=") {
        resource = resource.with_service_name(service);
    }
    resource.build()
}

fn subscriber(traces: &SdkTracerProvider) -> Dispatch {
    // Locations would be those of our Rust source, and would hide the user's own `code.*` attributes.
    let layer = tracing_opentelemetry::layer()
        .with_tracer(traces.tracer(SCOPE))
        .with_location(false)
        .with_target(false)
        .with_tracked_inactivity(false);
    let ours = filter_fn(|about| about.target().starts_with("stoker") || about.target().starts_with("_native"));
    Dispatch::new(tracing_subscriber::registry().with(layer.with_filter(ours)))
}
