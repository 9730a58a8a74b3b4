//! What travels on the queue, and the limits within which it is read.

use bincode::de::read::{Reader, SliceReader};
use bincode::error::DecodeError;
use bincode::{Decode, Encode};

pub const LARGEST_JOB: usize = 16 << 20;
/// What a job may take up once decoded.
const LARGEST_DECODED: usize = 32 * LARGEST_JOB;
/// Expressions and loops nest, and decoding them recurses. This much stack is some thousands of levels, and leaves
/// room for whatever walks them later.
const DEEPEST_STACK: usize = 512 << 10;

#[derive(Encode, Decode)]
pub struct Job<Work> {
    pub work: Work,
    pub traceparent: Option<String>,
}

/// Fails once the decoder that reads from it has gone too deep.
struct Shallow<'a> {
    bytes: SliceReader<'a>,
    top: usize,
}

fn stack_address() -> usize {
    std::ptr::from_ref(&std::hint::black_box(0_u8)).addr()
}

impl Reader for Shallow<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> Result<(), DecodeError> {
        if self.top.abs_diff(stack_address()) > DEEPEST_STACK {
            return Err(DecodeError::Other("it is nested too deeply"));
        }
        self.bytes.read(bytes)
    }
}

/// `None` for bytes that are too many, too deeply nested or no such value.
pub fn decode<T: Decode<()>>(bytes: &[u8]) -> Option<T> {
    let reader = Shallow { bytes: SliceReader::new(bytes), top: stack_address() };
    let config = bincode::config::standard().with_limit::<LARGEST_DECODED>();
    (bytes.len() <= LARGEST_JOB).then(|| bincode::decode_from_reader(reader, config).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Decode)]
    struct Nest(#[expect(dead_code, reason = "only its depth matters")] Option<Box<Nest>>);

    #[test]
    fn depth_and_size_are_bounded() {
        let nested = |depth| [vec![1_u8; depth], vec![0]].concat();
        assert!(decode::<Nest>(&nested(100)).is_some());
        assert!(decode::<Nest>(&nested(1_000_000)).is_none());
        assert!(decode::<u8>(&vec![0; LARGEST_JOB + 1]).is_none());
    }
}
