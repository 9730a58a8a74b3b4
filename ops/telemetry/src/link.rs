//! The connection to a collector. It reports the failures that the SDK would swallow.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{
    ExporterBuildError, MetricExporter, OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, RetryPolicy, SpanExporter, WithHttpConfig,
};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceResponse;
use prost::Message;
use reqwest::blocking::Client;
use reqwest::header::CONTENT_TYPE;
use reqwest::{StatusCode, Url};

use crate::signal::Signal;

/// Called on an exporter's thread with the reason why something was lost.
pub type Report = Arc<dyn Fn(String) + Send + Sync>;

pub struct Link {
    signal: Signal,
    client: Client,
    /// The endpoint's scheme, host and port. The rest of it may hold a password.
    pub origin: String,
    report: Report,
}

impl Link {
    /// `None` if the signal is not to be sent. `limit` takes the place of the timeout in the environment.
    pub fn new(signal: Signal, limit: Option<Duration>, report: Report) -> Result<Option<Self>, String> {
        let Some(endpoint) = signal.endpoint() else { return Ok(None) };
        let url = Url::parse(&endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or("the OTLP endpoint must be a URL that starts with http:// or https://")?;
        if signal.option("PROTOCOL").is_some_and(|protocol| protocol.eq_ignore_ascii_case("grpc")) {
            return Err("the OTLP protocol must be http/protobuf, not grpc".to_owned());
        }
        let given = signal.option("TIMEOUT").and_then(|text| text.parse().ok()).map(Duration::from_millis);
        let limit = limit.or(given).unwrap_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT);
        // Zero means no limit.
        let client = Client::builder().timeout(Some(limit).filter(|limit| !limit.is_zero()));
        let is_encrypted = url.scheme() == "https";
        if is_encrypted && !cfg!(feature = "tls") {
            return Err("the OTLP endpoint asks for TLS, and stoker was built without its `tls` feature".to_owned());
        }
        #[cfg(feature = "tls")]
        let client = crate::tls::configure(client, signal, is_encrypted)?;
        let client = client.build().map_err(|cause| innermost(&cause))?;
        Ok(Some(Self { signal, client, origin: url.origin().ascii_serialization(), report }))
    }

    /// Retries would only hold up the exit of a process whose collector is gone.
    pub fn for_spans(self) -> Result<SpanExporter, String> {
        let builder = SpanExporter::builder().with_http().with_retry_policy(RetryPolicy::disabled());
        builder.with_http_client(self).build().map_err(|cause| without_endpoint(Signal::Traces, &cause))
    }

    pub fn for_metrics(self) -> Result<MetricExporter, String> {
        let builder = MetricExporter::builder().with_http().with_retry_policy(RetryPolicy::disabled());
        builder.with_http_client(self).build().map_err(|cause| without_endpoint(Signal::Metrics, &cause))
    }
}

#[async_trait::async_trait]
impl HttpClient for Link {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let reply = self.client.send_bytes(request).await;
        let problem = match reply.as_ref().map(Response::status) {
            // A collector such as Jaeger takes spans alone.
            Ok(StatusCode::NOT_FOUND) if self.signal == Signal::Metrics => return reply,
            Ok(status) if status.is_success() => match reply.as_ref().ok().and_then(complaint) {
                Some(complaint) => complaint,
                None => return reply,
            },
            Ok(status) => format!("answers {status}"),
            Err(cause) => format!("cannot be reached: {}", innermost(cause.as_ref())),
        };
        (self.report)(format!("the collector at {} {problem}", self.origin));
        reply
    }
}

/// What is wrong with an answer whose status says that all is well.
fn complaint(reply: &Response<Bytes>) -> Option<String> {
    if reply.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html")) {
        return Some("answers with a web page. Jaeger takes spans on port 4318, and shows them on 16686".to_owned());
    }
    // The answer to metrics has the same fields.
    let partial = ExportTraceServiceResponse::decode(&reply.body()[..]).ok()?.partial_success?;
    let reason: String = partial.error_message.chars().take(200).collect();
    (partial.rejected_spans > 0).then(|| format!("rejected {} of what it was sent: {reason}", partial.rejected_spans))
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.origin)
    }
}

/// The outer errors say only that a request failed, and quote its whole URL.
pub fn innermost(error: &dyn Error) -> String {
    error.source().map_or_else(|| error.to_string(), innermost)
}

fn without_endpoint(signal: Signal, error: &ExporterBuildError) -> String {
    signal.endpoint().iter().fold(error.to_string(), |text, endpoint| text.replace(endpoint, "<hidden>"))
}
