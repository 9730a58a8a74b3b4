//! Cargo packs a crate only if its build script lies inside it.

#[path = "../codegen/build.rs"]
mod source_hash;

fn main() -> std::io::Result<()> {
    source_hash::main()
}
