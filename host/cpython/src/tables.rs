//! The packed exception and line tables of a code object.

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
const ENTRY_START: u8 = 128;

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

pub fn write_exception_table(ranges: impl IntoIterator<Item = ExceptionRange>) -> Vec<u8> {
    let mut table = Vec::new();
    for range in ranges {
        let entry = table.len();
        let depth = range.depth << 1 | u32::from(range.lasti);
        for number in [range.start / 2, (range.end - range.start) / 2, range.target / 2, depth] {
            let higher = (1..=number.max(1).ilog2() / 6).rev();
            table.extend(higher.map(|digit| (number >> (6 * digit)) as u8 & 63 | MORE));
            table.push(number as u8 & 63);
        }
        table[entry] |= ENTRY_START;
    }
    table
}

/// Entries of a line table that put this many bytes of code on the code's first line, with no columns.
pub fn first_line_entries(bytes: usize) -> Vec<u8> {
    const NO_COLUMNS: u8 = 13;
    const MAX_UNITS: usize = 8;
    let units = bytes / 2;
    let lengths = (0..units).step_by(MAX_UNITS).map(|start| MAX_UNITS.min(units - start) as u8);
    lengths.flat_map(|length| [ENTRY_START | NO_COLUMNS << 3 | (length - 1), 0]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exception_tables_survive_writing_and_reading() {
        let range =
            |start, depth| ExceptionRange { start, end: start + 130, target: start * 64, depth, lasti: depth == 3 };
        let ranges = [range(0, 0), range(126, 3), range(128, 40), range(8192, 1)];
        assert_eq!(read_exception_table(&write_exception_table(ranges)), ranges);
    }
}
