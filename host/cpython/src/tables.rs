//! The packed exception table of a code object.

/// Exceptions raised from `start` up to `end` go to `target`. All three are byte offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExceptionRange {
    pub start: u32,
    pub end: u32,
    pub target: u32,
    pub depth: u32,
    /// Whether the handler also gets the offset of the instruction that raised.
    pub lasti: bool,
}

/// Numbers are written six bits to a byte, highest first. This bit says that more follow.
const MORE: u8 = 64;

pub fn read_exception_table(table: &[u8]) -> Vec<ExceptionRange> {
    let numbers: Vec<u32> = table
        .split_inclusive(|byte| byte & MORE == 0)
        .map(|bytes| bytes.iter().fold(0, |number, byte| number << 6 | u32::from(byte & 63)))
        .collect();
    let range = |entry: &[u32]| ExceptionRange {
        start: entry[0] * 2,
        end: (entry[0] + entry[1]) * 2,
        target: entry[2] * 2,
        depth: entry[3] >> 1,
        lasti: entry[3] & 1 != 0,
    };
    numbers.chunks_exact(4).map(range).collect()
}
