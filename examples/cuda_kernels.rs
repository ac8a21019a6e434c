//! A job with a transpose, a softmax and a matmul in CUDA C++. Its first run compiles them as
//! written, and its next for the shapes that the first had. Without a GPU the launches are only
//! rehearsed, for sm_90.
//!
//! ```text
//! export SHAPEWISE_JOB=cuda-example
//! cargo run --example cuda_kernels
//! cargo run --example cuda_kernels
//! shapewise compile examples/kernels/transpose.cu --target sm_80,sm_90,sm_100 --generic
//! shapewise report
//! ```

#[path = "kernels/workloads.rs"]
mod workloads;

use std::process::ExitCode;

use shapewise::kernel::cuda::{Compiler, Device, Kernel};
use shapewise::{Config, Session};
use workloads::{BATCHES, Failure, WORKLOADS};

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<(), Failure> {
    let session = Session::open(Config::from_env()?);
    let compiler = Compiler::find()?;
    let gpu = Device::open(0).inspect_err(|error| println!("Only rehearsing: {error}.")).ok();
    let assumed_target = "sm_90".parse()?;
    for workload in &WORKLOADS {
        let kernel = Kernel::new(&session, &compiler, workload.program())?;
        let mut shown = None;
        for shape in BATCHES.map(workload.shape) {
            let variant = match &gpu {
                Some(gpu) => workload.run(&kernel, gpu, &shape)?,
                None => {
                    let metadata = || workload.metadata(&shape);
                    let launch = (workload.launch)(&shape).with_metadata(&metadata);
                    kernel.rehearse(&assumed_target, &launch, &workload.arguments(&[], &shape))?
                }
            };
            let assumptions = variant.assumptions();
            if shown.replace(assumptions.clone()).as_ref() != Some(assumptions) {
                let count = variant.cubin().instructions().unwrap_or_default();
                println!("{:9} {count:4} instructions  {assumptions}", workload.name);
            }
        }
    }
    Ok(session.flush()?)
}
