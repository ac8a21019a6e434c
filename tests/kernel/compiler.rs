//! NVRTC and the cubin cache.

use std::fs;
use std::path::Path;
use std::process::Command;

use shapewise::kernel::cuda::{Compiler, Program};
use shapewise::kernel::{KernelError, Target};

use crate::workloads::WORKLOADS;

const FILL: &str = "#include \"value.h\"\n__global__ void fill(int* x) { *x = VALUE + EXTRA; }";

pub fn nvrtc() -> Compiler {
    Compiler::find().expect("the tests need NVRTC").without_cache()
}

pub fn target(name: &str) -> Target {
    name.parse().unwrap()
}

#[test]
fn the_cache_knows_source_headers_options_and_target() {
    let folder = tempfile::tempdir().unwrap();
    let (cache, inner) = (folder.path().join("cache"), folder.path().join("include"));
    fs::create_dir(&inner).unwrap();
    fs::write(folder.path().join("value.h"), "#include <inner.h>").unwrap();
    fs::write(inner.join("inner.h"), "#define VALUE 1").unwrap();
    let compile = |source: &str, extra: i32, name| {
        let program = Program::new(source, "fill").in_file(folder.path().join("fill.cu"));
        let program =
            program.with_define("EXTRA", extra).with_option(format!("-I{}", inner.display()));
        nvrtc().with_cache(&cache).compile(&program, &target(name)).unwrap()
    };
    let (first, again) = (compile(FILL, 0, "sm_90"), compile(FILL, 0, "sm_90"));
    assert!(!first.was_cached() && again.was_cached());
    assert_eq!((first.bytes(), first.symbol()), (again.bytes(), "_Z4fillPi"));
    assert!(!compile(FILL, 1, "sm_90").was_cached());
    assert!(!compile(FILL, 0, "sm_90a").was_cached());
    assert!(!compile(&FILL.replace('+', "-"), 0, "sm_90").was_cached());

    fs::write(inner.join("inner.h"), "#define VALUE 2").unwrap();
    assert_ne!(compile(FILL, 0, "sm_90").bytes(), first.bytes());

    let by_macro = FILL.replace("#include \"value.h\"", "#define NAME \"value.h\"\n#include NAME");
    assert!(!compile(&by_macro, 0, "sm_90").was_cached());
    assert!(!compile(&by_macro, 0, "sm_90").was_cached());
}

#[test]
fn past_its_cap_the_cache_drops_what_was_used_longest_ago() {
    let folder = tempfile::tempdir().unwrap();
    let (old, foreign) = (folder.path().join("old.entry"), folder.path().join("notes.txt"));
    let compile = |value: i32| {
        let program = Program::new("__global__ void fill(int *out) { *out = VALUE; }", "fill");
        let compiler = nvrtc().with_cache(folder.path());
        compiler.compile(&program.with_define("VALUE", value), &target("sm_90")).unwrap()
    };
    compile(1);
    for path in [&old, &foreign] {
        // A sparse file takes no room.
        let file = fs::File::create(path).unwrap();
        file.set_len(1_000_000_000).unwrap();
        file.set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    compile(2);
    assert!(!old.exists() && foreign.exists() && compile(1).was_cached());
}

#[test]
fn a_damaged_or_unwritable_cache_costs_only_a_compile() {
    let cache = tempfile::tempdir().unwrap();
    let compile = |folder: &Path| {
        nvrtc().with_cache(folder).compile(&WORKLOADS[0].program(), &target("sm_80")).unwrap()
    };
    let whole = compile(cache.path());
    let file = fs::read_dir(cache.path()).unwrap().next().unwrap().unwrap().path();
    let mut flipped = fs::read(&file).unwrap();
    flipped[500] ^= 1;
    for damaged in [&flipped[..], &flipped[..100], &[]] {
        fs::write(&file, damaged).unwrap();
        let rebuilt = compile(cache.path());
        assert!(!rebuilt.was_cached() && rebuilt.bytes() == whole.bytes());
        assert!(compile(cache.path()).was_cached());
    }
    assert_eq!(compile(&file.join("not a folder")).bytes(), whole.bytes());
}

#[test]
fn failures_give_their_cause_and_the_log() {
    let failure = |program, name| nvrtc().compile(&program, &target(name)).unwrap_err().to_string();
    let broken = Program::new("__global__ void k() {\n  missing();\n}", "k").in_file("my.cu");
    let message = failure(broken, "sm_90");
    assert!(
        message.starts_with("kernel `k` does not compile for sm_90: NVRTC_ERROR_COMPILATION\n")
    );
    assert!(message.contains("my.cu(2): error: identifier \"missing\" is undefined"), "{message}");

    let empty = || Program::new("__global__ void k() {}", "k");
    assert!(failure(empty().with_option("--nonsense"), "sm_90").contains("--nonsense"));
    assert!(failure(empty().with_option("-dlto"), "sm_90").contains("no machine code"));
    assert!(failure(Program::new("\0", "k"), "sm_90").contains("NUL"));
    assert!(failure(Program::new("", "absent"), "sm_90").contains("\"absent\" is undefined"));
    for name in ["gfx942", "sm_99", "interpreter"] {
        assert!(failure(empty(), name).contains("builds only for sm_"));
    }
}

#[test]
fn a_missing_or_false_library_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let absent = Compiler::open(folder.path()).unwrap_err();
    assert!(matches!(absent, KernelError::Unavailable { .. }));
    assert!(absent.to_string().starts_with("no NVRTC: there is none at"));
    fs::write(folder.path().join("libnvrtc.so.13"), "text").unwrap();
    assert!(Compiler::open(folder.path()).unwrap_err().to_string().contains("libnvrtc.so.13"));
    let found = nvrtc();
    assert_eq!(Compiler::open(found.path()).unwrap().version(), found.version());
}

#[test]
fn the_toolkits_headers_are_found() {
    let source = "#include <cuda_fp16.h>\n__global__ void k(__half* x) { *x = __float2half(1); }";
    assert!(nvrtc().compile(&Program::new(source, "k"), &target("sm_90")).is_ok());
}

#[test]
fn the_headers_of_integer_types_are_there_unless_the_program_has_its_own() {
    let compile = |head: &str, body: &str, folder: &Path| {
        let source = format!("{head}\n__global__ void k(long long* x) {{ *x = {body}; }}");
        nvrtc().compile(&Program::new(source, "k").in_file(folder.join("k.cu")), &target("sm_90"))
    };
    let folder = tempfile::tempdir().unwrap();
    for (head, body) in [
        ("#include <stdint.h>\n#include <stddef.h>", "int64_t(UINT32_MAX) + INT64_C(1)"),
        ("#include <cstdint>\n#include <cstddef>", "std::uint8_t(1) + std::size_t(INT32_MIN)"),
        ("#include <stdint.h>\n#include <cuda/std/cstdint>", "uintptr_t(x) + INT8_MAX"),
        ("#include <cuda/std/cstdint>\n#include <stdint.h>", "uintptr_t(x) + INT8_MAX"),
    ] {
        compile(head, body, folder.path()).unwrap();
    }
    fs::write(folder.path().join("stdint.h"), "#define OWN 1").unwrap();
    compile("#include \"stdint.h\"", "OWN", folder.path()).unwrap();

    for (header, cure) in [("vector", "<cuda/std/...>"), ("crt/absent.h", "nvidia-cuda-crt")] {
        let error = compile(&format!("#include <{header}>"), "0", folder.path()).unwrap_err();
        let summary = error.to_string().lines().next().unwrap().to_owned();
        assert!(summary.contains(&format!("<{header}> is missing")) && summary.contains(cure));
    }
}

/// Multiplies two tiles of 16 by 16 ones, and so fills `out` with 16.
pub const TENSOR_CORES: &str = "#include <mma.h>
    #include <stdint.h>
    using namespace nvcuda::wmma;
    __global__ void tile(float* out, int32_t stride) {
        fragment<matrix_a, 16, 16, 16, half, row_major> a;
        fragment<matrix_b, 16, 16, 16, half, col_major> b;
        fragment<accumulator, 16, 16, 16, float> sum;
        fill_fragment(a, __float2half(1));
        fill_fragment(b, __float2half(1));
        fill_fragment(sum, 0);
        mma_sync(sum, a, b, sum);
        store_matrix_sync(out, sum, stride, mem_row_major);
    }";
pub const WGMMA: &str =
    r#"__global__ void fence(int n) { asm volatile("wgmma.fence.sync.aligned;"); }"#;

#[test]
fn tensor_cores_compile_with_the_wheels_that_pytorch_installs() {
    nvrtc().compile(&Program::new(TENSOR_CORES, "tile"), &target("sm_80")).unwrap();
    let fence = |name| nvrtc().compile(&Program::new(WGMMA, "fence"), &target(name));
    assert!(fence("sm_90a").is_ok() && fence("sm_90").is_err());
}

#[test]
fn instructions_are_counted_as_cuobjdump_lists_them() {
    let script = "import importlib.util as u; print(u.find_spec('triton').origin, end='')";
    let found =
        Command::new("python").args(["-c", script]).output().expect("the tests need Python");
    let triton = String::from_utf8(found.stdout).unwrap();
    let tools = Path::new(&triton).with_file_name("backends/nvidia/bin");
    let file = tempfile::NamedTempFile::new().unwrap();
    for name in ["sm_80", "sm_90", "sm_100"] {
        let cubin = nvrtc().compile(&WORKLOADS[0].program(), &target(name)).unwrap();
        fs::write(&file, cubin.bytes()).unwrap();
        let mut dump = Command::new(tools.join("cuobjdump"));
        let dump = dump.arg("-sass").arg(file.path()).env("PATH", &tools).output();
        let listing = String::from_utf8(dump.expect("the tests need Triton").stdout).unwrap();
        let listed = listing.lines().filter(|line| line.contains(';') && !line.contains("NOP"));
        assert_eq!(cubin.instructions(), Some(listed.count()), "{name}");
    }
}
