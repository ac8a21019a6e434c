//! The JIT, up to the launch itself.

use std::fs;

use shapewise::kernel::cuda::{Arg, Kernel, Launch, Program};
use shapewise::kernel::{LaunchFilter, LaunchHooks};
use shapewise::{Config, Session};

use crate::compiler::{nvrtc, target};
use crate::workloads::{BATCHES, WORKLOADS};

pub fn in_memory(program: Program) -> Kernel {
    Kernel::new(&Session::open(Config::new()), &nvrtc(), program).unwrap()
}

#[test]
fn the_next_run_of_a_transpose_compiles_once_for_each_target_to_a_third() {
    let folder = tempfile::tempdir().unwrap();
    let config = Config::new().with_job("images").unwrap().with_dir(folder.path());
    let transpose = &WORKLOADS[0];
    let run = |cache: &str, targets: &[&str], batches: &[usize]| {
        let cache = folder.path().join(cache);
        let (session, compiler) = (Session::open(config.clone()), nvrtc().with_cache(&cache));
        let kernel = Kernel::new(&session, &compiler, transpose.program()).unwrap();
        let mut variants = Vec::new();
        for name in targets {
            for shape in batches.iter().copied().map(transpose.shape) {
                let (launch, arguments) =
                    ((transpose.launch)(&shape), transpose.arguments(&[], &shape));
                variants.push(kernel.rehearse(&target(name), &launch, &arguments).unwrap());
            }
        }
        (variants, fs::read_dir(cache).unwrap().count())
    };
    let (cold, compiles) = run("first", &["sm_90"], &BATCHES);
    assert!(compiles == 1 && cold.iter().all(|variant| variant.assumptions().is_generic()));

    let (targets, batches) = (["sm_80", "sm_90", "sm_100"], [8, 1, 64, 1000]);
    let (warm, compiles) = run("second", &targets, &batches);
    assert_eq!(compiles, targets.len());
    for (name, variants) in targets.into_iter().zip(warm.chunks(batches.len())) {
        let generic = nvrtc().compile(&transpose.program(), &target(name)).unwrap().instructions();
        for variant in variants {
            assert_eq!(variant.assumptions().to_string(), "batch=0..2^31 height=224 width=224");
            let planned = variant.cubin().instructions();
            assert!(3 * planned.unwrap() <= generic.unwrap(), "{name}: {planned:?}, {generic:?}");
        }
    }
    let (third, _) = run("second", &targets, &batches);
    assert!(third.iter().all(|variant| variant.cubin().was_cached()));
}

#[test]
fn a_launch_finds_a_cubin_that_was_built_for_any_target_that_its_gpu_runs() {
    let is_found = |built_for: &str, gpu: &str| {
        let cache = tempfile::tempdir().unwrap();
        let (session, compiler) = (Session::open(Config::new()), nvrtc().with_cache(cache.path()));
        let program = Program::new("__global__ void idle(int n) {}", "idle");
        let kernel = || Kernel::new(&session, &compiler, program.clone()).unwrap();
        kernel().precompile(&target(built_for)).unwrap();
        let launched = kernel().rehearse(&target(gpu), &Launch::new([1; 3], [1; 3]), &[1.into()]);
        launched.unwrap().cubin().was_cached()
    };
    assert!(is_found("sm_90a", "sm_90a") && is_found("sm_90", "sm_90a"));
    assert!(!is_found("sm_90a", "sm_90") && !is_found("sm_90", "sm_100a"));
}

#[test]
fn every_example_is_shorter_once_planned() {
    for workload in &WORKLOADS {
        let kernel = in_memory(workload.program());
        for shape in BATCHES.map(workload.shape) {
            kernel.specializer().record(&shape.iter().map(|&size| size as i64).collect::<Vec<_>>());
        }
        let [planned] = &kernel.precompile(&target("sm_90")).unwrap()[..] else { panic!() };
        let generic = kernel.generic(&target("sm_90")).unwrap();
        assert!(planned.cubin().instructions() < generic.cubin().instructions());
        assert_eq!(planned.cubin().log(), "");
    }
}

#[test]
fn a_huge_product_or_grid_gets_64_bit_indices() {
    let kernel = in_memory(WORKLOADS[2].program());
    kernel.specializer().record(&[100, 256, 128]);
    kernel.specializer().record(&[7, 256, 128]);
    let is_narrow = |m: i64, blocks| {
        let mut arguments = vec![Arg::address(0); 3];
        arguments.extend([m, 256, 128].map(Arg::from));
        let launch = Launch::new([blocks, 16, 1], [16, 16, 1]);
        let variant = kernel.rehearse(&target("sm_90"), &launch, &arguments).unwrap();
        variant.assumptions().has_32_bit_indices()
    };
    assert!(is_narrow(1 << 22, 1 << 18));
    assert!(!is_narrow(7, 1 << 20));
    assert!(!is_narrow(1 << 23, 1));
    assert!(is_narrow(7, 1));
}

#[test]
fn an_edit_to_the_source_starts_afresh() {
    let session = Session::open(Config::new());
    let kernel = |source| Kernel::new(&session, &nvrtc(), Program::new(source, "k")).unwrap();
    kernel("__global__ void k(int n) {\n}").specializer().record(&[4]);
    assert_eq!(kernel("__global__ void k(int n) {\r\n}").specializer().calls(), 1);
    assert_eq!(kernel("__global__ void k(int n) { return; }").specializer().calls(), 0);
}

#[test]
fn a_variant_that_does_not_compile_gives_way_to_the_generic_kernel() {
    let source = "// shapewise extents: n
        __global__ void k(long long* x, SHAPEWISE_INDEX n) { SHAPEWISE_INDEX* y = x; *y = n; }";
    let kernel = in_memory(Program::new(source, "k"));
    kernel.specializer().record(&[4]);
    let variant = kernel.variant(&target("sm_90"), &[4]).unwrap();
    assert!(variant.assumptions().is_generic());
    assert!(variant.stands_in_for().unwrap().to_string().contains("kernel.cu(2): error"));
}

#[test]
fn only_launches_that_count_are_recorded() {
    let hooks = LaunchHooks::new();
    let kernel = in_memory(Program::new("__global__ void k(int n) {}", "k")).with_hooks(&hooks);
    let calls_after = |launch: Launch<'_>| {
        kernel.rehearse(&target("sm_90"), &launch, &[1.into()]).unwrap();
        kernel.specializer().calls()
    };
    let one = Launch::new([1; 3], [1; 3]);
    assert_eq!(calls_after(one), 1);
    assert_eq!(calls_after(one.unrecorded()), 1);
    assert_eq!(calls_after(Launch::new([0, 1, 1], [1; 3])), 1);
    hooks.set_filter(LaunchFilter::new(None, Some("k")).unwrap());
    assert_eq!(calls_after(one.with_metadata(&|| unreachable!())), 1);
    assert!(hooks.take_warnings().is_empty());
}

#[test]
fn wrong_arguments_are_named_before_anything_is_compiled() {
    let kernel = in_memory(Program::new("__global__ void k(float* x, unsigned n, float s) {", "k"));
    let (x, launch) = (Arg::address(0), Launch::new([1; 3], [1; 3]));
    let cases: [&[Arg<'_>]; 6] = [
        &[x],
        &[1.into(), 1.into(), 1.0.into()],
        &[x, (-1).into(), 1.0.into()],
        &[x, (1_i64 << 32).into(), 1.0.into()],
        &[x, 1.0.into(), 1.0.into()],
        &[x, 1.into(), 1.into()],
    ];
    let errors = cases.map(|own| kernel.rehearse(&target("sm_90"), &launch, own).unwrap_err());
    insta::assert_snapshot!(errors.map(|error| error.to_string()).join("\n"), @r"
    kernel `k`: it takes 3 arguments, and was given 1
    kernel `k`: parameter 1 `x` takes a buffer or an address
    kernel `k`: parameter 2 `n` cannot hold -1
    kernel `k`: parameter 2 `n` cannot hold 4294967296
    kernel `k`: parameter 2 `n` takes an integer
    kernel `k`: parameter 3 `s` takes an f32 or an f64
    ");
}

#[test]
fn threads_that_meet_a_new_variant_together_share_one_compile() {
    let kernel = in_memory(WORKLOADS[0].program());
    let variant = || kernel.variant(&target("sm_90"), &[1, 2, 3]).unwrap();
    let variants = std::thread::scope(|threads| {
        [(); 4].map(|()| threads.spawn(variant)).map(|thread| thread.join().unwrap())
    });
    let first = variants[0].cubin().bytes();
    assert!(variants.iter().all(|variant| std::ptr::eq(variant.cubin().bytes(), first)));
}
