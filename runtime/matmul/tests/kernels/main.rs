//! Checks each instruction set that this processor has against sums in `f64`, on 1, 3 and 16 threads.
#![allow(unsafe_code, reason = "the kernels take raw pointers")]

mod attention;
mod convolutions;
mod fenced;
mod layers;
mod narrow;
mod products;
