//! Renders loop IR as vector C.
