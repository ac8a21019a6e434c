//! Times the planned variant of each example kernel against the generic one. `scripts/gpu` runs it.

#[path = "kernels/workloads.rs"]
mod workloads;

use std::time::Duration;

use shapewise::kernel::KernelError;
use shapewise::kernel::cuda::{Compiler, Device, Kernel};
use shapewise::{Config, Session};
use workloads::{BATCHES, Failure, WORKLOADS, Workload};

/// Large enough that the GPU, and not the launching, takes the time.
const TIMED_BATCH: usize = 256;
const ROUNDS: usize = 21;
const LAUNCHES_IN_A_ROUND: u32 = 50;

fn main() -> Result<(), Failure> {
    let gpu = match Device::open(0) {
        Err(error @ KernelError::Unavailable { .. }) => {
            println!("SKIPPED: the timing needs a GPU ({error})");
            return Ok(());
        }
        opened => opened?,
    };
    let compiler = Compiler::find()?.without_cache();
    println!("{}, {}, NVRTC {}", gpu.name()?, gpu.target(), compiler.version());
    for workload in &WORKLOADS {
        let [generic, planned] = medians(workload, &compiler, &gpu)?;
        let speedup = generic.as_secs_f64() / planned.as_secs_f64();
        println!("{:9} generic {generic:.1?}, planned {planned:.1?}: {speedup:.2}x", workload.name);
    }
    Ok(())
}

fn medians(workload: &Workload, nvrtc: &Compiler, gpu: &Device) -> Result<[Duration; 2], Failure> {
    let session = Session::open(Config::new());
    let generic = Kernel::new(&session, nvrtc, workload.program())?;
    for shape in BATCHES.map(workload.shape) {
        workload.run(&generic, gpu, &shape)?;
    }
    let planned = Kernel::new(&session, nvrtc, workload.program())?;
    workload.run(&planned, gpu, &(workload.shape)(BATCHES[0]))?;

    let shape = (workload.shape)(TIMED_BATCH);
    let buffers = (workload.lengths)(&shape).into_iter().map(|length| gpu.zeros(length));
    let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
    let launch = (workload.launch)(&shape).unrecorded();
    let arguments = workload.arguments(&buffers, &shape);
    let mut times = [Vec::new(), Vec::new()];
    // Taking turns spreads any drift of the clocks over both.
    for _ in 0..ROUNDS {
        for (kernel, times) in [&generic, &planned].into_iter().zip(&mut times) {
            // SAFETY: the buffers have the lengths that the kernel reads and writes for this shape.
            let once = |_| unsafe { kernel.launch(gpu, &launch, &arguments) }.map(drop);
            let round = gpu.time(|| (0..LAUNCHES_IN_A_ROUND).try_for_each(once))?;
            times.push(round / LAUNCHES_IN_A_ROUND);
        }
    }
    Ok(times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1))
}
