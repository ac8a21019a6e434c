//! The JSON import, and PyTorch's Redis envelope.
#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| shapewise_fuzz::parse_and_use(file));
