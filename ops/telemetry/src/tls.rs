//! Whom the exporter trusts and who it says it is. The SDK reads none of these variables.

use reqwest::blocking::ClientBuilder;
use reqwest::{Certificate, Identity};

use crate::link::innermost;
use crate::signal::Signal;

pub fn configure(client: ClientBuilder, signal: Signal, is_encrypted: bool) -> Result<ClientBuilder, String> {
    // reqwest leaves the choice of cryptography to its user. This fails only if it has been made already.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but the queue's client uses it too")]
    let provider = rustls::crypto::ring::default_provider();
    provider.install_default().ok();
    if !is_encrypted {
        // Otherwise it would load the system's certificates, and fail on a machine that has none.
        return Ok(client.tls_certs_only([]));
    }
    let read = |option| {
        let contents = |path| std::fs::read(&path).map_err(|cause| format!("cannot read {path}: {cause}"));
        signal.option(option).map(contents).transpose()
    };
    let client = match read("CERTIFICATE")?.map(|pem| Certificate::from_pem_bundle(&pem)) {
        None => client,
        Some(Ok(trusted)) if !trusted.is_empty() => client.tls_certs_only(trusted),
        Some(_) => return Err("OTEL_EXPORTER_OTLP_CERTIFICATE must name a file of PEM certificates".to_owned()),
    };
    let own: Vec<_> = [read("CLIENT_CERTIFICATE")?, read("CLIENT_KEY")?].into_iter().flatten().collect();
    if own.is_empty() {
        return Ok(client);
    }
    let identity = Identity::from_pem(&own.join(&b'\n'));
    Ok(client.identity(identity.map_err(|cause| format!("the client's certificate and key: {}", innermost(&cause)))?))
}
