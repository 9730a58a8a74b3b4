//! Exports `tracing` spans and a few metrics through OpenTelemetry, over OTLP/HTTP.
//!
//! Nothing here is global. A forked child forgets its parent's [`Telemetry`], whose threads it does not have, and
//! starts its own.

mod context;
mod ids;
mod link;
mod resource;
mod signal;
#[cfg(feature = "tls")]
mod tls;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

pub use context::{adopt_parent, traceparent};
use link::{Link, Report};
use opentelemetry::metrics::MeterProvider;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanExporter};
use signal::Signal;
use tracing::Dispatch;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Layer, SubscriberExt};

const SCOPE: &str = "stoker";

/// Sends the collector a request with no spans in it, and gives its address. `None` if spans are not exported.
pub fn probe(limit: Duration) -> Result<Option<String>, String> {
    let (report, reported) = mpsc::channel();
    let report = Arc::new(move |problem| drop(report.send(problem)));
    let Some(link) = Link::new(Signal::Traces, Some(limit), report)? else { return Ok(None) };
    let origin = link.origin.clone();
    let sent = futures_executor::block_on(link.for_spans()?.export(Vec::new()));
    reported.try_recv().map_or_else(|_| sent.map(|()| Some(origin)).map_err(|cause| cause.to_string()), Err)
}

pub struct Telemetry {
    dispatch: Dispatch,
    traces: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
}

impl Telemetry {
    /// Without an endpoint this gives `None` and starts no thread.
    ///
    /// `warn` is told of the first thing that is lost, on any thread. A signal that cannot be sent spares the other.
    pub fn start(service: &'static str, warn: fn(&str)) -> Option<Self> {
        let has_warned = AtomicBool::new(false);
        let report: Report = Arc::new(move |problem| {
            if !has_warned.swap(true, Ordering::Relaxed) {
                warn(&format!("spans or metrics are not being exported: {problem}"));
            }
        });
        let link = |signal| Link::new(signal, None, report.clone()).transpose();
        let spans = link(Signal::Traces).and_then(|link| link.and_then(Link::for_spans).map_err(&*report).ok());
        let meters = link(Signal::Metrics).and_then(|link| link.and_then(Link::for_metrics).map_err(&*report).ok());
        if spans.is_none() && meters.is_none() {
            return None;
        }

        let resource = resource::describe(service);
        let traces = spans.map(|exporter| {
            let builder = SdkTracerProvider::builder().with_id_generator(ids::FromSystem);
            builder.with_resource(resource.clone()).with_batch_exporter(exporter).build()
        });
        let metrics = meters.map(|exporter| {
            SdkMeterProvider::builder().with_resource(resource).with_periodic_exporter(exporter).build()
        });
        Some(Self { dispatch: traces.as_ref().map_or_else(Dispatch::none, subscriber), traces, metrics })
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

    /// Sends what is left, waiting no longer than `timeout`.
    ///
    /// The SDK's own waits are fixed at several seconds, so each is left to a thread that nobody joins.
    pub fn shutdown(&self, timeout: Duration) {
        let (running, finished) = mpsc::channel::<()>();
        let (traces, metrics) = (self.traces.clone(), self.metrics.clone());
        detach(running.clone(), move || drop(traces.map(|traces| traces.shutdown())));
        detach(running, move || drop(metrics.map(|metrics| metrics.shutdown())));
        finished.recv_timeout(timeout).ok();
    }
}

/// `running` is dropped when the work ends, or at once if there is no thread for it.
fn detach(running: mpsc::Sender<()>, work: impl FnOnce() + Send + 'static) {
    let thread = std::thread::Builder::new().name("stoker-flush".to_owned());
    drop(thread.spawn(move || {
        work();
        drop(running);
    }));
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
