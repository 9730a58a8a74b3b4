//! The frame around every record: what it is, its format, its length and a checksum.

use std::io::{self, Read};

use bincode::config::{Config, standard};
use bincode::{Decode, Encode};

use crate::Digest;

/// Changes when an older release could misread a record.
pub const FORMAT: u16 = 1;
pub const LARGEST_RECORD: usize = 256 << 20;

const MAGIC: &[u8; 8] = b"\x89stoker\n";
/// The magic, the format, the kind and the payload's length.
const PREFIX: usize = 16;
pub const HEADER: usize = PREFIX + size_of::<Digest>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Plan = 1,
    Library = 2,
    Kernel = 3,
    Bundle = 4,
    Tunings = 5,
}

/// Why some bytes are not the record that was expected.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("it was not written by stoker, or its first bytes are damaged")]
    Foreign,
    #[error("it has format {0}, and this release reads format {FORMAT}")]
    Format(u16),
    #[error("it is cut short")]
    Truncated,
    #[error("it holds a record of more than {} MiB, which is the limit", LARGEST_RECORD >> 20)]
    TooLarge,
    #[error("its checksum does not match")]
    Checksum,
    #[error("it holds another record than it should")]
    Misplaced,
    #[error("its contents cannot be decoded: {0}")]
    Undecodable(String),
}

pub trait Record: Encode + Decode<()> {
    const KIND: Kind;
}

fn limited() -> impl Config {
    // The limit counts decoded sizes, which exceed the encoded ones.
    standard().with_limit::<{ 4 * LARGEST_RECORD }>()
}

pub fn encode(value: &impl Encode) -> Vec<u8> {
    bincode::encode_to_vec(value, standard()).expect("a vector takes any bytes")
}

pub fn decode<T: Decode<()>>(bytes: &[u8]) -> Result<T, Damage> {
    match bincode::decode_from_slice(bytes, limited()) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok(_) => Err(Damage::Undecodable("bytes are left over".to_owned())),
        Err(cause) => Err(Damage::Undecodable(cause.to_string())),
    }
}

/// A framed record whose checksum is known to be right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Envelope(Vec<u8>);

impl Envelope {
    pub fn seal<R: Record>(record: &R) -> Result<Self, Damage> {
        let payload = encode(record);
        if payload.len() > LARGEST_RECORD {
            return Err(Damage::TooLarge);
        }
        let length = (payload.len() as u32).to_le_bytes();
        let prefix = [&MAGIC[..], &FORMAT.to_le_bytes(), &(R::KIND as u16).to_le_bytes(), &length].concat();
        Ok(Self([&prefix[..], &checksum(&prefix, &payload), &payload].concat()))
    }

    pub fn check(bytes: Vec<u8>) -> Result<Self, Damage> {
        let length = payload_length(&bytes)?;
        let (header, payload) = bytes.split_at(HEADER);
        if payload.len() < length {
            return Err(Damage::Truncated);
        }
        if checksum(&header[..PREFIX], payload) != header[PREFIX..] {
            return Err(Damage::Checksum);
        }
        Ok(Self(bytes))
    }

    /// Reads one record and nothing past it.
    pub fn read(source: &mut impl Read) -> io::Result<Result<Self, Damage>> {
        let mut bytes = Vec::new();
        source.take(HEADER as u64).read_to_end(&mut bytes)?;
        if let Ok(length) = payload_length(&bytes) {
            bytes.reserve_exact(length);
            source.take(length as u64).read_to_end(&mut bytes)?;
        }
        Ok(Self::check(bytes))
    }

    /// The checksum, which is also the record's address.
    pub fn id(&self) -> Digest {
        self.0[PREFIX..HEADER].try_into().expect("the header ends in a digest")
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn open<R: Record>(&self) -> Result<R, Damage> {
        if self.0[10..12] != (R::KIND as u16).to_le_bytes() {
            return Err(Damage::Misplaced);
        }
        decode(&self.0[HEADER..])
    }
}

fn checksum(prefix: &[u8], payload: &[u8]) -> Digest {
    blake3::Hasher::new().update(prefix).update(payload).finalize().into()
}

fn payload_length(bytes: &[u8]) -> Result<usize, Damage> {
    if !bytes.starts_with(MAGIC) && !MAGIC.starts_with(bytes) {
        return Err(Damage::Foreign);
    }
    let header: &[u8; HEADER] = bytes.first_chunk().ok_or(Damage::Truncated)?;
    let format = u16::from_le_bytes([header[8], header[9]]);
    if format != FORMAT {
        return Err(Damage::Format(format));
    }
    let length = u32::from_le_bytes([header[12], header[13], header[14], header[15]]) as usize;
    if length > LARGEST_RECORD { Err(Damage::TooLarge) } else { Ok(length) }
}
