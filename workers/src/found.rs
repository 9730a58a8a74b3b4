//! The machine code gathered so far for one request.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use stoker_ir::Digest;
use stoker_ir::loops::{Kernel, Target};
use stoker_storage::{Cache, Library};

use crate::{Built, KernelLocation, kernel_key};

#[derive(Clone, Copy)]
pub enum Origin {
    Cache,
    Local,
    Remote,
}

pub struct Found<'a> {
    /// As they were asked for, repeats included.
    wanted: Vec<(Digest, &'a Kernel)>,
    missing: HashSet<Digest>,
    library_of: HashMap<Digest, usize>,
    built: Built,
}

impl<'a> Found<'a> {
    pub fn nothing(kernels: &[&'a Kernel], target: Target) -> Self {
        let wanted: Vec<_> = kernels.iter().map(|kernel| (kernel_key(kernel, target), *kernel)).collect();
        let missing = wanted.iter().map(|(key, _)| *key).collect();
        Self { wanted, missing, library_of: HashMap::new(), built: Built::default() }
    }

    pub fn is_complete(&self) -> bool {
        self.missing.is_empty()
    }

    /// Each once, in the order asked for.
    pub fn missing(&self) -> Vec<(Digest, &'a Kernel)> {
        let mut unlisted = self.missing.clone();
        self.wanted.iter().filter(|(key, _)| unlisted.remove(key)).copied().collect()
    }

    pub fn add(&mut self, library: Library, origin: Origin) {
        let served: Vec<_> = library.kernels.into_iter().filter(|key| self.missing.remove(key)).collect();
        if served.is_empty() {
            return;
        }
        *match origin {
            Origin::Cache => &mut self.built.cached,
            Origin::Local => &mut self.built.local_builds,
            Origin::Remote => &mut self.built.remote_builds,
        } += served.len();
        self.library_of.extend(served.into_iter().map(|key| (key, self.built.libraries.len())));
        self.built.libraries.push(Arc::from(library.bytes));
    }

    pub fn look_in(&mut self, cache: &Cache, compiler: Option<&Digest>) {
        for (key, _) in self.missing() {
            // An earlier library may have brought this kernel too.
            if self.missing.contains(&key)
                && let Some(library) = cache.locate(&key, compiler).and_then(|id| cache.library(&id))
            {
                self.add(library, Origin::Cache);
            }
        }
    }

    /// `None` while a kernel is missing.
    pub fn finish(self) -> Option<Built> {
        let locate = |(key, kernel): &(Digest, &Kernel)| {
            Some(KernelLocation { library: *self.library_of.get(key)?, symbol: stoker_codegen::symbol(kernel) })
        };
        Some(Built { kernels: self.wanted.iter().map(locate).collect::<Option<_>>()?, ..self.built })
    }
}
