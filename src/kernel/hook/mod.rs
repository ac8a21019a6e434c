//! The launch hook: filters, lazy metadata, callbacks, and the counting of launches as traffic.

mod event;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

pub use event::{LaunchEvent, LaunchFilter, LaunchMetadata};
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Specializer;
use crate::text::printable;
use crate::traffic::Counter;

thread_local! {
    /// How many launches are open on this thread.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    /// A kernel that a callback launches is not seen, or the callback would be called without end.
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Why a callback failed. It becomes a warning, and the launch goes on.
pub type HookError = Box<dyn std::error::Error + Send + Sync>;

/// Sees launches begin and end. Each `enter` is followed by its `exit`, whatever fails in between.
pub trait LaunchHook: Send + Sync {
    /// Called before the launch.
    fn enter(&self, _launch: &LaunchEvent) -> Result<(), HookError> {
        Ok(())
    }

    /// Called after it, when the GPU may still be running the kernel.
    fn exit(&self, _launch: &LaunchEvent) -> Result<(), HookError> {
        Ok(())
    }
}

/// Names a hook that was added, to remove it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HookId(u64);

/// Counts the launches that pass a filter as traffic, and shows them to hooks. Clones share the
/// filter and the hooks.
///
/// ```
/// use shapewise::kernel::{LaunchFilter, LaunchHooks, LaunchMetadata, Specializer};
/// use shapewise::{Config, Session};
///
/// let session = Session::open(Config::new());
/// let kernel = Specializer::new(&session, "scale", "the kernel's source", &["n"]);
/// let hooks = LaunchHooks::new();
/// hooks.set_filter(LaunchFilter::new(None, Some("debug_"))?);
///
/// let metadata = || Ok(LaunchMetadata::new().with_metric("bytes", 8.0 * 4096.0));
/// let scope = hooks.enter(&kernel, &[4096], metadata);
/// // The kernel is launched here.
/// scope.succeeded(None);
/// assert_eq!(kernel.planned()[0].to_string(), "n=4096");
/// # Ok::<(), shapewise::kernel::KernelError>(())
/// ```
#[derive(Clone, Default)]
pub struct LaunchHooks(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Replaced whole, so that a launch ends with the hooks that it began with and holds no lock.
    setup: Mutex<Arc<Setup>>,
    warnings: Mutex<Warnings>,
}

#[derive(Clone, Default)]
struct Setup {
    filter: LaunchFilter,
    /// The highest priority first.
    hooks: Vec<Added>,
    hooks_ever_added: u64,
}

#[derive(Clone)]
struct Added {
    id: HookId,
    priority: i32,
    hook: Arc<dyn LaunchHook>,
}

#[derive(Default)]
struct Warnings {
    culprits: BTreeSet<(Option<u64>, String)>,
    untaken: Vec<String>,
}

/// An open launch. Dropping it ends the launch as a failure, which is not counted.
#[must_use = "a launch is counted only by `succeeded`"]
pub struct LaunchScope {
    open: Option<Open>,
    /// Its depth is counted on the thread that opened it.
    thread: PhantomData<*const ()>,
}

struct Open {
    hooks: LaunchHooks,
    setup: Arc<Setup>,
    counter: Counter,
    event: LaunchEvent,
}

impl LaunchHooks {
    /// No filter and no hooks: every launch is counted.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sees, and counts, only the launches that pass `filter`.
    pub fn set_filter(&self, filter: LaunchFilter) {
        Arc::make_mut(&mut self.0.setup.lock()).filter = filter;
    }

    /// Adds a hook. One of higher priority, or added earlier, enters before and exits after others.
    pub fn add(&self, priority: i32, hook: impl LaunchHook + 'static) -> HookId {
        let mut setup = self.0.setup.lock();
        let setup = Arc::make_mut(&mut setup);
        setup.hooks_ever_added += 1;
        let id = HookId(setup.hooks_ever_added);
        let position = setup.hooks.partition_point(|added| added.priority >= priority);
        setup.hooks.insert(position, Added { id, priority, hook: Arc::new(hook) });
        id
    }

    /// Removes a hook, and says whether it was there. It still sees open launches end.
    pub fn remove(&self, id: HookId) -> bool {
        let mut setup = self.0.setup.lock();
        let position = setup.hooks.iter().position(|added| added.id == id);
        let removed = position.map(|position| Arc::make_mut(&mut setup).hooks.remove(position));
        // The hook's own `drop` may use these hooks.
        drop(setup);
        removed.is_some()
    }

    /// Begins a launch of `kernel`. `metadata` is called only if the kernel's name passes the
    /// filter, and a name that it gives must pass too.
    pub fn enter(
        &self,
        kernel: &Specializer,
        shape: &[i64],
        metadata: impl FnOnce() -> Result<LaunchMetadata, HookError>,
    ) -> LaunchScope {
        LaunchScope { open: self.open(kernel, shape, metadata), thread: PhantomData }
    }

    fn open(
        &self,
        kernel: &Specializer,
        shape: &[i64],
        metadata: impl FnOnce() -> Result<LaunchMetadata, HookError>,
    ) -> Option<Open> {
        let setup = Arc::clone(&self.0.setup.lock());
        if IN_CALLBACK.get() || !setup.filter.passes(kernel.name()) {
            return None;
        }
        let LaunchMetadata { name, metrics } =
            self.call(None, kernel.name(), metadata).unwrap_or_default();
        if name.as_ref().is_some_and(|name| !setup.filter.passes(name)) {
            return None;
        }
        let event = LaunchEvent {
            // Only hooks read it, and most launches have none.
            name: name.unwrap_or_else(|| {
                if setup.hooks.is_empty() { String::new() } else { kernel.name().into() }
            }),
            shape: SmallVec::from_slice(shape),
            metrics,
            depth: DEPTH.replace(DEPTH.get() + 1),
            time: None,
            succeeded: false,
        };
        for added in &setup.hooks {
            self.call(Some(added.id), &event.name, || added.hook.enter(&event));
        }
        Some(Open { hooks: self.clone(), setup, counter: kernel.counter.clone(), event })
    }

    /// The warnings since the last call: one for each hook, and each kernel's metadata, that has
    /// failed. They go to `tracing` too.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.0.warnings.lock().untaken)
    }

    /// Runs a hook or, with `None`, a launch's metadata.
    fn call<T>(
        &self,
        hook: Option<HookId>,
        kernel: &str,
        callback: impl FnOnce() -> Result<T, HookError>,
    ) -> Option<T> {
        let was_in_callback = IN_CALLBACK.replace(true);
        let outcome = catch_unwind(AssertUnwindSafe(callback));
        IN_CALLBACK.set(was_in_callback);
        let cause = match outcome {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it panicked".into(),
        };
        let (culprit, what) = match hook {
            Some(HookId(id)) => ((Some(id), String::new()), "a launch hook failed on"),
            None => ((None, kernel.into()), "the launch metadata failed for"),
        };
        if self.0.warnings.lock().culprits.insert(culprit) {
            let warning = printable(format!("{what} `{kernel}`: {cause}; the launch goes on"));
            tracing::warn!("{warning}");
            self.0.warnings.lock().untaken.push(warning);
        }
        None
    }
}

impl LaunchScope {
    /// Ends the launch and counts it, with the GPU's time for it if that was measured.
    pub fn succeeded(mut self, time: Option<Duration>) {
        if let Some(Open { counter, event, .. }) = &mut self.open {
            (event.succeeded, event.time) = (true, time);
            let nanos = u64::try_from(time.unwrap_or_default().as_nanos()).unwrap_or(u64::MAX);
            counter.record_with(&event.shape, nanos, event.metrics());
        }
    }
}

impl Drop for LaunchScope {
    fn drop(&mut self) {
        let Some(Open { hooks, setup, event, .. }) = &self.open else { return };
        for added in setup.hooks.iter().rev() {
            hooks.call(Some(added.id), &event.name, || added.hook.exit(event));
        }
        DEPTH.set(DEPTH.get().saturating_sub(1));
    }
}

impl fmt::Debug for LaunchHooks {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("LaunchHooks").finish_non_exhaustive()
    }
}

impl fmt::Debug for LaunchScope {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("LaunchScope").field(&self.open.as_ref().map(|open| &open.event)).finish()
    }
}
