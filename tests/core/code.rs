//! Stored code as the core sees it. `tests/python/test_blobs.py` has Redis and the commands.

use std::io::{self, Read, Write};
use std::path::Path;

use shapewise::{CodeId, CodeKey, CodeMiss, Session, Settings};

fn session(folder: &Path) -> Session {
    let lookup = |name: &str| match name {
        "SHAPEWISE_JOB" | "SHAPEWISE_CODE_KEY" => Some("job".into()),
        "SHAPEWISE_REUSE_CODE" => Some("1".into()),
        "SHAPEWISE_DIR" => Some(folder.into()),
        "SHAPEWISE_DIR_TIMEOUT" => Some("60s".into()),
        _ => None,
    };
    Session::open(Settings::read(&lookup).unwrap().config)
}

#[test]
fn the_most_general_code_comes_first_and_a_blob_serves_only_its_own_purpose_and_host() {
    let (folder, function) = (tempfile::tempdir().unwrap(), &CodeId::new("f"));
    let key = CodeKey { function, purpose: "frame", host: "here" };
    let writer = session(folder.path());
    let save = |slot: &'static str, generality| {
        writer.save_code(key, slot, generality, Box::new(slot.as_bytes())).unwrap()
    };
    let names = [save("static", 0), save("dynamic", 2), save("half", 1)];
    writer.finish();

    let reader = session(folder.path());
    assert_eq!(reader.find_code(key).unwrap(), [1, 2, 0].map(|at| names[at].clone()));
    assert_eq!(reader.find_code(CodeKey { host: "there", ..key }), Err(CodeMiss::OtherHost));
    assert_eq!(reader.find_code(CodeKey { purpose: "other", ..key }), Err(CodeMiss::Nothing));
    let mut content = Vec::new();
    reader.load_code(key, &names[1], &mut content).unwrap();
    for (key, name, miss) in [
        (CodeKey { purpose: "other", ..key }, &*names[0], CodeMiss::Unauthentic),
        (CodeKey { host: "there", ..key }, &names[2], CodeMiss::Unauthentic),
        (key, "../../key", CodeMiss::Gone),
    ] {
        assert_eq!(reader.load_code(key, name, &mut content), Err(miss));
    }
    assert_eq!(content, b"dynamic");
    assert_eq!(reader.take_warnings().len(), 1);
}

/// One block of noise, over and over. It is too long for the compressor to see that.
struct Noise(Vec<u8>, usize);

impl Noise {
    fn new() -> Self {
        let mut random = fastrand::Rng::with_seed(0);
        Self((0..1_000_003).map(|_| random.u8(..)).collect(), 0)
    }

    fn next(&mut self, most: usize) -> &[u8] {
        let start = self.1 % self.0.len();
        let count = most.min(self.0.len() - start);
        self.1 += count;
        &self.0[start..start + count]
    }
}

impl Read for Noise {
    fn read(&mut self, mut buffer: &mut [u8]) -> io::Result<usize> {
        buffer.write(self.next(buffer.len()))
    }
}

/// Checks that it is given what it would read.
impl Write for Noise {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let expected = self.next(bytes.len());
        assert!(bytes.starts_with(expected));
        Ok(expected.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_blob_of_a_gigabyte_takes_little_memory() {
    const SIZE: usize = 1_000_000_000;
    const NAME: &str = "code::a_blob_of_a_gigabyte_takes_little_memory";
    if std::env::var_os("IS_ALONE").is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        let done = alone.args(["--exact", NAME]).env("IS_ALONE", "1").output().unwrap();
        let output = String::from_utf8_lossy(&done.stdout);
        return assert!(output.contains("1 passed"), "{output}");
    }
    let (folder, function) = (tempfile::tempdir().unwrap(), &CodeId::new("f"));
    let (key, writer) = (CodeKey { function, purpose: "", host: "" }, session(folder.path()));
    let name = writer.save_code(key, "", 0, Box::new(Noise::new().take(SIZE as u64))).unwrap();
    writer.finish();
    let mut checker = Noise::new();
    session(folder.path()).load_code(key, &name, &mut checker).unwrap();
    assert_eq!(checker.1, SIZE);

    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let kilobytes: usize = peak.trim_end_matches("kB").trim().parse().unwrap();
    assert!(kilobytes < 100_000, "{peak}");
}
