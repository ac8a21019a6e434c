//! Prints the nanoseconds that one observation takes when it changes nothing, building the entry
//! included. `side_by_side.py` runs it.

use std::hint::black_box;
use std::time::Instant;

use shapewise::{CodeId, Config, FrameStateSizeEntry, Session};

const ROUNDS: i64 = 2_000;

fn main() {
    let session = Session::open(Config::new());
    let mut compile = session.compile(&CodeId::new("model.forward"));
    let sources: Vec<String> = (0..50).map(|index| format!("{index:x<100}")).collect();
    let mut time_a_batch = || {
        let start = Instant::now();
        for round in 0..ROUNDS {
            for source in &sources {
                let sizes = black_box([4 + round % 2, 128, 768]);
                let seen = FrameStateSizeEntry::tensor(&sizes, &[128 * 768, 768, 1]);
                black_box(compile.observe(source, &seen));
            }
        }
        start.elapsed().as_nanos() as f64 / (ROUNDS as f64 * sources.len() as f64)
    };
    let mut times: Vec<f64> = (0..21).map(|_| time_a_batch()).collect();
    times.sort_by(f64::total_cmp);
    println!("{:.0}", times[times.len() / 2]);
}
