//! What a session knows: the stored profile, and this process's observations on top of it. No I/O.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{Decision, Summary};
use crate::format::limits;
use crate::lattice::{Covers, FrameStateSizeEntry, Join};
use crate::plan::lists::{Overrides, SourceLists};
use crate::profile::site::{Site, SiteId};
use crate::profile::{CodeId, CodeState, Distrust, Evidence, Place, PlaceIndex, Profile};

/// How many compiles of one piece of code may be more static than they would be if its callers
/// shared a record. After that they do share one, which bounds the cost of telling them apart.
const MOST_EXTRA_COMPILES: u32 = 8;

type Entry = Arc<FrameStateSizeEntry>;

#[derive(Default)]
pub(super) struct Knowledge {
    /// All that was loaded, and all that was observed up to the last [`Knowledge::settle`].
    profile: Profile,
    places: PlaceIndex,
    /// The part of `profile` that no store has been given yet.
    unsaved: Option<Profile>,
    pub(super) source_lists: SourceLists,
    pub(super) summary: Summary,
    functions: Vec<Function>,
    positions: HashMap<CodeId, usize>,
    unsettled: Vec<usize>,
    /// Most sources look like another, and share its entry.
    first_sightings: HashSet<Entry>,
    codes: Vec<Code>,
    code_positions: HashMap<(Arc<str>, Place), usize>,
}

struct Function {
    id: CodeId,
    code: usize,
    /// Gathered on first use, and again after the profile has changed under the session.
    evidence: Option<Evidence>,
    distrust: Distrust,
    is_counted: bool,
    sources: HashMap<Arc<str>, Source>,
    unsettled: Vec<Arc<str>>,
}

/// One piece of code, whatever its caller.
#[derive(Default)]
struct Code {
    callers: Vec<usize>,
    extra_compiles: u32,
}

#[derive(Clone, Debug)]
struct Source {
    /// The join of this process's observations.
    own: Entry,
    /// `own`, raised by the evidence.
    known: Option<Entry>,
    answer: Option<Entry>,
    overrides: Option<Arc<Overrides>>,
}

/// One try at compiling a function.
#[derive(Debug)]
pub(super) struct Attempt {
    function: usize,
    pub(super) distrust: Distrust,
    /// Whether evidence, and not this process's observations, made these symbolic.
    pub(super) raised_numbers: bool,
    pub(super) raised_tensors: bool,
    is_extra: bool,
    symbols_up_front: usize,
    /// Each source that the attempt widened, as it was before.
    widened: Vec<(Arc<str>, Option<Source>)>,
    /// If the attempt counted the function in the summary: whether as found.
    counted: Option<bool>,
}

impl Knowledge {
    pub(super) fn begin(&mut self, id: &CodeId) -> Attempt {
        let function = self.positions.get(id).copied().unwrap_or_else(|| self.add_function(id));
        self.gather(function);
        Attempt {
            function,
            distrust: self.functions[function].distrust,
            raised_numbers: false,
            raised_tensors: false,
            is_extra: false,
            symbols_up_front: 0,
            widened: Vec::new(),
            counted: None,
        }
    }

    /// Starts `attempt` over with less trust in the evidence, if evidence played a part in it.
    pub(super) fn retreat(&mut self, attempt: &mut Attempt) -> bool {
        let distrust = match (attempt.raised_numbers, attempt.raised_tensors) {
            (true, _) => Distrust::Numbers,
            (false, true) => Distrust::Everything,
            (false, false) => return false,
        };
        self.summary.symbols_up_front -= std::mem::take(&mut attempt.symbols_up_front);
        for source in self.functions[attempt.function].sources.values_mut() {
            // The failed attempt left no compiled code for an exclusion to fall through to.
            source.answer = None;
        }
        attempt.distrust = distrust;
        (attempt.raised_numbers, attempt.raised_tensors) = (false, false);
        true
    }

    /// Takes back what `attempt` observed, unless it has reached the profile already.
    pub(super) fn abandon(&mut self, attempt: &mut Attempt) {
        let function = &mut self.functions[attempt.function];
        for (name, before) in attempt.widened.drain(..).rev() {
            match before {
                Some(source) => function.sources.insert(name, source),
                None => function.sources.remove(&name),
            };
        }
        if let Some(found) = attempt.counted.take() {
            function.is_counted = false;
            self.summary.functions_seen -= 1;
            self.summary.functions_found -= usize::from(found);
        }
        self.summary.symbols_up_front -= std::mem::take(&mut attempt.symbols_up_front);
    }

    /// Keeps the distrust under which `attempt` succeeded.
    pub(super) fn succeed(&mut self, attempt: &Attempt) {
        let function = &mut self.functions[attempt.function];
        if attempt.distrust > function.distrust {
            function.distrust = attempt.distrust;
            self.unsettled.push(attempt.function);
        }
    }

    pub(super) fn extra_compiles(&self, attempt: &Attempt) -> u32 {
        self.codes[self.functions[attempt.function].code].extra_compiles
    }

    pub(super) fn observe(
        &mut self,
        attempt: &mut Attempt,
        name: &str,
        observed: &FrameStateSizeEntry,
    ) -> Decision {
        let pooled = self.pooled(attempt, name, observed);
        let function = &mut self.functions[attempt.function];
        let source = match function.sources.get_mut(name) {
            Some(source) if source.known.is_some() && source.own.covers(observed) => source,
            _ => {
                self.learn(attempt, name, observed);
                return self.observe(attempt, name, observed);
            }
        };

        let is_trusted = match attempt.distrust {
            Distrust::Nothing => true,
            Distrust::Numbers => !observed.is_number(),
            Distrust::Everything => false,
        };
        let mut entry =
            Arc::clone(source.known.as_ref().filter(|_| is_trusted).unwrap_or(&source.own));
        if !Arc::ptr_eq(&entry, &source.own) {
            let raised = entry.symbols_beyond(&source.own, observed);
            attempt.raised_numbers |= raised > 0 && observed.is_number();
            attempt.raised_tensors |= raised > 0 && !observed.is_number();
            if source.answer.is_none() {
                attempt.symbols_up_front += raised;
                self.summary.symbols_up_front += raised;
            }
        }
        if let Some(pooled) = pooled.filter(|pooled| pooled.symbols_beyond(&entry, observed) > 0) {
            let code = &mut self.codes[function.code];
            if !attempt.is_extra && code.extra_compiles < MOST_EXTRA_COMPILES {
                attempt.is_extra = true;
                code.extra_compiles += 1;
            }
            if !attempt.is_extra {
                Arc::make_mut(&mut entry).join(&pooled);
            }
        }

        let is_repeat = source.answer.as_ref().is_some_and(|answer| Arc::ptr_eq(answer, &entry));
        let previous = if is_repeat { None } else { source.answer.replace(Arc::clone(&entry)) };
        Decision { entry, previous, overrides: source.overrides.clone() }
    }

    /// What this process alone has seen of a source under all callers of the code, if there are
    /// several.
    fn pooled(
        &self,
        attempt: &Attempt,
        name: &str,
        observed: &FrameStateSizeEntry,
    ) -> Option<FrameStateSizeEntry> {
        let callers = &self.codes[self.functions[attempt.function].code].callers;
        (callers.len() > 1).then(|| {
            let mut pooled = observed.clone();
            for source in
                callers.iter().filter_map(|caller| self.functions[*caller].sources.get(name))
            {
                pooled.join(&source.own);
            }
            pooled
        })
    }

    /// `observed`, raised by all that is known, without recording it.
    pub(super) fn preview(
        &mut self,
        attempt: &Attempt,
        name: &str,
        observed: &FrameStateSizeEntry,
    ) -> Entry {
        self.gather(attempt.function);
        let function = &self.functions[attempt.function];
        let mut own = Arc::new(observed.clone());
        if let Some(source) = function.sources.get(name) {
            own.join(&source.own);
        }
        let evidence = function.evidence.as_ref().filter(|_| attempt.distrust == Distrust::Nothing);
        evidence.map_or_else(|| Arc::clone(&own), |evidence| evidence.apply(name, &own))
    }

    /// Joins an observation that is new to this process.
    pub(super) fn learn(
        &mut self,
        attempt: &mut Attempt,
        name: &str,
        observed: &FrameStateSizeEntry,
    ) {
        let position = attempt.function;
        self.gather(position);
        let function = &mut self.functions[position];
        let (name, mut source) = function.sources.remove_entry(name).unwrap_or_else(|| {
            let (name, seen) = (Arc::from(name), self.first_sightings.get(observed).cloned());
            let own = seen.unwrap_or_else(|| {
                let own = Arc::new(observed.clone());
                self.first_sightings.insert(Arc::clone(&own));
                own
            });
            attempt.widened.push((Arc::clone(&name), None));
            (name, Source { own, known: None, answer: None, overrides: None })
        });
        if !source.own.covers(observed) {
            attempt.widened.push((Arc::clone(&name), Some(source.clone())));
            Arc::make_mut(&mut source.own).join(observed);
        }
        if source.known.is_none() {
            let overrides = self.source_lists.overrides(&name);
            source.overrides = (!overrides.is_empty()).then(|| Arc::new(overrides));
        }
        let evidence = function.evidence.get_or_insert_default();
        if !std::mem::replace(&mut function.is_counted, true) {
            attempt.counted = Some(evidence.found);
            self.summary.functions_seen += 1;
            self.summary.functions_found += usize::from(evidence.found);
        }
        source.known = Some(evidence.apply(&name, &source.own));
        if function.unsettled.is_empty() {
            self.unsettled.push(position);
        }
        if function.unsettled.last() != Some(&name) {
            function.unsettled.push(Arc::clone(&name));
        }
        function.sources.insert(name, source);
    }

    fn add_function(&mut self, id: &CodeId) -> usize {
        let position = self.functions.len();
        let code_key = (Arc::clone(&id.family().name), id.place().clone());
        let code = *self.code_positions.entry(code_key).or_insert(self.codes.len());
        if code == self.codes.len() {
            self.codes.push(Code::default());
        }
        self.codes[code].callers.push(position);
        self.positions.insert(id.clone(), position);
        self.functions.push(Function {
            id: id.clone(),
            code,
            evidence: None,
            distrust: Distrust::Nothing,
            is_counted: false,
            sources: HashMap::default(),
            unsettled: Vec::new(),
        });
        position
    }

    fn gather(&mut self, position: usize) {
        if self.functions[position].evidence.is_some() {
            return;
        }
        self.settle();
        let function = &mut self.functions[position];
        let evidence = Evidence::gather(&self.profile, &self.places, &function.id);
        function.distrust = function.distrust.max(evidence.distrust);
        function.evidence = Some(evidence);
    }

    /// Moves new observations into the profile.
    fn settle(&mut self) {
        for position in std::mem::take(&mut self.unsettled) {
            let function = &mut self.functions[position];
            let stored = self.profile.get(&function.id);
            let mut change = CodeState {
                revision: function.evidence.as_ref().map_or(0, |evidence| evidence.revision),
                distrust: function.distrust,
                ..CodeState::default()
            };
            for name in std::mem::take(&mut function.unsettled) {
                let Some(known) =
                    function.sources.get(&name).and_then(|source| source.known.as_ref())
                else {
                    continue;
                };
                let is_stored =
                    stored.and_then(|state| state.get(&name)).is_some_and(|old| old.covers(known));
                // An entry that no file can hold serves this process only.
                let fits =
                    limits::NAME_BYTES.check(name.len()).and(limits::check_entry(known)).is_ok();
                if fits && !is_stored {
                    change.entries.insert(name, Arc::clone(known));
                }
            }
            self.summary.new_facts += change.entries.len();
            let is_raised =
                |old: &CodeState| old.revision < change.revision || old.distrust < change.distrust;
            if !change.entries.is_empty() || stored.is_some_and(is_raised) {
                let (id, mut delta) = (&function.id, self.profile.blank());
                delta.family_over(&self.profile, id.family()).versions.insert(id.clone(), change);
                self.apply(delta);
            }
        }
    }

    /// Joins a change into the profile, and queues it for the stores if it was news.
    fn apply(&mut self, change: Profile) -> bool {
        let changed = self.profile.merge(&change);
        if changed {
            self.unsaved.get_or_insert_default().absorb(change);
        }
        changed
    }

    pub(super) fn profile(&mut self) -> &Profile {
        self.settle();
        &self.profile
    }

    pub(super) fn take_unsaved(&mut self) -> Option<Profile> {
        self.settle();
        self.unsaved.take()
    }

    /// Joins facts from elsewhere, which apply from each source's next observation.
    pub(super) fn join(&mut self, other: Profile) -> bool {
        self.settle();
        let changed = self.apply(other);
        if changed {
            self.drop_evidence();
        }
        changed
    }

    /// What is known about one graph or kernel, as a change to the profile.
    pub(super) fn site_change(&self, id: &SiteId, site: Site) -> Profile {
        let mut change = self.profile.blank();
        change.family_over(&self.profile, &id.family).sites.insert(id.key.clone(), site);
        change
    }

    pub(super) fn join_site(&mut self, id: &SiteId, site: Site) {
        self.apply(self.site_change(id, site));
    }

    /// Starts from another stored profile. This process's observations stay.
    pub(super) fn replace_profile(&mut self, profile: Profile) {
        self.profile = profile;
        self.unsaved = None;
        self.drop_evidence();
    }

    /// Forgets this process's observations. Attempts under way stay valid.
    pub(super) fn drop_observations(&mut self) {
        for function in &mut self.functions {
            function.sources = HashMap::default();
            function.distrust = Distrust::Nothing;
        }
        self.first_sightings = HashSet::default();
        self.codes.iter_mut().for_each(|code| code.extra_compiles = 0);
    }

    fn drop_evidence(&mut self) {
        self.places = PlaceIndex::new(&self.profile);
        for function in &mut self.functions {
            function.evidence = None;
            function.sources.values_mut().for_each(|source| source.known = None);
        }
    }
}
