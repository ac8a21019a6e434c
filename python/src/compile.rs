//! `Compile`.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyString;
use shapewise::traffic::CountedGraph;
use shapewise::{CodeEvent, Frame, Outcome, Retry, Stage};

use crate::entry::Entry;
use crate::profile::CodeId;
use crate::raise;
use crate::record::{Miss, Watched};

/// A compile under way. Ask it about each input, then call `succeeded`.
#[pyclass(module = "shapewise")]
pub(crate) struct Compile(pub(crate) Option<shapewise::Compile>);

/// The fields of a site that say where its calls are counted.
#[derive(FromPyObject)]
struct Counted {
    fingerprint: String,
    names: Vec<String>,
    follows: BTreeMap<(String, Option<usize>), Vec<usize>>,
}

impl From<Counted> for CountedGraph {
    fn from(Counted { fingerprint, names, follows }: Counted) -> Self {
        Self { fingerprint, dimensions: names, follows }
    }
}

impl Compile {
    pub(crate) fn open(&mut self) -> PyResult<&mut shapewise::Compile> {
        self.0
            .as_mut()
            .ok_or_else(|| raise("this compile has ended; begin another with Session.compile"))
    }
}

#[pymethods]
impl Compile {
    /// Records one input, and returns all that is known about it.
    fn observe(&mut self, source: &str, entry: &Entry) -> PyResult<Entry> {
        Ok(Entry(self.open()?.observe(source, &entry.0).entry().clone()))
    }

    /// After a failure: sets stored facts aside, and says whether to compile again.
    fn should_retry(&mut self) -> PyResult<bool> {
        Ok(self.open()?.should_retry())
    }

    /// Saves the new facts.
    fn succeeded(&mut self, py: Python<'_>) {
        if let Some(compile) = self.0.take() {
            py.detach(|| compile.succeeded());
        }
    }

    fn _failed(&mut self, stage: &str) -> PyResult<&'static str> {
        let stage = match stage {
            "backend" => Stage::Backend,
            "lockstep" => Stage::BackendInLockstep,
            _ => Stage::Tracing,
        };
        Ok(match self.open()?.failed(stage) {
            Retry::No => "no",
            Retry::Unchanged => "unchanged",
            Retry::WithLess => "with less",
            Retry::WithoutRemedy => "without remedy",
        })
    }

    fn _give_up(&mut self, py: Python<'_>, outcome: &str, error: &str) -> PyResult<()> {
        let outcome = match outcome {
            "limit" => Outcome::Limit,
            "limit error" => Outcome::LimitError,
            "failed to eager" => Outcome::FailedToEager,
            _ => Outcome::Failed,
        };
        self.open().map(|compile| py.detach(|| compile.give_up(outcome, error)))
    }

    fn _abandon(&mut self) {
        if let Some(compile) = self.0.take() {
            compile.abandon();
        }
    }

    fn _keep(&mut self) -> PyResult<()> {
        self.open().map(shapewise::Compile::keep)
    }

    fn _function(&mut self) -> PyResult<CodeId> {
        Ok(CodeId(self.open()?.function().clone()))
    }

    fn _is_caller_open(&mut self) -> PyResult<bool> {
        Ok(self.open()?.is_caller_open())
    }

    fn _set_caller_guarded(&mut self, is_guarded: bool) -> PyResult<()> {
        self.open().map(|compile| compile.set_caller_guarded(is_guarded))
    }

    #[pyo3(signature = (*, keys, freed, misses, names, is_automatic, may_use_symbols, graphs_left, lockstep_setting, is_evidence, forbids_expiry))]
    #[expect(clippy::too_many_arguments, reason = "Python passes them by keyword")]
    fn _in_frame(
        &mut self,
        py: Python<'_>,
        keys: (u64, u64, u64),
        freed: Vec<u64>,
        misses: Vec<PyRef<'_, Miss>>,
        names: (String, String, String),
        is_automatic: bool,
        may_use_symbols: bool,
        graphs_left: usize,
        lockstep_setting: Option<String>,
        is_evidence: bool,
        forbids_expiry: bool,
    ) -> PyResult<()> {
        let ((code, graph, instance), (own, shared, wrapped_place)) = (keys, names);
        let (misses, titles) = (misses.iter().map(|miss| miss.0.clone()).collect(), [own, shared]);
        let frame = Frame {
            code,
            graph,
            instance,
            freed,
            misses,
            titles,
            wrapped_place,
            is_automatic,
            may_use_symbols,
            graphs_left,
            lockstep_setting,
            is_evidence,
            forbids_expiry,
        };
        self.open().map(|compile| py.detach(|| compile.in_frame(frame)))
    }

    fn _set_counted(&mut self, graph: Counted) -> PyResult<()> {
        self.open().map(|compile| compile.set_counted(&graph.into()))
    }

    fn _hint(
        &mut self,
        graph: Counted,
        call: Vec<i64>,
        is_frozen: bool,
    ) -> PyResult<Option<Vec<i64>>> {
        Ok(self.open()?.hint(&graph.into(), &call, is_frozen))
    }

    fn _outdates(
        &mut self,
        graph: Counted,
        hint: Option<Vec<i64>>,
    ) -> PyResult<Option<&'static str>> {
        Ok(self.open()?.outdates(&graph.into(), hint.as_deref()))
    }

    fn _note_code(&mut self, event: &str, reason: &str) -> PyResult<()> {
        let event = match event {
            "loaded" => CodeEvent::Loaded,
            "carried" => CodeEvent::Carried,
            "unstored" => CodeEvent::Unstored,
            _ => CodeEvent::Missed,
        };
        self.open().map(|compile| compile.note_code(event, reason))
    }

    fn _count_graph(&mut self) -> PyResult<()> {
        self.open().map(shapewise::Compile::count_graph)
    }

    fn _set_symbols(
        &mut self,
        symbols: Vec<(String, Option<usize>, Option<String>)>,
        is_whole: bool,
    ) -> PyResult<()> {
        self.open().map(|compile| compile.set_symbols(symbols, is_whole))
    }

    fn _observe_constant(&mut self, source: &Bound<'_, PyString>, entry: &Entry) -> PyResult<bool> {
        Ok(self.open()?.observe_constant(&source.to_string_lossy(), &entry.0))
    }

    fn _remedied(&mut self) -> PyResult<Vec<&str>> {
        Ok(self.open()?.remedied().collect())
    }

    fn _has_remedy(&mut self) -> PyResult<bool> {
        Ok(self.open()?.has_remedy())
    }

    fn _has_regressed(&mut self) -> PyResult<bool> {
        Ok(self.open()?.has_regressed())
    }

    fn _watch(&mut self, graph: Py<PyAny>, positions: Vec<usize>) -> PyResult<Watched> {
        Ok(Watched { graph, positions, watch: self.open()?.watch() })
    }

    fn _uncounted_graphs(&mut self, graphs: usize, limit: Option<usize>) -> PyResult<usize> {
        Ok(self.open()?.uncounted_graphs(graphs, limit))
    }
}
