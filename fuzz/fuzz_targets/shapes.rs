//! The body of a `.shapes` file, behind a good header of each format so that the checksum stops nothing.
#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    _ = shapewise::Profile::from_bytes(file);
    let body = file.get(24..).unwrap_or_default();
    for format in [1_u32, 2] {
        let fields = [&format.to_le_bytes()[..], &(body.len() as u64).to_le_bytes()].concat();
        let checksum = crc32fast::hash(&[&fields, body].concat()).to_le_bytes();
        shapewise_fuzz::parse_and_use(&[b"\x89SHAPES\n", &fields[..], &checksum, body].concat());
    }
});
