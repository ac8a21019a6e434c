//! The `shapewise` command. The wheel calls the same code.

use std::process::ExitCode;

fn main() -> ExitCode {
    shapewise::cli::main(std::env::args_os().collect(), None).into()
}
