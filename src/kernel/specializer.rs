//! Chooses the variant of a kernel for each launch.

use std::sync::Arc;

use parking_lot::Mutex;
use twox_hash::XxHash3_64;

use super::extents::Extents;
use super::{Assumption, Assumptions, KernelError};
use crate::plan::{GraphPlan, HotShape};
use crate::profile::site::{SiteId, SiteKey};
use crate::traffic::Counter;
use crate::{CodeId, Session};

/// With no traffic, Triton's own classes are followed for this many variants before any is given up.
const CLASSES_FOLLOWED: usize = 2;
/// The share of launches from which a class that only some have keeps a variant of its own.
const USUAL_SHARE: f64 = 0.75;

/// Turns one kernel's traffic into the [`Assumptions`] of its variants, for any compiler.
///
/// A kernel with no traffic is generic. One with traffic starts from the plan, and a launch that
/// fails the guard gets a more general variant. An argument can widen three times and the indices
/// once, so a process meets at most 3n + 2 variants for n shape parameters.
///
/// ```
/// use shapewise::kernel::Specializer;
/// use shapewise::{Config, Session};
///
/// let session = Session::open(Config::new());
/// let kernel = Specializer::new(&session, "scale", "the kernel's source", &["rows", "width"]);
/// for rows in [3, 8, 5] {
///     kernel.record(&[rows, 768]);
/// }
/// assert_eq!(kernel.select(&[7, 768])?.to_string(), "rows=0..2^31 width=768");
/// assert_eq!(kernel.select(&[7, 1024])?.to_string(), "rows=0..2^31 width=0..2^31/16");
/// # Ok::<(), shapewise::kernel::KernelError>(())
/// ```
#[derive(Debug)]
pub struct Specializer {
    session: Session,
    name: String,
    pub(super) counter: Counter,
    generic: Assumptions,
    extents: Option<Arc<Extents>>,
    /// Triton sets each integer's width itself, and is fast only with some assumptions.
    is_for_triton: bool,
    /// Planned at the first launch.
    variants: Mutex<Option<Variants>>,
}

#[derive(Debug)]
struct Variants {
    /// The most specialized first.
    known: Vec<Assumptions>,
    /// The one that the next failed guard widens.
    widest: Assumptions,
    classes_to_follow: usize,
}

impl Specializer {
    /// The kernel `name` with these integer parameters. Its traffic is kept under a hash of
    /// `source`, so an edited kernel starts afresh.
    pub fn new(
        session: &Session,
        name: &str,
        source: &str,
        parameters: &[impl AsRef<str>],
    ) -> Self {
        Self::at(session, name, source, "", parameters)
    }

    /// One signature of a Triton kernel: its pointer types, constexprs and options, which are
    /// stored with its traffic so that another process can compile it.
    #[doc(hidden)]
    pub fn for_triton(
        session: &Session,
        name: &str,
        source: &str,
        signature: &str,
        parameters: &[String],
    ) -> Self {
        Self { is_for_triton: true, ..Self::at(session, name, source, signature, parameters) }
    }

    fn at(
        session: &Session,
        name: &str,
        source: &str,
        signature: &str,
        parameters: &[impl AsRef<str>],
    ) -> Self {
        let names: Vec<String> = parameters.iter().map(|name| name.as_ref().into()).collect();
        let arguments = vec![Assumption::NOTHING; names.len()].into();
        let (fingerprint, dimensions) = (fingerprint(source, signature), names.clone());
        let key = SiteKey { fingerprint, signature: signature.into(), dimensions };
        Self {
            session: session.clone(),
            name: name.into(),
            generic: Assumptions { names: names.as_slice().into(), arguments, small: None },
            counter: session.counter_at(SiteId::new(&CodeId::new(name), key)),
            extents: None,
            is_for_triton: false,
            variants: Mutex::new(None),
        }
    }

    /// The kernels of `source` that have traffic in the profile: each one's name, Triton signature
    /// and shape parameters.
    #[doc(hidden)]
    pub fn stored(session: &Session, source: &str) -> Vec<(String, String, Vec<String>)> {
        session.with_profile(|profile| {
            let launched = profile.sites().filter(|(_, _, site)| !site.traffic.is_empty());
            let own = launched.filter_map(|(family, key, _)| {
                let signature = key.signature.as_str();
                (key.fingerprint == fingerprint(source, signature))
                    .then(|| (family.name.to_string(), signature.into(), key.dimensions.clone()))
            });
            own.collect()
        })
    }

    /// Declares what bounds the kernel's indices, as sums of products: `m * k, k * n + 32`. While
    /// each is at most 2^30, a variant [may index with 32 bits](Assumptions::has_32_bit_indices).
    pub fn with_extents(self, extents: &str) -> Result<Self, KernelError> {
        let extents = Extents::parse(extents, self.parameters())
            .map_err(|problem| KernelError::invalid(&self.name, problem))?;
        Ok(Self { extents: Some(Arc::new(extents)), variants: Mutex::new(None), ..self })
    }

    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The names of the integers that make up a shape, in order.
    pub fn parameters(&self) -> &[String] {
        &self.generic.names
    }

    /// Counts a launch that no [`LaunchHooks`](super::LaunchHooks) see.
    pub fn record(&self, shape: &[i64]) {
        self.counter.record(shape, 0);
    }

    /// The variant that assumes nothing.
    pub fn generic(&self) -> Assumptions {
        self.generic.clone()
    }

    /// The variants that the traffic so far calls for, the most specialized first. The last admits
    /// all of that traffic. Without traffic there are none.
    pub fn planned(&self) -> Vec<Assumptions> {
        let plan = self.session.graph_plan(&self.counter);
        if plan.calls() == 0 {
            return Vec::new();
        }
        let arguments = plan.dimensions().iter().map(Assumption::planned);
        if self.is_for_triton {
            let all = self.generic.with_arguments(arguments.map(Assumption::without_range));
            return usual(&plan, &all).into_iter().chain([all]).collect();
        }
        let is_small =
            |extents: &Arc<Extents>| bounds(&plan).iter().all(|at| extents.are_small(at));
        let small = self.extents.clone().filter(is_small);
        vec![Assumptions { small, ..self.generic.with_arguments(arguments) }]
    }

    /// The most specialized variant that admits `shape`. It fails only if `shape` has the wrong
    /// number of values.
    pub fn select(&self, shape: &[i64]) -> Result<Assumptions, KernelError> {
        self.select_for(shape, true)
    }

    /// As `select`, but with 64-bit indices whatever the shape unless `may_be_small`.
    pub(super) fn select_for(
        &self,
        shape: &[i64],
        may_be_small: bool,
    ) -> Result<Assumptions, KernelError> {
        if shape.len() != self.parameters().len() {
            let (given, names) = (shape.len(), self.parameters().join(", "));
            let problem = format!("a shape has {given} values, and its parameters are ({names})");
            return Err(KernelError::invalid(&self.name, problem));
        }
        let mut variants = self.variants.lock();
        let variants = variants.get_or_insert_with(|| self.first_variants(shape));
        if variants.classes_to_follow > 0 {
            variants.follow(self.classes_of(shape));
        }
        let fits = |own: &&Assumptions| own.admits(shape) && (may_be_small || own.small.is_none());
        if let Some(variant) = variants.known.iter().find(fits) {
            return Ok(variant.clone());
        }
        variants.widest = variants.widest.widened(shape);
        variants.widest.small.take_if(|_| !may_be_small);
        if self.is_for_triton {
            let arguments = variants.widest.arguments.iter().map(|own| own.without_range());
            variants.widest = self.generic.with_arguments(arguments);
        }
        variants.add(variants.widest.clone());
        Ok(variants.widest.clone())
    }

    /// The planned variants and the generic one. Triton compiles each mix of 32-bit and 64-bit
    /// arguments apart, so each variant comes with one shape for each mix in its traffic.
    #[doc(hidden)]
    pub fn ahead_of_time(&self) -> Vec<(Assumptions, Vec<Vec<i64>>)> {
        let plan = self.session.graph_plan(&self.counter);
        let widths = |shape: &Vec<i64>| -> Vec<bool> {
            shape.iter().map(|&value| i32::try_from(value).is_err()).collect()
        };
        let with_shapes = |variant: Assumptions| {
            let shapes = plan.hot_shapes().iter().map(|hot| hot.shape().to_vec());
            let mut shapes: Vec<_> = shapes.filter(|shape| variant.admits(shape)).collect();
            shapes.sort_by_cached_key(widths);
            shapes.dedup_by_key(|shape| widths(shape));
            if shapes.is_empty() {
                let values = variant.arguments.iter().map(|own| own.constant().unwrap_or(0));
                shapes.push(values.collect());
            }
            (variant, shapes)
        };
        let mut variants = self.planned();
        variants.extend(variants.last().map(|_| self.generic()));
        variants.dedup();
        variants.into_iter().map(with_shapes).collect()
    }

    /// How many launches are on record, of this run and earlier ones.
    pub fn calls(&self) -> u64 {
        self.session.graph_plan(&self.counter).calls()
    }

    fn first_variants(&self, shape: &[i64]) -> Variants {
        let known = self.planned();
        match known.last().cloned() {
            Some(widest) => Variants { known, widest, classes_to_follow: 0 },
            None if self.is_for_triton => Variants {
                known,
                widest: self.classes_of(shape),
                classes_to_follow: CLASSES_FOLLOWED,
            },
            None => Variants { known, widest: self.generic(), classes_to_follow: 0 },
        }
    }

    fn classes_of(&self, shape: &[i64]) -> Assumptions {
        self.generic.with_arguments(shape.iter().copied().map(Assumption::class_of))
    }
}

impl Variants {
    fn add(&mut self, variant: Assumptions) {
        let position = self.known.partition_point(|own| own.strength() >= variant.strength());
        self.known.insert(position, variant);
    }

    fn follow(&mut self, classes: Assumptions) {
        if self.known.contains(&classes) {
            return;
        }
        let pairs = self.widest.arguments.iter().zip(classes.arguments.iter());
        let shared = pairs.map(|(old, new)| if old == new { *old } else { Assumption::NOTHING });
        self.widest = classes.with_arguments(shared);
        self.classes_to_follow -= 1;
        self.add(classes);
    }
}

/// Triton would give most launches better code than `all` does if a few odd ones, such as an
/// epoch's last batch, spoil an argument's class. Those launches keep their classes.
fn usual(plan: &GraphPlan, all: &Assumptions) -> Option<Assumptions> {
    let on_record: f64 = plan.hot_shapes().iter().map(HotShape::share).sum();
    let is_usual = |holds: &dyn Fn(&[i64]) -> bool| {
        let holding = plan.hot_shapes().iter().filter(|hot| holds(hot.shape()));
        on_record > 0.0 && holding.map(HotShape::share).sum::<f64>() >= USUAL_SHARE * on_record
    };
    let argument = |(position, planned): (usize, &Assumption)| {
        let mut classes = [Assumption::exactly(1), Assumption::ALIGNED].into_iter();
        let class = classes.find(|class| is_usual(&|shape| class.admits(shape[position])));
        class.filter(|_| planned.constant().is_none()).unwrap_or(*planned)
    };
    let variant = all.with_arguments(all.arguments.iter().enumerate().map(argument));
    let is_used = plan.hot_shapes().iter().any(|hot| variant.admits(hot.shape()));
    (variant != *all && is_used).then_some(variant)
}

/// Shapes whose extents bound those of all the traffic: itself if all of it is on record, else the
/// least and the greatest of each dimension.
fn bounds(plan: &GraphPlan) -> Vec<Vec<i64>> {
    let on_record = plan.hot_shapes().iter().map(HotShape::calls).fold(0, u64::saturating_add);
    if on_record >= plan.calls() {
        return plan.hot_shapes().iter().map(|hot| hot.shape().to_vec()).collect();
    }
    let ranges = plan.dimensions().iter().map(|dimension| dimension.range());
    let ends = ranges.map(|range| range.map_or((i64::MIN, i64::MAX), |range| range.into_inner()));
    <[_; 2]>::from(ends.unzip::<_, _, Vec<_>, Vec<_>>()).into()
}

/// Line endings do not count, so that checkouts on different systems share their traffic.
fn fingerprint(source: &str, signature: &str) -> String {
    let text = format!("{}\0{signature}", source.replace("\r\n", "\n"));
    format!("{:016x}", XxHash3_64::oneshot(text.as_bytes()))
}
