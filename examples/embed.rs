//! A toy JIT that embeds Shapewise. It serves one job twice, and compiles three times, then once.
//!
//! Run it with `cargo run --example embed`.

use shapewise::{CodeId, Config, Dynamism, FrameStateSizeEntry, Session};

/// Compiled code's guard: each size that was baked in, and `None` for a symbol.
type Guard = Vec<Option<i64>>;

struct Jit {
    session: Session,
    function: CodeId,
    compiled: Vec<Guard>,
}

impl Jit {
    fn call(&mut self, sizes: [i64; 2]) {
        let accepts = |guard: &Guard| {
            guard.iter().zip(sizes).all(|(baked, size)| baked.is_none_or(|b| b == size))
        };
        if self.compiled.iter().any(accepts) {
            return;
        }
        let mut compile = self.session.compile(&self.function);
        let decision = compile.observe("x", &FrameStateSizeEntry::tensor(&sizes, &[sizes[1], 1]));
        let baked = |dim: usize| (decision.size(dim) == Dynamism::Static).then_some(sizes[dim]);
        self.compiled.push(vec![baked(0), baked(1)]);
        println!("  compiled for {}", decision.entry());
        for change in decision.changes() {
            println!("    because {change}");
        }
        compile.succeeded();
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let config = Config::new().with_job("toy")?.with_dir(folder.path());
    let function = CodeId::new("toy.softmax").in_file("toy.dsl", b"softmax(x)", 1);
    for run in ["cold", "warm"] {
        println!("{run} run");
        let session = Session::open(config.clone());
        let mut jit = Jit { session, function: function.clone(), compiled: Vec::new() };
        for sizes in [[4, 16], [4, 24], [8, 24], [3, 40]] {
            jit.call(sizes);
        }
        jit.session.finish();
    }
    Ok(())
}
