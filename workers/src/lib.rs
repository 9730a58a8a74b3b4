//! Builds kernels on worker pools.
