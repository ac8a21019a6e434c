//! `shapewise compile`.

use std::fs;
use std::process::Command;

use shapewise::kernel::cuda::{Kernel, Launch, Program};
use shapewise::{Config, Session};
use tempfile::TempDir;

use crate::compiler::{nvrtc, target};
use crate::workloads::{BATCHES, WORKLOADS};

/// A folder with a store, in which the job `images` has run the transpose.
struct Project(TempDir);

impl Project {
    fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        let transpose = &WORKLOADS[0];
        project.write("transpose.cu", transpose.program().source());
        let kernel = project.kernel(transpose.program());
        BATCHES.iter().for_each(|&batch| kernel.specializer().record(&[batch as i64, 224, 224]));
        project
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn kernel(&self, program: Program) -> Kernel {
        let store = self.0.path().join("store");
        let session = Session::open(Config::new().with_job("images").unwrap().with_dir(&store));
        Kernel::new(&session, &nvrtc().with_cache(store.join("cubins")), program).unwrap()
    }

    /// The exit status and the output, without what depends on the machine or on NVRTC's release.
    fn shapewise(&self, arguments: &str, variables: &[(&str, &str)]) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shapewise"));
        command.args(arguments.split(' ')).current_dir(&self.0).env_clear();
        command.env("SHAPEWISE_DIR", "store").env("SHAPEWISE_NVRTC", nvrtc().path());
        let done = command.envs(variables.iter().copied()).output().unwrap();
        let text = String::from_utf8([done.stdout, done.stderr].concat()).unwrap();
        let text = text.replace(self.0.path().canonicalize().unwrap().to_str().unwrap(), ".");
        let counts = regex::Regex::new(r"(sm_\d+ +)\d+ +").unwrap();
        format!("{}\n{}", done.status, counts.replace_all(&text, "${1}N             "))
    }
}

#[test]
fn the_job_finds_what_was_compiled_ahead() {
    let project = Project::new();
    let command = "compile transpose.cu --job images --target sm_80,sm_90 --target sm_100,sm_90";
    insta::assert_snapshot!(project.shapewise(command, &[]), @r"
    exit status: 0
    KERNEL     TARGET  INSTRUCTIONS  CUBIN     ASSUMES
    transpose  sm_80   N             compiled  batch=0..2^31 height=224 width=224
    transpose  sm_90   N             compiled  batch=0..2^31 height=224 width=224
    transpose  sm_100  N             compiled  batch=0..2^31 height=224 width=224
    ");
    let command = "compile transpose.cu --job images --target sm_90 --generic -o out";
    insta::assert_snapshot!(project.shapewise(command, &[]), @r"
    exit status: 0
    KERNEL     TARGET  INSTRUCTIONS  CUBIN     ASSUMES
    transpose  sm_90   N             cached    batch=0..2^31 height=224 width=224
    transpose  sm_90   N             compiled  generic
    ");
    let kernel = project.kernel(WORKLOADS[0].program());
    let variant = kernel.variant(&target("sm_90"), &[5, 224, 224]).unwrap();
    let exported = fs::read(project.0.path().join("out/transpose.sm_90.planned.cubin")).unwrap();
    assert!(variant.cubin().was_cached() && variant.cubin().bytes() == exported);
}

#[test]
fn a_template_is_found_by_its_traffic_and_takes_the_jobs_options() {
    let project = Project::new();
    let source = "template <class T> __global__ void fill(T* x, int n) { x[n] = VALUE; }";
    project.write("fill.cu", source);
    let program =
        Program::new(source, "fill<float>").with_option("-lineinfo").with_define("VALUE", 3);
    project.kernel(program.clone()).specializer().record(&[9]);
    let command = "compile --job images --target sm_90 fill.cu -DVALUE=3 --option -lineinfo --json";
    let output = project.shapewise(command, &[]);
    let json: serde_json::Value = serde_json::from_str(output.split_once('\n').unwrap().1).unwrap();
    assert_eq!(json["variants"][0]["kernel"], "fill<float>");
    assert_eq!(json["variants"][0]["assumptions"], "n=9");
    assert!(project.kernel(program).variant(&target("sm_90"), &[9]).unwrap().cubin().was_cached());
}

#[test]
fn launches_and_their_metrics_show_in_plan_and_report() {
    let (project, matmul) = (Project::new(), &WORKLOADS[2]);
    let (kernel, shape) = (project.kernel(matmul.program()), [1000, 50, 10]);
    let metadata = || matmul.metadata(&shape);
    let launch = Launch::new([1; 3], [1; 3]).with_metadata(&metadata);
    kernel.rehearse(&target("sm_90"), &launch, &matmul.arguments(&[], &shape)).unwrap();
    drop(kernel);
    for command in ["plan --job images", "report --job images"] {
        let output = project.shapewise(command, &[]);
        for word in ["transpose", "matmul", "flops", "bytes"] {
            assert!(output.contains(word), "{command} lacks {word}:\n{output}");
        }
    }
}

#[test]
fn bad_input_is_named() {
    let project = Project::new();
    project.write("broken.cu", "__global__ void k(int n) {\n  missing(n);\n}");
    project.write("empty.cu", "");
    let cases = [
        "compile broken.cu --target sm_90 --job images",
        "compile empty.cu --target sm_90",
        "compile absent.cu --target sm_90",
        "compile transpose.cu --target sm_90 --kernel other",
        "compile transpose.cu --target h100",
        "compile transpose.cu --target sm_90 --dir empty.cu",
    ];
    let mut outputs =
        cases.map(|case| format!("$ {case}\n{}", project.shapewise(case, &[]))).to_vec();
    outputs.push(project.shapewise(cases[0], &[("SHAPEWISE_NVRTC", "nowhere")]));
    insta::assert_snapshot!(outputs.join("\n"));
    let for_amd = project.shapewise("compile transpose.cu --target sm_90,gfx942", &[]);
    assert!(for_amd.contains("error: target `gfx942`: NVRTC"), "{for_amd}");
    let unknown_job = project.shapewise("compile transpose.cu --target sm_90 --job other", &[]);
    assert!(unknown_job.contains("has no profile"), "{unknown_job}");
}

#[test]
fn help() {
    let help = Project::new().shapewise("compile --help", &[]);
    let own = help.split("\n\n").filter(|part| !part.starts_with("Which profile"));
    insta::assert_snapshot!(own.collect::<Vec<_>>().join("\n\n"));
}

/// A machine that lists an AMD or Intel GPU gets past these, to a target that NVRTC refuses.
#[cfg(target_os = "linux")]
#[test]
fn a_faulty_driver_is_an_error_and_not_a_panic() {
    let project = Project::new();
    let driver = |init: i32| {
        format!(
            "int cuInit() {{ return {init}; }}
             int cuDriverGetVersion(int* version) {{ *version = 11040; return 0; }}
             int cuGetErrorString(int code, const char** text) {{ *text = \"no device\"; return 0; }}"
        )
    };
    let cases = [
        ("int unrelated;".into(), "libcuda lacks cuInit"),
        (driver(100), "no device (CUDA error 100)"),
        (driver(0), "is for CUDA 11.4, and 12 is needed"),
    ];
    for (source, cause) in cases {
        project.write("driver.c", &source);
        let mut build = Command::new("cc");
        build.args(["-shared", "-fPIC", "driver.c", "-o", "libcuda.so"]).current_dir(&project.0);
        assert!(build.status().unwrap().success());
        let output = project.shapewise("compile transpose.cu", &[("LD_LIBRARY_PATH", ".")]);
        assert!(output.starts_with("exit status: 2"), "{output}");
        assert!(output.contains(cause) || output.contains("builds only for"), "{output}");
    }
}
