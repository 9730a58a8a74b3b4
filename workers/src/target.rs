//! Which vectors this process builds for.

use stoker_codegen::host_target;
use stoker_config::{Settings, Vectors};
use stoker_ir::loops::Target;

pub fn target_of(settings: &Settings) -> Target {
    match settings.target {
        Vectors::Native => host_target(),
        Vectors::Sse2 => Target::Sse2,
        Vectors::Avx2 => Target::Avx2,
        Vectors::Avx512 => Target::Avx512,
        Vectors::Neon => Target::Neon,
    }
}

/// Whether this processor has all the instructions of the kernels that these settings build.
pub fn runs_own_kernels(settings: &Settings) -> bool {
    !matches!(
        (host_target(), target_of(settings)),
        (Target::Sse2, Target::Avx2) | (Target::Sse2 | Target::Avx2, Target::Avx512)
    )
}
