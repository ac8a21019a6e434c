//! `shapewise compile`.

use std::io::Write;

use super::context::Context;
use super::{Failure, Outcome};

#[derive(clap::Args)]
pub(super) struct Args {}

pub(super) fn main(_: Args, _: &Context, _: &mut dyn Write) -> Outcome {
    Err(Failure::Message("not implemented".into()))
}
