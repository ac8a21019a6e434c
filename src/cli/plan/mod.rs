//! `shapewise plan`.

mod text;
pub(super) mod view;
pub(super) mod wording;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use view::View;

use super::context::{Context, select};
use super::{Failure, Outcome, output};
use crate::plan::Plan;

/// Print what is static, what is dynamic, which shapes are hot, and where to pad
#[derive(clap::Args)]
#[command(after_help = "Example:\n  shapewise plan --job ranker --buckets 4")]
pub(super) struct Args {
    #[command(flatten)]
    subject: Subject,
    /// Show static dimensions too, and every shape on record
    #[arg(long)]
    all: bool,
    /// Print JSON, with all that --all shows and histograms
    #[arg(long)]
    json: bool,
}

/// What `plan` and `report` are about.
#[derive(clap::Args)]
pub(super) struct Subject {
    /// A profile file, ours or PyTorch's; by default the job
    file: Option<PathBuf>,
    /// Only this function, such as `Net.forward`
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Add the K padding buckets that waste least on each dimension's traffic
    #[arg(long, value_name = "K")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    buckets: Option<usize>,
}

impl Subject {
    /// The checked plan.
    pub(super) fn view(&self, context: &Context) -> Result<View, Failure> {
        let profile = select(context.profile(self.file.as_deref())?, self.function.as_deref())?;
        let plan = Plan::new(&profile);
        plan.check(&profile).map_err(|uncovered| {
            Failure::Message(format!("the profile contradicts itself: {uncovered}"))
        })?;
        let view = View::new(&plan, &profile, self.buckets.and_then(NonZeroUsize::new));
        if self.buckets.is_some() && !view.has_traffic() {
            output::warn("buckets need traffic, which `shapewise run --specialize` records");
        }
        Ok(view)
    }

    /// The file's name, or the job's.
    pub(super) fn title(&self, context: &Context) -> Result<String, Failure> {
        Ok(match &self.file {
            Some(file) => file.file_name().unwrap_or_default().to_string_lossy().into(),
            None => context.job()?.key.to_string(),
        })
    }
}

pub(super) fn main(args: Args, context: &Context, out: &mut dyn Write) -> Outcome {
    let view = args.subject.view(context)?;
    if args.json {
        output::json(out, &view)?;
    } else {
        text::print(out, &view, args.all)?;
    }
    Ok(0)
}
