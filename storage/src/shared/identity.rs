//! The certificate with which we answer a server that asks for one.

use std::path::PathBuf;

use redis::{Client, ClientTlsConfig, TlsCertificates};
use stoker_config::Settings;

pub fn present(client: Client, settings: &Settings) -> Result<Client, String> {
    let (certificate, key) = match (&settings.queue_certificate, &settings.queue_key) {
        (None, None) => return Ok(client),
        (None, Some(_)) => return Err("STOKER_QUEUE_KEY is set, but STOKER_QUEUE_CERTIFICATE is not".to_owned()),
        (Some(certificate), key) => (certificate, key.as_ref().unwrap_or(certificate)),
    };
    let read = |path: &PathBuf| std::fs::read(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()));
    let identity = ClientTlsConfig { client_cert: read(certificate)?, client_key: read(key)? };
    let certificates = TlsCertificates { client_tls: Some(identity), root_cert: None };
    Client::build_with_tls(client.get_connection_info().clone(), certificates).map_err(|cause| {
        format!("STOKER_QUEUE_CERTIFICATE and STOKER_QUEUE_KEY must be PEM files, for a rediss:// queue ({cause})")
    })
}
