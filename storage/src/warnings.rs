//! Tells the user about each kind of trouble once.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

#[derive(Clone)]
pub struct Warnings {
    show: Arc<dyn Fn(&str) + Send + Sync>,
    shown: Arc<Mutex<BTreeSet<&'static str>>>,
}

impl Warnings {
    /// `show` may be called on any thread.
    pub fn new(show: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { show: Arc::new(show), shown: Arc::default() }
    }

    pub fn once(&self, topic: &'static str, text: &str) {
        let is_new = self.shown.lock().unwrap_or_else(PoisonError::into_inner).insert(topic);
        if is_new {
            (self.show)(text);
        }
    }
}
