//! `shapewise import`.

use std::path::PathBuf;

use super::context::{Context, warn_of_skipped};
use super::output::{self, contents, counted};
use super::{Failure, Outcome, files};
use crate::session::code::blob_stores;
use crate::session::code::bundle::Bundle;
use crate::session::stock;
use crate::store::{Key, WaitClock};
use crate::{Config, Profile};

/// Add profile files, or what stock PyTorch has stored, to the job
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  shapewise import --job ranker code_state_ranker_*.pkl\n  \
                        shapewise import --job ranker --from-torch --redis redis://cache.internal")]
pub(super) struct Args {
    /// .shapes files, bundles, JSON exports or PyTorch's pickles
    #[arg(value_name = "FILE", required_unless_present = "from_torch")]
    files: Vec<PathBuf>,
    /// Add the job's stock profiles, of all ranks, from Inductor's cache and from Redis
    #[arg(long)]
    from_torch: bool,
}

pub(super) fn main(args: Args, context: &Context) -> Outcome {
    let job = context.job()?;
    // The files' own generations say nothing about this job, or about one another.
    let nothing = Profile::new();
    let mut incoming =
        files::join(&args.files, |_, file| nothing.rebased(&file, Profile::AFTER_ALL_REMOVALS))?;
    let mut inputs = args.files.len();
    if args.from_torch {
        inputs += add_stock(&mut incoming, &context.settings()?.config, &job.key)?;
    }
    let (stores, mut pieces) = (blob_stores(&context.settings()?.config)?, 0);
    for path in &args.files {
        pieces += Bundle::open(path)?.map_or(Ok(0), |it| it.copy_blobs(&job.key, &stores))?;
    }
    let mut is_news = false;
    warn_of_skipped(job.update(|profile| is_news = profile.import(&incoming))?);
    let (inputs, mut contents) = (counted(inputs, "profile"), contents(&incoming));
    if pieces > 0 {
        contents += &format!(", and {} of code", counted(pieces, "piece"));
    }
    let remark = if is_news { "" } else { ", all known already" };
    output::note(format_args!("{}: imported {inputs}: {contents}{remark}", job.key));
    Ok(0)
}

/// Returns how many stock profiles there were.
fn add_stock(incoming: &mut Profile, config: &Config, key: &Key) -> Result<usize, Failure> {
    let (mut found, mut places) = (Vec::new(), Vec::new());
    if let Some(cache) = &config.torch_cache {
        found.push(stock::read_files(cache, key, config.stock_rank, &WaitClock::default()));
        places.push(cache.join("dynamo").display().to_string());
    }
    if let Some(remote) = config.remote() {
        found.push(stock::read_redis(&*remote.open()?, key, config.stock_rank)?);
        places.push(remote.url.to_string());
    }
    let mut count = 0;
    for contents in found {
        if let Some(error) = contents.skipped.into_iter().next() {
            return Err(error.into());
        }
        incoming.import(&contents.profile);
        count += contents.names.len();
    }
    if count == 0 {
        return Err(Failure::Message(format!(
            "PyTorch has no profile of {key} in {}",
            places.join(" or ")
        )));
    }
    Ok(count)
}
