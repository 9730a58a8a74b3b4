//! Runs a plan's script: side effects, results and resumption.
