//! Builds, links and evaluates guards.
