//! PyTorch's pickle.
#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    shapewise_fuzz::parse_and_use(&[b"\x80\x04", file.get(2..).unwrap_or_default()].concat());
});
