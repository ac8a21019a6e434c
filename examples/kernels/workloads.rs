//! The kernels of this folder, each with a job's shapes, its grid and a reference on the CPU.

use shapewise::kernel::LaunchMetadata;
use shapewise::kernel::cuda::{Arg, Buffer, Device, Kernel, Launch, Program, Variant};

pub type Failure = Box<dyn std::error::Error>;

/// A kernel that takes its input buffers, its output buffer and its shape, in that order.
pub struct Workload {
    pub name: &'static str,
    source: &'static str,
    /// A shape for each batch size.
    pub shape: fn(usize) -> Vec<usize>,
    pub launch: fn(&[usize]) -> Launch<'static>,
    /// The lengths of the buffers.
    pub lengths: fn(&[usize]) -> Vec<usize>,
    flops: fn(&[usize]) -> usize,
    /// One element of the output.
    reference: fn(&[usize], &[Vec<f32>], usize) -> f32,
}

pub const BATCHES: [usize; 5] = [8, 3, 32, 17, 1];

pub const WORKLOADS: [Workload; 3] = [
    Workload {
        name: "transpose",
        source: include_str!("transpose.cu"),
        shape: |batch| vec![batch, 224, 224],
        launch: |shape| Launch::new([blocks(shape.iter().product(), 256), 1, 1], [256, 1, 1]),
        lengths: |shape| vec![shape.iter().product(); 2],
        flops: |_| 0,
        reference: |shape, inputs, at| {
            let (height, width) = (shape[1], shape[2]);
            let (matrix, column, row) = (at / (height * width), at / height % width, at % height);
            inputs[0][(matrix * height + row) * width + column]
        },
    },
    Workload {
        name: "softmax",
        source: include_str!("softmax.cu"),
        shape: |batch| vec![batch * 197, 128],
        launch: |shape| Launch::new([blocks(shape[0], 4), 1, 1], [128, 1, 1]),
        lengths: |shape| vec![shape[0] * shape[1]; 2],
        flops: |shape| 5 * shape[0] * shape[1],
        reference: |shape, inputs, at| {
            let row = &inputs[0][at - at % shape[1]..][..shape[1]];
            inputs[0][at].exp() / row.iter().map(|value| value.exp()).sum::<f32>()
        },
    },
    Workload {
        name: "matmul",
        source: include_str!("matmul.cu"),
        shape: |batch| vec![batch * 49, 256, 128],
        launch: |shape| Launch::new([blocks(shape[0], 16), blocks(shape[1], 16), 1], [16, 16, 1]),
        lengths: |shape| vec![shape[0] * shape[2], shape[2] * shape[1], shape[0] * shape[1]],
        flops: |shape| 2 * shape.iter().product::<usize>(),
        reference: |shape, inputs, at| {
            let (n, k) = (shape[1], shape[2]);
            (0..k).map(|step| inputs[0][at / n * k + step] * inputs[1][step * n + at % n]).sum()
        },
    },
];

fn blocks(items: usize, each: usize) -> u32 {
    u32::try_from(items.div_ceil(each)).expect("the shapes here are small")
}

impl Workload {
    pub fn program(&self) -> Program {
        Program::new(self.source, self.name)
    }

    pub fn metadata(&self, shape: &[usize]) -> LaunchMetadata {
        let bytes = size_of::<f32>() * (self.lengths)(shape).iter().sum::<usize>();
        let metadata = LaunchMetadata::new().with_metric("bytes", bytes as f64);
        metadata.with_metric("flops", (self.flops)(shape) as f64)
    }

    /// The arguments of a launch; with no buffers, those of a rehearsal.
    pub fn arguments<'a>(&self, buffers: &'a [Buffer<f32>], shape: &[usize]) -> Vec<Arg<'a>> {
        let pointer = |position| buffers.get(position).map_or(Arg::address(0), Arg::from);
        let pointers = (0..(self.lengths)(shape).len()).map(pointer);
        pointers.chain(shape.iter().copied().map(Arg::from)).collect()
    }

    /// Runs the kernel on seeded inputs, and fails unless the GPU and the CPU agree.
    pub fn run(&self, kernel: &Kernel, gpu: &Device, shape: &[usize]) -> Result<Variant, Failure> {
        let mut random = fastrand::Rng::with_seed(7);
        let filled = |length| (0..length).map(|_| random.f32() - 0.5).collect();
        let host: Vec<Vec<f32>> = (self.lengths)(shape).into_iter().map(filled).collect();
        let buffers =
            host.iter().map(|values| gpu.upload(values)).collect::<Result<Vec<_>, _>>()?;
        let metadata = || self.metadata(shape);
        let launch = (self.launch)(shape).with_metadata(&metadata).timed();
        // SAFETY: the buffers have the lengths that the kernel reads and writes for this shape.
        let variant = unsafe { kernel.launch(gpu, &launch, &self.arguments(&buffers, shape)) }?;
        for (at, found) in buffers[buffers.len() - 1].download()?.into_iter().enumerate() {
            let expected = (self.reference)(shape, &host, at);
            if found.is_nan() || (found - expected).abs() > 1e-4 {
                let name = self.name;
                return Err(format!("{name} {shape:?}: {found} at {at}, not {expected}").into());
            }
        }
        Ok(variant)
    }
}
