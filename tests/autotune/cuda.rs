use shapewise::kernel::autotune::cuda::{Argument, Block, TunedKernel};
use shapewise::kernel::autotune::{Compiled, Element, TuneError};
use shapewise::kernel::cuda::{Compiler, Device, Program};

use crate::scripted::{in_memory, options};

const SOURCE: &str = r#"
__global__ void scale(float* x, float by, int n) {
    static_assert(BLOCK_X % 32 == 0, "a block is whole warps");
    int at = blockIdx.x * BLOCK_X + threadIdx.x;
    if (at < n - SKIPPED) x[at] *= by;
}"#;

/// The second block does not compile, and the last is wrong.
fn kernel(key: &str) -> Result<TunedKernel, TuneError> {
    let block = |(threads, skipped)| Block::new([threads, 1, 1]).with_define("SKIPPED", skipped);
    let blocks = [(64, 0), (100, 0), (256, 0), (512, 1)].map(block).to_vec();
    let (compiler, program) =
        (Compiler::find().unwrap().without_cache(), Program::new(SOURCE, "scale"));
    TunedKernel::new(&in_memory(), &compiler, &program, blocks, &[key], options().with_workers(4))
}

#[test]
fn blocks_compile_in_parallel_with_no_gpu_and_an_invalid_one_fails_alone() {
    let compiled = kernel("n").unwrap().compile_all(&"sm_90".parse().unwrap(), &[1000]).unwrap();
    use Compiled::{Binary, Failed};
    let [Binary(small), Failed(cause), Binary(large), Binary(_)] = &compiled[..] else {
        panic!("{compiled:?}");
    };
    assert!(small.starts_with(b"\x7fELF") && small != large);
    assert!(cause.contains("a block is whole warps"), "{cause}");
}

#[test]
fn bad_keys_and_arguments_are_named() {
    assert_eq!(
        kernel("by").unwrap_err().to_string(),
        "key: `by` is not an integer parameter of scale"
    );
    let error = kernel("n").unwrap().compile_all(&"sm_90".parse().unwrap(), &[]).unwrap_err();
    assert_eq!(error.to_string(), "arguments: the kernel takes 1 integers, and was given 0");
}

#[test]
#[ignore = "needs a GPU"]
fn a_tuned_launch_changes_its_buffer_once() {
    let (device, kernel) = (Device::open(0).unwrap(), kernel("n").unwrap());
    let x = device.upload(&[1.5_f32; 1000]).unwrap();
    let expected = || Ok(vec![3.0; 1000]);
    let arguments = [
        Argument::output_with_reference(&x, Element::F32, &expected),
        Argument::other(2.0_f32),
        Argument::integer(1000),
    ];
    let grid = |block: &Block| [1000_u32.div_ceil(block.threads()[0]), 1, 1];
    // SAFETY: the kernel stays within the first `n` elements.
    unsafe { kernel.launch(&device, grid, &arguments) }.unwrap();
    assert_eq!(x.download().unwrap(), [3.0; 1000]);
    let trials = kernel.tuner().sweeps().remove(0).trials;
    let timed: Vec<_> = trials.iter().map(|(.., outcome)| outcome.timing().is_some()).collect();
    assert_eq!(timed, [true, false, true, false]);
}
