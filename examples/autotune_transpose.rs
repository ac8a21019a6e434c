//! Tunes a blocked transpose for a job's shapes. Run it twice: the second run times nothing.
//!
//! ```text
//! SHAPEWISE_JOB=demo cargo run --release --example autotune_transpose
//! SHAPEWISE_JOB=demo cargo run --release --example autotune_transpose -- ahead
//! ```
//!
//! With `ahead` it runs no job, and tunes for the traffic that earlier runs stored.

use std::error::Error;

use shapewise::kernel::autotune::{CpuKernel, Element, Key, Output, Tuner};
use shapewise::{Config, Session};

/// A square matrix of bytes, transposed in place.
#[derive(Clone)]
struct Image {
    side: usize,
    pixels: Vec<u8>,
}

impl Image {
    fn seeded(side: usize) -> Self {
        Self { side, pixels: Element::U8.seeded(side * side, 1) }
    }

    fn key(&self) -> Key {
        Key::new().with_size("side", self.side as i64)
    }

    fn transpose(&mut self, tile: usize) {
        let side = self.side;
        for top in (0..side).step_by(tile) {
            for left in (top..side).step_by(tile) {
                for row in top..side.min(top + tile) {
                    for column in left.max(row + 1)..side.min(left + tile) {
                        self.pixels.swap(row * side + column, column * side + row);
                    }
                }
            }
        }
    }

    fn kernel(&self) -> CpuKernel<'_, usize, Self, ()> {
        CpuKernel::new(self, self.pixels.len(), |tile, image| image.transpose(*tile))
            .with_output(|image, ()| Output::new().with("pixels", Element::U8, &image.pixels[..]))
            .with_reference(|image| image.transpose(image.side))
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let session = Session::open(Config::from_env()?);
    let source = include_str!("autotune_transpose.rs");
    let tuner = Tuner::new(&session, "transpose", source, vec![4, 8, 16, 32, 64, 128])?;

    if std::env::args().any(|word| word == "ahead") {
        for key in tuner.planned() {
            for (_, side) in key.sizes() {
                let image = Image::seeded(side.try_into()?);
                tuner.tune_ahead(&image.key(), &mut image.kernel())?;
            }
        }
    } else {
        for step in 0..200 {
            let mut image = Image::seeded(if step % 2 == 0 { 384 } else { 100 + 4 * step });
            let tile = *tuner.choose(&image.key(), &mut image.kernel())?;
            image.transpose(tile);
        }
    }
    tuner.sweeps().iter().for_each(|sweep| println!("{sweep}"));
    println!("{} sweeps", tuner.sweeps().len());
    Ok(())
}
