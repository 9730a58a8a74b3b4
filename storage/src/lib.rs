//! The persistent cache.
