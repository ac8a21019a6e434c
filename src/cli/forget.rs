//! `shapewise forget` and `shapewise prune`.

use std::collections::BTreeSet;

use super::context::{Context, no_profile, warn_of_skipped};
use super::output::{self, counted};
use super::{Failure, Outcome};
use crate::session::code::{blob_names, blob_stores};
use crate::store::blobs::Address;
use crate::{Job, Profile};

/// Forget a job, a function or a source; a stale copy on another host cannot bring it back
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  shapewise forget --job ranker --function Net.forward --source \"L['x']\"\n  \
                        shapewise forget --job ranker"
)]
pub(super) struct Args {
    /// Forget only this function, such as `Net.forward`
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Forget only this source, spelled as `show` spells it
    #[arg(long, value_name = "SOURCE")]
    source: Option<String>,
}

/// Remove the versions of functions that an edit has superseded, and graphs and stored code that no
/// recent run used
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shapewise prune --job ranker")]
pub(super) struct PruneArgs {
    /// Say what would be removed, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub(super) fn main(args: Args, context: &Context) -> Outcome {
    let job = context.job()?;
    let (removed, what) = match (args.function.as_deref(), args.source.as_deref()) {
        (None, None) => {
            remove(context, &job, false, |profile| {
                profile.forget_all();
                1
            })?;
            output::note(format_args!("{}: forgot everything", job.key));
            return Ok(0);
        }
        (Some(function), None) => {
            (remove(context, &job, false, |profile| profile.forget_function(function))?, "record")
        }
        (function, Some(source)) => (
            remove(context, &job, false, |profile| profile.forget_source(function, source))?,
            "entry",
        ),
    };
    if removed == 0 {
        let flags = [("--function", args.function), ("--source", args.source)];
        let given: Vec<_> = flags
            .into_iter()
            .filter_map(|(flag, value)| Some(format!("{flag} {:?}", value?)))
            .collect();
        let (key, given) = (&job.key, given.join(" "));
        return Err(Failure::Message(format!(
            "nothing in {key} matches {given}; `shapewise show --all` has the names"
        )));
    }
    output::note(format_args!("{}: forgot {}", job.key, counted(removed, what)));
    Ok(0)
}

pub(super) fn prune(args: PruneArgs, context: &Context) -> Outcome {
    let job = context.job()?;
    let removed =
        counted(remove(context, &job, args.dry_run, Profile::prune)?, "superseded record");
    let verb = if args.dry_run { "would remove" } else { "removed" };
    output::note(format_args!("{}: {verb} {removed}", job.key));
    Ok(0)
}

/// Applies a removal to a job that exists, deletes the code that it frees, and returns its count.
fn remove(
    context: &Context,
    job: &Job,
    is_dry_run: bool,
    removal: impl FnOnce(&mut Profile) -> usize,
) -> Result<usize, Failure> {
    let (mut removed, mut freed) = (None, BTreeSet::new());
    let apply = |profile: &mut Profile| {
        let before = blob_names(profile);
        removed = (!profile.is_empty()).then(|| removal(profile));
        freed = &before - &blob_names(profile);
    };
    if is_dry_run {
        apply(&mut warn_of_skipped(job.load()?).profile);
    } else {
        warn_of_skipped(job.update(apply)?);
        for store in blob_stores(&context.settings()?.config)? {
            freed.iter().try_for_each(|name| store.remove(&Address::new(&job.key, *name)))?;
        }
    }
    removed.ok_or_else(|| no_profile(job))
}
