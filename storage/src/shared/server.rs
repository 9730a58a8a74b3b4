//! Connections to the fleet's server, with time limits on every step.

use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use redis::{Client, Connection, FromRedisValue, InfoDict, IntoConnectionInfo, Pipeline, RedisResult};
use stoker_config::Settings;
use stoker_process::forks::resting;

use super::impatient::Impatient;
use super::signer::Signer;
use crate::{FORMAT, Warnings, hex};

const CONNECT_LIMIT: Duration = Duration::from_secs(1);
const REPLY_LIMIT: Duration = Duration::from_secs(3);
/// After a failure, requests fail at once for this long, so that a dead server costs one wait and not one for each.
const REST: Duration = Duration::from_secs(3);

/// Names the server by host and port alone: its URL may hold a password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ServerError(String);

pub struct Server {
    client: Client,
    signer: Signer,
    /// Derived from the secret, so that fleets with different secrets can share a server and never meet.
    namespace: String,
    links: Mutex<Links>,
    warnings: Warnings,
}

#[derive(Default)]
struct Links {
    idle: Vec<Connection>,
    failure: Option<(Instant, ServerError)>,
}

impl Server {
    /// `None` if no queue is set. It connects at first use.
    pub fn new(settings: &Settings, warnings: Warnings) -> Result<Option<Self>, ServerError> {
        let Some(url) = &settings.queue_url else { return Ok(None) };
        let refuse = |problem: &str| ServerError(problem.to_owned());
        let secret = settings.secret.as_ref().ok_or_else(|| {
            refuse("a queue needs STOKER_SECRET, the same on every machine; `openssl rand -hex 32` makes one")
        })?;
        if !cfg!(feature = "tls") && ["rediss:", "valkeys:"].iter().any(|scheme| url.reveal().starts_with(scheme)) {
            return Err(refuse("STOKER_QUEUE_URL asks for TLS, and stoker was built without its `tls` feature"));
        }
        let client = url.reveal().into_connection_info().and_then(|address| {
            // Announcing the library takes two more replies, and each would get the whole time limit.
            let quiet = address.redis_settings().clone().set_skip_set_lib_name();
            Client::open(address.set_redis_settings(quiet))
        });
        let client = client.map_err(|cause| {
            refuse(&format!(
                "STOKER_QUEUE_URL must be redis://[user:password@]host[:port][/database], with any / ? # in the \
                 password written as %2F %3F %23 ({cause})"
            ))
        })?;
        #[cfg(feature = "tls")]
        let client = super::identity::present(client, settings).map_err(ServerError)?;
        let signer = Signer::new(secret);
        let namespace = format!("stoker:{FORMAT}:{}", &hex(&signer.tag("namespace", &[]))[..16]);
        Ok(Some(Self { client, signer, namespace, links: Mutex::default(), warnings }))
    }

    pub fn address(&self) -> String {
        self.client.get_connection_info().addr().to_string()
    }

    pub fn key(&self, kind: &str, name: &str) -> String {
        format!("{}:{kind}:{name}", self.namespace)
    }

    pub fn sign(&self, key: &str, value: &[u8]) -> Vec<u8> {
        self.signer.sign(key, value)
    }

    /// The value, if a holder of the secret stored it under this key. Nothing else may be decoded.
    pub fn verify<'a>(&self, key: &str, signed: &'a [u8]) -> Option<&'a [u8]> {
        let value = self.signer.verify(key, signed);
        if value.is_none() {
            let text = format!("ignoring an entry on the queue at {} that has a wrong signature", self.address());
            self.warnings.once("signature", &text);
        }
        value
    }

    pub fn set_signed(&self, commands: &mut Pipeline, key: &str, value: &[u8], seconds: u64) {
        commands.cmd("SET").arg(key).arg(self.sign(key, value)).arg("EX").arg(seconds).ignore();
    }

    /// One answer for each key. With `renew_seconds`, those that exist live that much longer.
    pub fn get_signed(&self, keys: &[String], renew_seconds: Option<u64>) -> Result<Vec<Option<Vec<u8>>>, ServerError> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let mut reading = redis::pipe();
        reading.cmd("MGET").arg(keys);
        let (signed,): (Vec<Option<Vec<u8>>>,) = self.query(&reading)?;
        let verified = |(key, signed): (&String, Option<Vec<u8>>)| self.verify(key, &signed?).map(<[u8]>::to_vec);
        let values: Vec<_> = keys.iter().zip(signed).map(verified).collect();
        if let Some(seconds) = renew_seconds.filter(|_| values.iter().any(Option::is_some)) {
            let mut renewing = redis::pipe();
            for (key, _) in keys.iter().zip(&values).filter(|(_, value)| value.is_some()) {
                renewing.cmd("EXPIRE").arg(key).arg(seconds);
            }
            self.query::<()>(&renewing)?;
        }
        Ok(values)
    }

    /// A cluster answers some requests and refuses those whose keys lie in several slots, so it would only half work.
    pub fn refuse_cluster(&self) -> Result<(), ServerError> {
        // A server that is down, or that hides INFO, is left to the next request.
        match self.query::<(InfoDict,)>(redis::pipe().cmd("INFO").arg("cluster")) {
            Ok((about,)) if about.get("cluster_enabled") == Some(1) => {
                Err(self.error("it is in cluster mode, and stoker needs a single server"))
            }
            _ => Ok(()),
        }
    }

    /// Sends commands in one round trip. They may be sent twice, so they must be safe to repeat.
    pub fn query<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<T, ServerError> {
        let idle = {
            let mut links = self.links();
            if let Some((_, error)) = links.failure.as_ref().filter(|(when, _)| when.elapsed() < REST) {
                return Err(error.clone());
            }
            links.idle.pop()
        };
        // The server may have closed an idle connection long ago, which says nothing about its health now.
        let reused = idle.map(|connection| self.send(connection, commands));
        let reply = match reused.filter(|reply| !reply.as_ref().is_err_and(|cause| cause.is_connection_dropped())) {
            Some(reply) => reply,
            None => self.connect().and_then(|connection| self.send(connection, commands)),
        };
        reply.map_err(|cause| {
            let error = self.error(&cause);
            if cause.is_io_error() {
                *self.links() = Links { idle: Vec::new(), failure: Some((Instant::now(), error.clone())) };
            }
            error
        })
    }

    fn connect(&self) -> RedisResult<Connection> {
        let connection = resting(|| self.client.get_connection_with_timeout(CONNECT_LIMIT))?;
        connection.set_read_timeout(Some(REPLY_LIMIT))?;
        connection.set_write_timeout(Some(REPLY_LIMIT))?;
        Ok(connection)
    }

    fn send<T: FromRedisValue>(&self, mut connection: Connection, commands: &Pipeline) -> RedisResult<T> {
        let reply = resting(|| commands.query(&mut Impatient(&mut connection)))?;
        self.links().idle.push(connection);
        Ok(reply)
    }

    fn links(&self) -> MutexGuard<'_, Links> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn error(&self, cause: impl Display) -> ServerError {
        let mut cause = cause.to_string();
        // A server that does not know a command repeats its arguments, and those of AUTH are the password.
        if let Some(password) = self.client.get_connection_info().redis_settings().password() {
            cause = cause.replace(password, "<hidden>");
        }
        let cause: String = cause.chars().take(200).collect();
        ServerError(format!("the queue at {} cannot be used: {cause}", self.address()))
    }
}
