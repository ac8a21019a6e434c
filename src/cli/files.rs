//! Profile files that the user names: reading one, joining many, and writing a result.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::Failure;
use crate::files::{self, Survives};
use crate::format::Decoder;
use crate::session::code::bundle::Bundle;
use crate::{Error, Profile};

/// Each thread holds a join and a file, so more would cost more memory than they save time.
const MOST_THREADS: usize = 4;

pub(super) fn read(path: &Path) -> Result<Profile, Error> {
    read_with(path, &mut Decoder::default())
}

fn read_with(path: &Path, decoder: &mut Decoder) -> Result<Profile, Error> {
    if let Some(bundle) = Bundle::open(path)? {
        return bundle.profile();
    }
    Profile::parse_with(&files::read(path)?, decoder).map_err(Error::format(path.display()))
}

/// Joins files in memory that does not grow with their number. `prepare` sees each first.
pub(super) fn join(
    paths: &[PathBuf],
    prepare: impl Fn(&Path, Profile) -> Profile + Sync,
) -> Result<Profile, Error> {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} files, {eta} left");
    let progress = ProgressBar::new(paths.len() as u64)
        .with_style(style.unwrap_or(ProgressStyle::default_bar()));
    let next = AtomicUsize::new(0);
    let work = || {
        let (mut joined, mut decoder) = (Profile::new(), Decoder::default());
        loop {
            let position = next.fetch_add(1, Ordering::Relaxed);
            let Some(path) = paths.get(position) else { return Ok(joined) };
            match read_with(path, &mut decoder) {
                Ok(profile) => joined.absorb(prepare(path, profile)),
                Err(error) => {
                    next.store(paths.len(), Ordering::Relaxed);
                    return Err((position, error));
                }
            }
            progress.inc(1);
        }
    };
    let threads =
        thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS).min(paths.len());
    let mut parts = thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
        let mut parts = vec![work()];
        parts.extend(
            others
                .into_iter()
                .map(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        );
        parts
    });
    progress.finish_and_clear();
    // Of several bad files, the first is named, whichever thread met its own sooner.
    parts.sort_by_key(|part| part.as_ref().err().map_or(usize::MAX, |(position, _)| *position));
    let mut joined = Profile::new();
    for part in parts {
        joined.absorb(part.map_err(|(_, error)| error)?);
    }
    Ok(joined)
}

/// Shows that work of unknown length goes on, if standard error is a terminal.
pub(super) fn while_spinning<T>(message: &'static str, work: impl FnOnce() -> T) -> T {
    let spinner =
        ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr()).with_message(message);
    if !spinner.is_hidden() {
        spinner.enable_steady_tick(Duration::from_millis(200));
    }
    let result = work();
    spinner.finish_and_clear();
    result
}

/// Writes all of a result or none of it, to `path` or else to standard output.
pub(super) fn write(path: Option<&Path>, bytes: &[u8], out: &mut dyn Write) -> Result<(), Failure> {
    write_with(path, out, |out| out.write_all(bytes))
}

/// The same for a result that `fill` writes piece by piece.
pub(super) fn write_with(
    path: Option<&Path>,
    out: &mut dyn Write,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let Some(path) = path.filter(|path| *path != Path::new("-")) else {
        return Ok(fill(out)?);
    };
    // A device or pipe must not be replaced, and a link is followed.
    if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        let written = File::create(path).and_then(|mut file| fill(&mut file));
        return Ok(written.map_err(Error::io("write", path))?);
    }
    let target = if path.is_symlink() { path.canonicalize().ok() } else { None };
    Ok(files::write_with(target.as_deref().unwrap_or(path), Survives::Kill, |file| fill(file))?)
}
