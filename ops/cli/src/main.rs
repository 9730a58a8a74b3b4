//! `stoker` for machines without Python, such as build workers.

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(stoker_cli::run(&std::env::args_os().skip(1).collect::<Vec<_>>(), &Vec::new))
}
