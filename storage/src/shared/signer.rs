//! HMAC-SHA-256 over a value and the key that it lies under, so that neither can be changed or swapped.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use stoker_config::Secret;

use crate::Digest;

pub struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(secret: &Secret) -> Self {
        Self(Hmac::new_from_slice(secret.reveal().as_bytes()).expect("HMAC takes a key of any length"))
    }

    fn mac(&self, key: &str, value: &[u8]) -> Hmac<Sha256> {
        // The value's hash has a fixed length, so no two pairs run together into the same message.
        self.0.clone().chain_update(blake3::hash(value).as_bytes()).chain_update(key)
    }

    pub fn tag(&self, key: &str, value: &[u8]) -> Digest {
        self.mac(key, value).finalize().into_bytes().into()
    }

    pub fn sign(&self, key: &str, value: &[u8]) -> Vec<u8> {
        [&self.tag(key, value), value].concat()
    }

    pub fn verify<'a>(&self, key: &str, signed: &'a [u8]) -> Option<&'a [u8]> {
        let (tag, value) = signed.split_at_checked(size_of::<Digest>())?;
        self.mac(key, value).verify_slice(tag).ok().map(|()| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_covers_the_secret_the_key_and_every_byte() {
        let signer = Signer::new(&Secret::new("one secret"));
        let signed = signer.sign("key", b"value");
        assert_eq!(signer.verify("key", &signed), Some(&b"value"[..]));
        assert_eq!(signer.verify("other key", &signed), None);
        assert_eq!(Signer::new(&Secret::new("another secret")).verify("key", &signed), None);
        for position in 0..signed.len() {
            let mut changed = signed.clone();
            changed[position] ^= 1;
            assert_eq!(signer.verify("key", &changed), None);
            assert_eq!(signer.verify("key", &signed[..position]), None);
        }
    }
}
