//! What a kernel's author holds.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ahead::Ahead;
use super::planned::Planned;
use super::record::Shelf;
use super::resolve::{History, Question};
use super::seen::{Heat, Seen};
use super::sweep::Bench;
use super::turn::Turns;
use super::{Compiled, Kernel, Key, Options, Sweep, TopK, TuneError, cpu, prune};
use crate::plan::Plan;
use crate::traffic::Counter;
use crate::{CodeId, Config, Session};

/// Chooses among one kernel's configs. Threads may share it; their sweeps take turns.
///
/// Results are kept in the session's profile, under the kernel's name and source, the configs'
/// names and the [`Key`]'s device and compiler. A change to any of those means new sweeps.
pub struct Tuner<C> {
    name: String,
    fingerprint: String,
    configs: Vec<C>,
    labels: Vec<String>,
    options: Options,
    session: Session,
    /// The same session, or with the cache off one that stays in memory.
    results: Session,
    seen: Mutex<Seen>,
    /// By the names of the dimensions, as the traffic stood when this process first met them.
    plans: Mutex<HashMap<Vec<String>, Arc<Planned>>>,
    history: Mutex<History>,
    turns: Turns,
}

impl<C: fmt::Debug> Tuner<C> {
    /// A tuner with the default [`Options`]. `source` is the kernel's text, or anything else that
    /// changes when the kernel does.
    ///
    /// Each config is named by its `Debug` text, which suits numbers and strings. For other types
    /// use [`Tuner::named`]: derived text changes with a field's name, and a map's with each run.
    pub fn new(
        session: &Session,
        name: &str,
        source: &str,
        configs: Vec<C>,
    ) -> Result<Self, TuneError> {
        Self::with_options(session, name, source, configs, Options::new())
    }

    /// Fails on an empty list of configs, and on a bad option or `SHAPEWISE_AUTOTUNE_` variable.
    pub fn with_options(
        session: &Session,
        name: &str,
        source: &str,
        configs: Vec<C>,
        options: Options,
    ) -> Result<Self, TuneError> {
        let named = configs.into_iter().map(|config| (format!("{config:?}"), config));
        Self::named(session, name, source, named, options)
    }
}

impl<C> Tuner<C> {
    /// A tuner whose configs each come with the name that their results are stored under. A name
    /// must be the same in every process, and change when its config does.
    pub fn named(
        session: &Session,
        name: &str,
        source: &str,
        configs: impl IntoIterator<Item = (String, C)>,
        options: Options,
    ) -> Result<Self, TuneError> {
        let (names, configs): (Vec<_>, Vec<_>) = configs.into_iter().unzip();
        if configs.is_empty() {
            return Err(TuneError::setting("configs", "the list is empty"));
        }
        let options =
            options.resolve(&|name| Some(std::env::var_os(name)?.to_string_lossy().into()))?;
        let mut namesakes = HashMap::new();
        let label = |text: String| match *namesakes
            .entry(text.clone())
            .and_modify(|count| *count += 1)
            .or_insert(1)
        {
            1 => text,
            count => format!("{text} #{count}"),
        };
        Ok(Self {
            name: name.into(),
            fingerprint: digest(source),
            labels: names.into_iter().map(label).collect(),
            configs,
            session: session.clone(),
            results: if options.cache { session.clone() } else { Session::open(Config::new()) },
            options,
            seen: Mutex::default(),
            plans: Mutex::default(),
            history: Mutex::default(),
            turns: Turns::default(),
        })
    }

    /// The config for one call, which counts as traffic. `kernel` runs only if the shape's class
    /// has no result yet, or if its winner was never checked at a shape like this one.
    pub fn choose(&self, key: &Key, kernel: &mut dyn Kernel<C>) -> Result<&C, TuneError> {
        if let Some(config) = self.known(key) {
            return Ok(config);
        }
        let _turn = self.turns.take(kernel)?;
        let heat = match self.seen.lock().answer(key) {
            Ok(config) => return Ok(&self.configs[config]),
            Err(heat) => heat,
        };
        let (counter, plan) = self.traffic(key);
        let heat = if plan.is_hot(&key.shape) { heat.max(Heat::Hot) } else { heat };
        let (config, is_shared) = self.resolve(key, kernel, &counter, &plan, heat)?;
        self.seen.lock().learn(key, config, is_shared, counter);
        Ok(&self.configs[config])
    }

    /// The half of [`Tuner::choose`] that needs no kernel. `None` counts nothing.
    #[doc(hidden)]
    pub fn known(&self, key: &Key) -> Option<&C> {
        let config = if self.options.disabled { 0 } else { self.seen.lock().answer(key).ok()? };
        Some(&self.configs[config])
    }

    /// Counts a call whose review could not be run, and gives it the config that its key had.
    #[doc(hidden)]
    pub fn keep_last_choice(&self, key: &Key) -> Option<&C> {
        self.seen.lock().count(key).map(|config| &self.configs[config])
    }

    /// One shape for each class of the stored traffic: each hot shape, and the commonest other
    /// shape of each bucket. The keys hold sizes only.
    pub fn planned(&self) -> Vec<Key> {
        let plan = self.session.with_profile(Plan::new);
        let mut keys = Vec::new();
        for graph in plan.graphs() {
            if graph.function() == self.name && graph.fingerprint() == self.fingerprint {
                let (dimensions, classes) = (&graph.key.dimensions, Planned::new(graph));
                let key = |shape: &[i64]| Key {
                    dimensions: dimensions.clone(),
                    shape: shape.into(),
                    ..Key::new()
                };
                keys.extend(classes.representatives().into_iter().map(key));
            }
        }
        keys
    }

    /// Tunes before the job runs, for a shape from [`Tuner::planned`] with inputs from
    /// [`Element::seeded`](super::Element::seeded). Unlike [`Tuner::choose`] it counts no traffic,
    /// and gives each hot shape a config of its own even where a stored class covers it.
    pub fn tune_ahead(&self, key: &Key, kernel: &mut dyn Kernel<C>) -> Result<&C, TuneError> {
        if self.options.disabled {
            return Ok(&self.configs[0]);
        }
        let _turn = self.turns.take(kernel)?;
        let (counter, plan) = self.traffic(key);
        let heat = if plan.is_hot(&key.shape) { Heat::Dominant } else { Heat::Cold };
        let (config, _) = self.resolve(key, kernel, &counter, &plan, heat)?;
        self.seen.lock().forget(key);
        Ok(&self.configs[config])
    }

    /// For a call that another compiler takes over: the stored winner of `key`'s class, or else the
    /// configs that a sweep would try. Nothing is run or counted.
    #[doc(hidden)]
    pub fn candidates(
        &self,
        key: Option<&Key>,
        kernel: &mut dyn Kernel<C>,
    ) -> Result<Vec<usize>, TuneError> {
        if self.options.disabled {
            return Ok(vec![0]);
        }
        let allowed = prune::allowed(&self.configs, kernel)?;
        let winner = key.filter(|_| !self.options.force).and_then(|key| {
            let covering = self.shelf(key, &self.counter(key)).covering().into_iter();
            let usable = covering.filter(|record| allowed.contains(&record.config));
            usable.min_by_key(|record| !record.evidence.checked.vouches_for(&key.shape))
        });
        match winner {
            Some(record) => Ok(vec![record.config]),
            None => prune::shortlist(&self.configs, &allowed, &self.options, kernel),
        }
    }

    /// Runs every config's [`Kernel::compile`] job in parallel, and nothing else, so it needs no
    /// device. The outcomes are in the order of the configs.
    pub fn compile_all(&self, kernel: &mut dyn Kernel<C>) -> Result<Vec<Compiled>, TuneError> {
        let all: Vec<_> = (0..self.configs.len()).collect();
        let mut outcomes = vec![Compiled::Declined; all.len()];
        let mut ahead = Ahead::start(&self.configs, &all, &self.options, kernel)?;
        while let Some((position, compiled)) = ahead.next(kernel, || ())? {
            outcomes[position] = compiled;
        }
        Ok(outcomes)
    }

    /// The configs, as given.
    pub fn configs(&self) -> &[C] {
        &self.configs
    }

    /// The sweeps that this tuner has run, oldest first.
    pub fn sweeps(&self) -> Vec<Sweep> {
        self.history.lock().sweeps.clone()
    }

    /// The warnings since the last call, which also went to `tracing`.
    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.history.lock().warnings)
    }

    fn counter(&self, key: &Key) -> Counter {
        self.session.counter(&CodeId::new(&self.name), &self.fingerprint, key.dimensions.clone())
    }

    fn shelf<'a>(&'a self, key: &'a Key, counter: &'a Counter) -> Shelf<'a> {
        let device = if key.device.is_empty() { cpu::cpu_name() } else { &key.device };
        let search = digest(&search_text(&self.labels, &self.options));
        let environment =
            format!("{device}; {}; configs {search}", key.compiler).replace("; ; ", "; ");
        let (session, labels) = (&self.results, &self.labels);
        Shelf { session, site: counter.site(), key, environment, labels }
    }

    fn traffic(&self, key: &Key) -> (Counter, Arc<Planned>) {
        let (counter, dimensions) = (self.counter(key), key.dimensions.clone());
        let read = || Arc::new(Planned::new(&self.session.graph_plan(&counter)));
        let plan = Arc::clone(self.plans.lock().entry(dimensions).or_insert_with(read));
        (counter, plan)
    }

    fn resolve(
        &self,
        key: &Key,
        kernel: &mut dyn Kernel<C>,
        counter: &Counter,
        plan: &Planned,
        heat: Heat,
    ) -> Result<(usize, bool), TuneError> {
        let (configs, options) = (&self.configs[..], &self.options);
        let subject = format!("{} for [{key}]", self.name);
        let question = Question {
            name: &self.name,
            bench: Bench { subject, configs, options, kernel },
            shelf: self.shelf(key, counter),
            plan,
            history: &self.history,
        };
        let answer = question.answer(heat);
        if options.publishes {
            self.results.publish();
        }
        answer
    }
}

impl<C> fmt::Debug for Tuner<C> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuner = out.debug_struct("Tuner");
        tuner.field("name", &self.name).field("configs", &self.labels).finish_non_exhaustive()
    }
}

/// What a sweep chose among. One that was cut short must not pass for a full one on other hosts.
///
/// Stored tunings are found by a hash of this text, so its spelling never changes.
fn search_text(labels: &[String], options: &Options) -> String {
    let quoted: Vec<_> = labels.iter().map(|it| serde_json::json!(it).to_string()).collect();
    let cap = match options.most_configs.filter(|most| *most < labels.len()) {
        Some(most) => format!("Some({most})"),
        None => "None".into(),
    };
    let top_k = match options.top_k {
        Some(TopK::Count(count)) => format!("Some(Count({count}))"),
        Some(TopK::Fraction(share)) => format!("Some(Fraction({}))", serde_json::json!(share)),
        None => "None".into(),
    };
    format!("[{}] {cap} {top_k} {}", quoted.join(", "), options.exact_shapes)
}

fn digest(text: &str) -> String {
    format!("{:016x}", twox_hash::XxHash3_64::oneshot(text.as_bytes()))
}
