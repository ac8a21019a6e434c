//! Reading a kernel's parameters, and telling the compiler about them.

use std::fmt::Write;
use std::process::Command;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config as Runs, RngSeed, TestRunner};
use shapewise::kernel::cuda::{Kernel, Program};
use shapewise::{Config, Session};

use crate::compiler::{nvrtc, target};
use crate::guards::value;
use crate::jit::in_memory;

const STYLES: &str = r#"
// __global__ void plain(int decoy) {}
#define DECOY __global__ void plain(int decoy) {}
#define BOUNDS(n) __launch_bounds__(n)
typedef unsigned long long u64;
using count_t = u64;
using T = int;
struct Pair { int a, b; };
template <class A, class B> struct Two { A a; B b; };

__global__ void plain(float* out, const int n, size_t size);
__global__ void plain(float* out, const int n /* , int no */, size_t size) {
    const char* text = "__global__ void plain(int decoy) {";
    *out = n * size + text[n] + '}';
}
extern "C" __global__ void BOUNDS(128) __launch_bounds__(128, 2)
bounded(int* __restrict__ const out, unsigned
        wrapped, count_t count, int array[], short, unsigned int, long long last = 1'000) {
    wrapped += count; *out = wrapped + last + array[0];
}
namespace ops {
template <typename T, int BLOCK>
__global__ void scale(T* out, T factor, Two<int, float> two, Pair pair, signed char small,
                      const __grid_constant__ int grid, bool flag, double unused_real, int unused) {
    *out = factor * BLOCK + two.a + pair.b + small + grid + flag;
}
}
#if __CUDA_ARCH__ >= 900
__global__ void either(int* out, int n) { *out = n; }
#else
__global__ void either(int* out, int n) { *out = -n; }
#endif
__global__ void none(void) {}
"#;

#[test]
fn kernels_in_many_styles_are_read_and_compile_with_constants() {
    let cases = [
        ("plain", "n=5 size=5"),
        ("bounded", "wrapped=5 count=5 last=5"),
        ("ops::scale<float, 64>", "small=5 grid=5 unused=5"),
        ("either", "n=5"),
        ("none", "generic"),
    ];
    for (entry, expected) in cases {
        let kernel = in_memory(Program::new(STYLES, entry));
        let shape = vec![5; kernel.specializer().parameters().len()];
        kernel.specializer().record(&shape);
        let variant = kernel.variant(&target("sm_90"), &shape).unwrap();
        assert_eq!((variant.stands_in_for(), variant.cubin().log()), (None, ""));
        assert_eq!(variant.assumptions().to_string(), expected);
        let rewritten = kernel.program_for(variant.assumptions());
        assert_eq!(rewritten.source().lines().count(), STYLES.lines().count());
    }
}

#[test]
fn what_cannot_be_read_is_an_error_with_the_reason() {
    let session = Session::open(Config::new());
    let cases: [(&str, &[&str]); 8] = [
        ("__global__ void other() {}", &[]),
        ("__global__ void k(int n) {} __global__ void k(float n) {}", &[]),
        ("__global__ void k(int n\n#ifdef A\n, int a\n#endif\n) {}", &[]),
        ("__global__ void k(int n,) {}", &[]),
        ("__global__ void k(float n) {}", &["n"]),
        ("__global__ void k(int n) {}", &["n", "n"]),
        ("__global__ void k(SHAPEWISE_INDEX n) {}", &[]),
        ("__global__ void k(int n) { /* shapewise extents: n * m */ }", &["n"]),
    ];
    let errors = cases.map(|(source, shape)| {
        let program = Program::new(source, "k");
        Kernel::with_shape_parameters(&session, &nvrtc(), program, shape).unwrap_err().to_string()
    });
    insta::assert_snapshot!(errors.join("\n"), @r"
    kernel `k`: its source has no __global__ function of that name outside macros and headers; it has other
    kernel `k`: it is defined more than once, with different parameters
    kernel `k`: its parameters depend on the preprocessor or on a pack
    kernel `k`: it has an empty parameter
    kernel `k`: `n` is not a parameter of a plain integer type
    kernel `k`: the shape parameter `n` is named twice
    kernel `k`: `n` is a SHAPEWISE_INDEX, and so must be a shape parameter
    kernel `k`: `m` in the extents `n * m` is neither a number nor a shape parameter; extents look like `m * k + 32, k * n`
    ");
}

#[test]
fn a_type_that_a_macro_changes_is_caught() {
    let source = "typedef int count;\n#define count long long\n__global__ void k(count n) {}";
    let error = in_memory(Program::new(source, "k")).generic(&target("sm_90")).unwrap_err();
    assert!(error.to_string().contains("read the type of n as one of 4 bytes"));
}

#[test]
fn no_arrangement_of_tokens_panics() {
    let words = "__global__ void k ( ) { } , ; int n = [ ] < > * \" ' /* // \n # é const : \
                 SHAPEWISE_INDEX typedef using";
    let words = proptest::sample::select(words.split(' ').collect::<Vec<_>>());
    let (session, compiler) = (Session::open(Config::new()), nvrtc());
    let runs = Runs {
        cases: 3000,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Runs::default()
    };
    proptest!(runs, |(parts in [(); 3].map(|()| proptest::collection::vec(words.clone(), 0..6)))| {
        let [before, list, after] = parts.map(|part| part.join(" "));
        let source = format!("{before}\n__global__ void k({list}) {{ {after}");
        if let Ok(kernel) = Kernel::new(&session, &compiler, Program::new(&source, "k")) {
            let shape = vec![7; kernel.specializer().parameters().len()];
            kernel.specializer().record(&shape);
            let rewritten = kernel.program_for(&kernel.specializer().select(&shape).unwrap());
            prop_assert_eq!(rewritten.source().lines().count(), source.lines().count());
        }
    });
}

/// The rewritten source is plain C++, so the host can run it where there is no GPU. Signed overflow
/// is trapped, and so a product that was wrongly narrowed cannot pass.
#[test]
fn run_on_the_host_every_variant_sees_the_values_that_were_passed() {
    const ECHO: &str = "// shapewise extents: m * n
        __global__ void echo(long long* seen, SHAPEWISE_INDEX m, SHAPEWISE_INDEX n, const int i,
                             unsigned u, unsigned long long big, short s) {
            seen[0] = m, seen[1] = n, seen[2] = i, seen[3] = u, seen[4] = big, seen[5] = s;
            if (sizeof(m) == 4 && m * n != seen[0] * seen[1]) seen[0]++;
        }";
    let mut runner = TestRunner::deterministic();
    let mut draw = || {
        let [m, n, i, u, big, s] =
            [(); 6].map(|()| value().new_tree(&mut runner).unwrap().current());
        [m, n, (i as i32).into(), (u as u32).into(), big, (s as i16).into()]
    };
    let (mut code, mut calls, mut narrow) =
        (String::from("#define __global__\n"), String::new(), 0);
    for job in 0..80 {
        let kernel = in_memory(Program::new(ECHO, "echo"));
        let shapes = [(); 5].map(|()| draw());
        shapes.iter().take(1 + job % 2).for_each(|shape| kernel.specializer().record(shape));
        for (launch, shape) in shapes.iter().enumerate() {
            let variant = kernel.specializer().select(shape).unwrap();
            narrow += usize::from(variant.has_32_bit_indices());
            let index = if variant.has_32_bit_indices() { "int" } else { "long long" };
            let source = kernel.program_for(&variant).source().replace("SHAPEWISE_INDEX", index);
            let values = shape.map(|value| format!("(long long){}ULL", value as u64)).join(", ");
            writeln!(code, "namespace v{job}_{launch} {{\n{source}\n}}").unwrap();
            writeln!(calls, "CHECK(v{job}_{launch}, \"{shape:?} {variant}\", {values})").unwrap();
        }
    }
    code += "#include <stdio.h>\n#include <string.h>
        #define CHECK(space, what, ...) { long long given[] = {__VA_ARGS__}, seen[6]; \
            space::echo(seen, __VA_ARGS__); if (memcmp(given, seen, sizeof seen)) puts(what); }\n";
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("echo.cpp"), format!("{code}int main() {{\n{calls}}}"))
        .unwrap();
    let mut build = Command::new("c++");
    let built =
        build.args(["-w", "-ftrapv", "echo.cpp", "-o", "echo"]).current_dir(&folder).status();
    assert!(built.expect("the tests need a C++ compiler").success());
    let ran = Command::new(folder.path().join("echo")).output().unwrap();
    assert_eq!((ran.status.code(), String::from_utf8_lossy(&ran.stdout).as_ref()), (Some(0), ""));
    assert!(narrow > 20, "only {narrow} launches had 32-bit indices");
}
