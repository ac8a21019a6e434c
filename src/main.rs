//! The `shapewise` command. The wheel calls the same code.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: shapewise::cli::Allocator = shapewise::cli::Allocator;

fn main() -> ExitCode {
    shapewise::cli::main(std::env::args_os().collect(), None).into()
}
