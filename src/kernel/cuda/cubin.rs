//! Compiled machine code.

use std::fmt;
use std::sync::Arc;

/// Since sm_70 an instruction is 16 bytes, with its opcode in the low 12 bits.
const INSTRUCTION_BYTES: usize = 16;
const NOP: u16 = 0x918;

/// The machine code of one kernel for one target. Cheap to clone.
#[derive(Clone)]
pub struct Cubin {
    pub(super) bytes: Arc<[u8]>,
    pub(super) symbol: Arc<str>,
    pub(super) log: Arc<str>,
    pub(super) was_cached: bool,
    pub(super) major: u32,
}

impl Cubin {
    /// The ELF image, as `cuModuleLoadData` and `cuobjdump` take it.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The kernel's name in the image, which is mangled unless it is `extern "C"`.
    pub fn symbol(&self) -> &str {
        &self.symbol
    }

    /// The compiler's warnings.
    pub fn log(&self) -> &str {
        &self.log
    }

    /// Whether it was read from the cache folder, and not compiled by this process.
    pub fn was_cached(&self) -> bool {
        self.was_cached
    }

    /// How many instructions the kernel has, without NOPs; unknown before sm_70. This is a size
    /// and not a time.
    pub fn instructions(&self) -> Option<usize> {
        let code = section(&self.bytes, &format!(".text.{}", self.symbol))?;
        let opcode = |word: &[u8]| u16::from_le_bytes([word[0], word[1]]) & 0xfff;
        let real = code.chunks_exact(INSTRUCTION_BYTES).filter(|word| opcode(word) != NOP);
        (self.major >= 7).then(|| real.count())
    }
}

/// A section of a little-endian 64-bit ELF image.
fn section<'a>(image: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let number = |bytes: &[u8], at: usize, width: usize| {
        let field = bytes.get(at..at + width)?;
        usize::try_from(field.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte))).ok()
    };
    let (table, stride) = (image.get(number(image, 0x28, 8)?..)?, number(image, 0x3a, 2)?);
    let header = |index: usize| table.get(index * stride..);
    let contents =
        |header: &[u8]| image.get(number(header, 0x18, 8)?..)?.get(..number(header, 0x20, 8)?);
    let names = contents(header(number(image, 0x3e, 2)?)?)?;
    (0..number(image, 0x3c, 2)?).find_map(|index| {
        let header = header(index)?;
        let own = names.get(number(header, 0, 4)?..)?.split(|&byte| byte == 0).next()?;
        if own == name.as_bytes() { contents(header) } else { None }
    })
}

impl fmt::Debug for Cubin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = out.debug_struct("Cubin");
        fields.field("symbol", &self.symbol).field("bytes", &self.bytes.len());
        fields.field("was_cached", &self.was_cached).finish_non_exhaustive()
    }
}
