//! One direction of an encrypted connection: each message is sealed in place, by one AEAD operation.
//!
//! ```text
//! │ ciphertext │ authenticator (16) │ number (4) │ packets (2) │ zero │ 0x80 │
//! ```
//!
//! The nonce is the count of the earlier messages. So a message passes authentication only at its
//! own position on its own connection.
//!
//! The last eight bytes are authenticated but not encrypted. The number lets a sender decrypt its
//! own message in order to retransmit it. The packet count lets either end count the packets of a
//! lost message without the key.

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, Tag, UnboundKey};
use zeroize::Zeroizing;

use super::message::{SEAL, SEALED, count_frames};
use crate::packet::Malformed;

/// How many messages one key seals, which comes to at most 4 GiB. AES-GCM is safe for about 90
/// times as much. A lane keeps fewer messages than this, so its unacknowledged messages need only the
/// last two keys.
const MESSAGES_PER_KEY: u64 = 1 << 16;

/// Which AEAD a connection uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Suite {
    AesGcm,
    ChaChaPoly,
}

impl Suite {
    /// Whether this CPU has instructions for AES-GCM. Without them, AES-GCM is slow and prone to
    /// timing attacks.
    pub(super) fn has_aes() -> bool {
        #[cfg(target_arch = "x86_64")]
        return is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq");
        #[cfg(target_arch = "aarch64")]
        return std::arch::is_aarch64_feature_detected!("aes");
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        false
    }
}

/// One key of a chain. AWS-LC wipes the key when it is dropped.
struct Secret {
    suite: Suite,
    key: LessSafeKey,
    /// The secret from which all later keys are derived.
    successor: Zeroizing<[u8; 32]>,
}

impl Secret {
    fn new(suite: Suite, secret: &[u8; 32]) -> Option<Self> {
        let derive = |context| Zeroizing::new(blake3::derive_key(context, secret));
        let algorithm = match suite {
            Suite::AesGcm => &aead::AES_256_GCM,
            Suite::ChaChaPoly => &aead::CHACHA20_POLY1305,
        };
        let key = UnboundKey::new(algorithm, &*derive("ibtun protocol 3 message key")).ok()?;
        let successor = derive("ibtun protocol 3 next secret");
        Some(Self { suite, key: LessSafeKey::new(key), successor })
    }

    fn seal(&self, number: u64, clear: &[u8], text: &mut [u8]) -> Option<Tag> {
        self.key.seal_in_place_separate_tag(nonce(number), Aad::from(clear), text).ok()
    }

    fn open<'a>(&self, number: u64, body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let (sealed, clear) = body.split_last_chunk_mut::<8>()?;
        self.key.open_in_place(nonce(number), Aad::from(clear), sealed).ok()
    }

    /// Derives the next key. The derivation is one-way, so the old key cannot be recovered.
    #[cold]
    fn next(&self) -> Option<Self> {
        Self::new(self.suite, &self.successor)
    }
}

fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&number.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

/// Encrypts one direction of a connection. It cannot be cloned, and each message advances its
/// counter, so no nonce is used twice.
pub struct Sealer {
    /// `None` if the next key could not be derived.
    key: Option<Secret>,
    last_key: Option<Secret>,
    next: u64,
}

impl Sealer {
    pub(super) fn new(suite: Suite, secret: &[u8; 32]) -> Self {
        Self { key: Secret::new(suite, secret), last_key: None, next: 0 }
    }

    /// Encrypts `body` in place, and returns the seal to append to it.
    #[inline]
    pub fn seal(&mut self, body: &mut [u8]) -> [u8; SEAL] {
        let [.., n3, n2, n1, n0] = self.next.to_be_bytes();
        let [.., p1, p0] = count_frames(body).to_be_bytes();
        let clear = [n3, n2, n1, n0, p1, p0, 0, SEALED];
        let mut end = [0; SEAL];
        match self.key.as_ref().and_then(|key| key.seal(self.next, &clear, body)) {
            Some(authenticator) => end[..16].copy_from_slice(authenticator.as_ref()),
            // Never send plaintext. The receiver will fail to authenticate this, and end the
            // connection.
            None => body.fill(0),
        }
        end[16..].copy_from_slice(&clear);
        self.next += 1;
        if self.next.is_multiple_of(MESSAGES_PER_KEY) {
            let new = self.key.as_ref().and_then(Secret::next);
            self.last_key = std::mem::replace(&mut self.key, new);
        }
        end
    }

    /// Decrypts one of this sealer's own recent messages, so that it can be retransmitted on
    /// another connection.
    pub fn decrypt_own<'a>(&self, body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let low = u32::from_be_bytes(*body.last_chunk::<8>()?.first_chunk()?);
        let age = self.next.wrapping_sub(low.into()) & u64::from(u32::MAX);
        let number = self.next.checked_sub(age)?;
        let is_current = number / MESSAGES_PER_KEY == self.next / MESSAGES_PER_KEY;
        if is_current { &self.key } else { &self.last_key }.as_ref()?.open(number, body)
    }
}

/// Decrypts one direction of a connection.
pub struct Opener {
    /// `None` once a message has failed authentication.
    key: Option<Secret>,
    next: u64,
}

impl Opener {
    pub(super) fn new(suite: Suite, secret: &[u8; 32]) -> Self {
        Self { key: Secret::new(suite, secret), next: 0 }
    }

    /// Authenticates and decrypts the next message. After one failure, every later message fails
    /// too.
    #[inline]
    pub fn open<'a>(&mut self, body: &'a mut [u8]) -> Result<&'a mut [u8], Malformed> {
        let text = self.key.as_ref().and_then(|key| key.open(self.next, body));
        self.next += 1;
        if text.is_none() {
            self.key = None;
        } else if self.next.is_multiple_of(MESSAGES_PER_KEY) {
            self.key = self.key.as_ref().and_then(Secret::next);
        }
        text.ok_or(Malformed)
    }
}

/// The keys that one end has for both directions of an encrypted connection.
pub struct Ciphers {
    /// For the messages that it sends.
    pub sealer: Sealer,
    /// For the messages that it receives.
    pub opener: Opener,
}

impl std::fmt::Debug for Ciphers {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Ciphers")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUITES: [Suite; 2] = [Suite::AesGcm, Suite::ChaChaPoly];
    const TEXT: &[u8] = b"what nobody else may read";

    fn sealed(sealer: &mut Sealer) -> Vec<u8> {
        let mut body = TEXT.to_vec();
        let end = sealer.seal(&mut body);
        [&body[..], &end].concat()
    }

    /// Identifies the sealer's current key by what it makes of an empty message.
    fn fingerprint(sealer: &Sealer) -> Vec<u8> {
        sealer.key.as_ref().unwrap().seal(0, &[], &mut []).unwrap().as_ref().to_vec()
    }

    /// Which of these messages pass authentication, when they arrive in this order.
    fn authenticates(suite: Suite, messages: &[&[u8]]) -> Vec<bool> {
        let mut opener = Opener::new(suite, &[1; 32]);
        let open = |it: &&[u8]| opener.open(&mut it.to_vec()).is_ok_and(|text| text == TEXT);
        messages.iter().map(open).collect()
    }

    #[test]
    fn a_changed_cut_replayed_reordered_or_moved_message_fails_and_so_do_all_later_ones() {
        for suite in SUITES {
            let mut sealer = Sealer::new(suite, &[1; 32]);
            let [first, second] = [(); 2].map(|()| sealed(&mut sealer));
            assert_ne!(first[..TEXT.len()], second[..TEXT.len()]);
            assert_eq!(authenticates(suite, &[&first, &second]), [true; 2]);
            assert_eq!(authenticates(suite, &[&first, &first, &second]), [true, false, false]);
            assert_eq!(authenticates(suite, &[&second, &first, &second]), [false; 3]);
            let moved = sealed(&mut Sealer::new(suite, &[2; 32]));
            assert_eq!(authenticates(suite, &[&moved, &second]), [false; 2]);
            for at in 0..first.len() {
                let mut changed = first.clone();
                changed[at] ^= 1;
                assert_eq!(
                    [&changed, &first[..at]].map(|it| authenticates(suite, &[it])),
                    [[false]; 2]
                );
            }
        }
    }

    #[test]
    fn rekeying_loses_nothing_and_the_sender_can_still_decrypt_its_recent_messages() {
        for suite in SUITES {
            let (mut sealer, mut opener) =
                (Sealer::new(suite, &[1; 32]), Opener::new(suite, &[1; 32]));
            let first_key = fingerprint(&sealer);
            // Just before the number on the wire wraps.
            let start = (1 << 32) - 8192;
            (sealer.next, opener.next) = (start, start);
            let mut all: Vec<_> = (0..8200).map(|_| sealed(&mut sealer)).collect();
            assert_ne!(fingerprint(&sealer), first_key);
            for message in &mut all {
                assert_eq!(sealer.decrypt_own(&mut message.clone()).unwrap(), TEXT);
                assert_eq!(opener.open(message).unwrap(), TEXT);
            }
        }
    }
}
