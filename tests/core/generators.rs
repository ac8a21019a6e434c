//! Random entries and profiles. The pools are small, so that values often meet.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use shapewise::{CodeId, Dims, FrameStateSizeEntry, Number, Profile, Scalar, Size, Stride};

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

fn number() -> impl Strategy<Value = Number> {
    let floats = [0.0, -0.0, 2.0, 2.5, -1e300, 9007199254740992.0, 18446744073709551616.0];
    let odd = [f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    let integers = [0, 2, -3, (1 << 53) + 1, i64::MIN.into(), 1 << 64, -(1i128 << 100)];
    let all = floats.into_iter().chain(odd).map(Number::from).chain(integers.map(Number::from));
    select(all.collect::<Vec<_>>())
}

fn sighting() -> impl Strategy<Value = FrameStateSizeEntry> {
    let integer = || select(vec![0, 1, 2, 4, 8, -1, i64::MAX]);
    let size =
        prop_oneof![Just(Size::Unset), Just(Size::Dynamic(None)), integer().prop_map(Size::Value)];
    let stride = select(vec![Stride::Unset, Stride::Dynamic, Stride::InferStride(u32::MAX)]);
    prop_oneof![
        3 => number().prop_map(FrameStateSizeEntry::scalar),
        4 => vec((integer(), integer()), 0..3).prop_map(|dims| {
            let (sizes, strides): (Vec<_>, Vec<_>) = dims.into_iter().unzip();
            FrameStateSizeEntry::tensor(&sizes, &strides)
        }),
        1 => vec(integer(), 1..3).prop_map(|sizes| FrameStateSizeEntry::tensor(&sizes, &[])),
        1 => vec(size, 0..3).prop_map(|sizes| FrameStateSizeEntry::sizes_only(&sizes)),
        1 => vec(stride, 0..3).prop_map(|strides| {
            FrameStateSizeEntry::from_parts(Scalar::Dynamic(None), Dims::Unset, Dims::List(&strides))
        }),
    ]
}

pub fn entry() -> impl Strategy<Value = FrameStateSizeEntry> {
    vec(sighting(), 0..3).prop_map(|sightings| {
        sightings.iter().fold(FrameStateSizeEntry::default(), |mut joined, sighting| {
            joined |= sighting;
            joined
        })
    })
}

#[derive(Clone, Debug)]
enum Step {
    Record(CodeId, &'static str, FrameStateSizeEntry),
    ForgetSource(&'static str, &'static str),
    ForgetFunction(&'static str),
    ForgetAll,
}

pub fn profile() -> impl Strategy<Value = Profile> {
    let name = || select(vec!["m.f", "m.g"]);
    let source = || select(vec!["L['x']", "L['é']", "L['è']", ""]);
    let id =
        (name(), select(vec!["", "m.Net"]), select(vec!["a.py", "b.py"]), select(vec!["1", "2"]))
            .prop_map(|(name, caller, path, text)| {
                CodeId::new(name).with_caller(caller).in_file(path, text.as_bytes(), 1)
            });
    let step = prop_oneof![
        30 => (id, source(), entry()).prop_map(|(id, source, entry)| Step::Record(id, source, entry)),
        4 => (name(), source()).prop_map(|(name, source)| Step::ForgetSource(name, source)),
        2 => name().prop_map(Step::ForgetFunction),
        1 => Just(Step::ForgetAll),
    ];
    vec(step, 0..12).prop_map(|steps| {
        let mut profile = Profile::new();
        for step in steps {
            match step {
                Step::Record(id, source, entry) => profile.record(&id, source, &entry),
                Step::ForgetSource(name, source) => _ = profile.forget_source(Some(name), source),
                Step::ForgetFunction(name) => _ = profile.forget_function(name),
                Step::ForgetAll => profile.forget_all(),
            }
        }
        profile
    })
}
