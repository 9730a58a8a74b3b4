//! Turns a traced graph into schedules of fused kernels.
