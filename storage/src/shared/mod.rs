//! The shared tier: the same records as on disk, signed, under keys with a lifetime on a Valkey or Redis server.

#[cfg(feature = "tls")]
mod identity;
mod impatient;
mod server;
mod signer;

pub use server::{Server, ServerError};

use crate::envelope::Envelope;
use crate::record::{Artifact, PlanRecord};
use crate::{Digest, Library, Name, hex};

/// A week, from the last use.
const LIFETIME_SECONDS: u64 = 7 * 24 * 3600;
const PLANS_PER_KEY: usize = 64;

impl Server {
    /// The plans under a key, newest first, except for those that `is_known` accepts.
    pub(crate) fn plans(
        &self,
        key: &Digest,
        is_known: impl Fn(&Name) -> bool,
    ) -> Result<Vec<(Name, Envelope, PlanRecord)>, ServerError> {
        let list = self.key("plans", &hex(key));
        let mut listing = redis::pipe();
        listing.cmd("ZREVRANGE").arg(&list).arg(0).arg(PLANS_PER_KEY - 1);
        listing.cmd("EXPIRE").arg(&list).arg(LIFETIME_SECONDS).ignore();
        let (ids,): (Vec<Vec<u8>>,) = self.query(&listing)?;
        let names = ids.into_iter().filter_map(|id| Some(Name::Plan { key: *key, id: id.try_into().ok()? }));
        let mut plans = Vec::new();
        for name in names.filter(|name| !is_known(name)) {
            if let Some((envelope, Artifact::Plan(plan))) = self.record(&name)? {
                plans.push((name, envelope, plan));
            }
        }
        Ok(plans)
    }

    pub(crate) fn store_plan(&self, key: &Digest, envelope: &Envelope) -> Result<(), ServerError> {
        let list = self.key("plans", &hex(key));
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        let mut commands = self.storing(&Name::Plan { key: *key, id: envelope.id() }, envelope);
        commands.cmd("ZADD").arg(&list).arg(now).arg(&envelope.id()[..]);
        commands.cmd("ZREMRANGEBYRANK").arg(&list).arg(0).arg(-1 - PLANS_PER_KEY as i64);
        commands.cmd("EXPIRE").arg(&list).arg(LIFETIME_SECONDS);
        self.query(&commands)
    }

    /// The libraries that hold any of these kernels.
    pub fn libraries(&self, kernels: &[Digest]) -> Result<Vec<Library>, ServerError> {
        let keys: Vec<_> = kernels.iter().map(|kernel| self.key("kernel", &hex(kernel))).collect();
        let pointers = self.get_signed(&keys, Some(LIFETIME_SECONDS))?;
        let mut ids: Vec<Digest> = pointers.into_iter().filter_map(|id| id?.try_into().ok()).collect();
        ids.sort_unstable();
        ids.dedup();
        let mut libraries = Vec::new();
        for id in ids {
            if let Some((_, Artifact::Library(library))) = self.record(&Name::Library { id })? {
                libraries.push(library);
            }
        }
        Ok(libraries)
    }

    pub fn store_library(&self, library: &Library) -> Result<(), ServerError> {
        let envelope = Envelope::seal(library).map_err(|damage| self.error(damage))?;
        let mut commands = self.storing(&Name::Library { id: envelope.id() }, &envelope);
        for kernel in &library.kernels {
            self.set_signed(&mut commands, &self.key("kernel", &hex(kernel)), &envelope.id(), LIFETIME_SECONDS);
        }
        self.query(&commands)
    }

    fn record(&self, name: &Name) -> Result<Option<(Envelope, Artifact)>, ServerError> {
        let mut found = self.get_signed(&[self.key("record", &hex(name.id()))], Some(LIFETIME_SECONDS))?;
        let envelope = found.pop().flatten().and_then(|bytes| Envelope::check(bytes).ok());
        Ok(envelope.and_then(|envelope| name.open(&envelope).ok().map(|artifact| (envelope, artifact))))
    }

    fn storing(&self, name: &Name, envelope: &Envelope) -> redis::Pipeline {
        let mut commands = redis::pipe();
        self.set_signed(&mut commands, &self.key("record", &hex(name.id())), envelope.bytes(), LIFETIME_SECONDS);
        commands
    }
}
