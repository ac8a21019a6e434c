//! A plan with what was measured, as the tables, the JSON and the report all show it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use serde::Serialize;

use crate::cli::names::Names;
use crate::plan::{self, Plan};
use crate::profile::site::{Outcome, Site};
use crate::profile::{FamilyId, Profile};
use crate::session::record::history::History;

#[derive(Serialize)]
pub(in crate::cli) struct View {
    pub functions: Vec<Function>,
    pub graphs: Vec<Graph>,
    #[serde(skip)]
    titles: BTreeMap<FamilyId, String>,
    /// The first run and the latest ones, oldest first.
    #[serde(skip)]
    pub runs: Vec<plan::Why>,
}

/// All that is shown under one name and caller.
#[derive(Default)]
pub(in crate::cli) struct Section<'a> {
    pub title: String,
    pub functions: Vec<&'a Function>,
    pub graphs: Vec<&'a Graph>,
}

#[derive(Serialize)]
pub(in crate::cli) struct Function {
    name: String,
    caller: Option<String>,
    file: String,
    line: u32,
    #[serde(skip)]
    pub place: Option<String>,
    pub dimensions: Vec<Dimension>,
    #[serde(skip)]
    family: FamilyId,
}

#[derive(Serialize)]
pub(in crate::cli) struct Graph {
    function: String,
    caller: Option<String>,
    pub fingerprint: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    signature: String,
    pub calls: u64,
    pub nanos: u64,
    pub dimensions: Vec<Dimension>,
    pub hot_shapes: Vec<HotShape>,
    pub metrics: BTreeMap<String, f64>,
    pub verdicts: Vec<Verdict>,
    pub tunings: Vec<Tuning>,
    #[serde(skip)]
    family: FamilyId,
}

#[derive(Serialize)]
pub(in crate::cli) struct Dimension {
    pub name: String,
    pub dynamic: bool,
    pub least: Option<i64>,
    pub typical: Option<i64>,
    pub greatest: Option<i64>,
    /// Absent without traffic.
    pub divisor: Option<u64>,
    pub histogram: Vec<(i64, u64)>,
    pub buckets: Option<Buckets>,
}

#[derive(Serialize)]
pub(in crate::cli) struct Buckets {
    pub sizes: Vec<i64>,
    pub waste: f64,
}

#[derive(Serialize)]
pub(in crate::cli) struct HotShape {
    pub shape: Vec<i64>,
    pub calls: u64,
    pub share: f64,
    pub nanos: u64,
}

#[derive(Serialize)]
pub(in crate::cli) struct Verdict {
    pub shape: Vec<i64>,
    pub environment: String,
    pub outcome: &'static str,
    pub speedup: Option<f64>,
    pub generic_nanos: u64,
    pub variant_nanos: u64,
    pub compile_nanos: u64,
    samples: u64,
    #[serde(skip)]
    pub has_won: bool,
}

#[derive(Serialize)]
pub(in crate::cli) struct Tuning {
    pub class: String,
    pub environment: String,
    pub config: String,
    pub median_nanos: u64,
}

impl View {
    pub(super) fn new(plan: &Plan, profile: &Profile, buckets: Option<NonZeroUsize>) -> Self {
        let (names, history) = (Names::of(profile), History::of(profile));
        let function = |function: &plan::FunctionPlan| {
            let id = function.id();
            Function {
                name: id.name().into(),
                caller: id.caller().map(Into::into),
                file: id.file().into(),
                line: id.line(),
                place: names.place(id),
                dimensions: Dimension::all(function.dimensions(), buckets),
                family: id.family().clone(),
            }
        };
        let graphs = plan.graphs().iter().zip(profile.sites());
        Self {
            titles: profile.families.keys().map(|id| (id.clone(), names.family(id))).collect(),
            runs: history.kept().into_iter().map(|run| history.why(run)).collect(),
            functions: plan.functions().iter().map(function).collect(),
            graphs: graphs.map(|(graph, (.., site))| Graph::new(graph, site, buckets)).collect(),
        }
    }

    pub(in crate::cli) fn has_traffic(&self) -> bool {
        self.graphs.iter().any(|graph| graph.calls > 0)
    }

    /// Those that took the most time come first, then those in which something varies.
    pub(in crate::cli) fn sections(&self) -> Vec<Section<'_>> {
        let mut by_family = BTreeMap::<&FamilyId, Section<'_>>::new();
        for function in &self.functions {
            by_family.entry(&function.family).or_default().functions.push(function);
        }
        for graph in &self.graphs {
            by_family.entry(&graph.family).or_default().graphs.push(graph);
        }
        let mut sections = Vec::new();
        for (family, mut section) in by_family {
            section.graphs.sort_by_key(|graph| Reverse((graph.nanos, graph.calls)));
            sections.push(Section { title: self.titles[family].clone(), ..section });
        }
        sections.sort_by_cached_key(|it| Reverse((it.nanos(), it.calls(), !it.is_static())));
        sections
    }
}

impl Section<'_> {
    pub(in crate::cli) fn calls(&self) -> u64 {
        self.graphs.iter().map(|graph| graph.calls).fold(0, u64::saturating_add)
    }

    pub(in crate::cli) fn nanos(&self) -> u64 {
        self.graphs.iter().map(|graph| graph.nanos).fold(0, u64::saturating_add)
    }

    /// Whether nothing varies and nothing was counted or measured.
    pub(in crate::cli) fn is_static(&self) -> bool {
        let mut dimensions = self.functions.iter().flat_map(|function| &function.dimensions);
        self.graphs.is_empty() && dimensions.all(|dimension| !dimension.dynamic)
    }
}

impl Graph {
    fn new(graph: &plan::GraphPlan, site: &Site, buckets: Option<NonZeroUsize>) -> Self {
        let hot_shape = |hot: &plan::HotShape| HotShape {
            shape: hot.shape().to_vec(),
            calls: hot.calls(),
            share: hot.share(),
            nanos: hot.count.nanos,
        };
        let verdicts = site.verdicts.iter().map(|((shape, environment), verdict)| Verdict {
            shape: shape.clone(),
            environment: environment.clone(),
            outcome: verdict.outcome.name(),
            speedup: (verdict.variant_nanos > 0)
                .then(|| verdict.generic_nanos as f64 / verdict.variant_nanos as f64),
            generic_nanos: verdict.generic_nanos,
            variant_nanos: verdict.variant_nanos,
            compile_nanos: verdict.compile_nanos,
            samples: verdict.samples,
            has_won: verdict.outcome == Outcome::Won,
        });
        let tunings = site.tunings.iter().map(|((class, environment), tuning)| Tuning {
            class: class.clone(),
            environment: environment.clone(),
            config: tuning.config.clone(),
            median_nanos: tuning.quantile_nanos[1],
        });
        Self {
            function: graph.function().into(),
            caller: graph.family.caller.as_deref().map(Into::into),
            fingerprint: graph.fingerprint().into(),
            signature: graph.key.signature.clone(),
            calls: graph.calls(),
            nanos: graph.time().as_nanos() as u64,
            dimensions: Dimension::all(graph.dimensions(), buckets),
            hot_shapes: graph.hot_shapes().iter().map(hot_shape).collect(),
            metrics: graph.metrics().map(|(name, sum)| (name.into(), sum)).collect(),
            verdicts: verdicts.collect(),
            tunings: tunings.collect(),
            family: graph.family.clone(),
        }
    }
}

impl Dimension {
    fn all(dimensions: &[plan::Dimension], buckets: Option<NonZeroUsize>) -> Vec<Self> {
        let one = |dimension: &plan::Dimension| {
            let dynamic = dimension.static_value().is_none();
            let buckets = buckets.filter(|_| dynamic).and_then(|most| dimension.buckets(most));
            Self {
                name: dimension.name().into(),
                dynamic,
                least: dimension.range().map(|range| *range.start()),
                typical: dimension.typical(),
                greatest: dimension.range().map(|range| *range.end()),
                divisor: (dimension.histogram().len() > 0).then(|| dimension.divisor()),
                histogram: dimension.histogram().collect(),
                buckets: buckets
                    .map(|it| Buckets { sizes: it.sizes().to_vec(), waste: it.waste() }),
            }
        };
        dimensions.iter().map(one).collect()
    }
}
