//! Runs a plan's graphs on real tensors.
