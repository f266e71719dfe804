//! The Noise handshake within the greetings, which gives each direction of a connection a new key.

use serde::{Deserialize, Serialize};
use snow::{Builder, HandshakeState};
use zeroize::Zeroizing;

use super::Key;
use super::cipher::{Ciphers, Opener, Sealer, Suite};

const PROTOCOL: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";

/// An ephemeral public key, and the authenticator of an empty payload.
pub type NoiseMessage = [u8; 48];

/// The `encrypt` setting, from the weakest value to the strongest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encryption {
    /// Never.
    #[default]
    Off,
    /// With each peer that can.
    Prefer,
    /// With every peer. One that cannot is refused.
    On,
}

/// A handshake that waits for its answer.
pub(super) struct Initiator(Box<HandshakeState>);

impl Initiator {
    /// Also gives the first message. Both ends need the same `prologue`.
    pub(super) fn new(key: &Key, prologue: &[u8]) -> Option<(Self, NoiseMessage)> {
        let secret = shared_secret(key);
        let mut state = builder(PROTOCOL, &secret, prologue)?.build_initiator().ok()?;
        let message = write(&mut state)?;
        Some((Self(Box::new(state)), message))
    }

    pub(super) fn finish(mut self, answer: &NoiseMessage, suite: Suite) -> Option<Box<Ciphers>> {
        self.0.read_message(answer, &mut []).ok()?;
        Some(split(&mut self.0, suite))
    }
}

/// Takes the first message, and gives the answer.
pub(super) fn respond(
    key: &Key,
    prologue: &[u8],
    first: &NoiseMessage,
    suite: Suite,
) -> Option<(Box<Ciphers>, NoiseMessage)> {
    let secret = shared_secret(key);
    let mut state = builder(PROTOCOL, &secret, prologue)?.build_responder().ok()?;
    state.read_message(first, &mut []).ok()?;
    let answer = write(&mut state)?;
    Some((split(&mut state, suite), answer))
}

/// Another than the one that signs.
fn shared_secret(key: &Key) -> Zeroizing<[u8; 32]> {
    blake3::derive_key("ibtun 2026-12-29 noise secret", &key.to_bytes()).into()
}

fn builder<'a>(protocol: &str, secret: &'a [u8; 32], prologue: &'a [u8]) -> Option<Builder<'a>> {
    Builder::new(protocol.parse().ok()?).psk(0, secret).ok()?.prologue(prologue).ok()
}

fn write(state: &mut HandshakeState) -> Option<NoiseMessage> {
    let mut message = [0; _];
    state.write_message(&[], &mut message).ok().map(|_| message)
}

/// The library's own messages stop short of 64 KiB and are copied, so only its keys are used.
fn split(state: &mut HandshakeState, suite: Suite) -> Box<Ciphers> {
    let keys = Zeroizing::new(<[_; 2]>::from(state.dangerously_get_raw_split()));
    let [first, second] = &*keys;
    let (ours, theirs) = if state.is_initiator() { (first, second) } else { (second, first) };
    Box::new(Ciphers { sealer: Sealer::new(suite, ours), opener: Opener::new(suite, theirs) })
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn bytes(hex: &Value) -> Vec<u8> {
        let digits = hex.as_str().unwrap().as_bytes().chunks(2);
        digits.map(|it| u8::from_str_radix(str::from_utf8(it).unwrap(), 16).unwrap()).collect()
    }

    #[test]
    fn the_handshake_and_both_ciphers_match_the_published_vectors() {
        let file: Value = serde_json::from_str(include_str!("../../tests/noise.json")).unwrap();
        let aes = PROTOCOL.replace("ChaChaPoly", "AESGCM");
        for (name, suite) in [(PROTOCOL, Suite::ChaChaPoly), (&aes, Suite::AesGcm)] {
            let vector = &file[name];
            let secret = bytes(&vector["psk"]).try_into().unwrap();
            let [prologue, first, second] =
                ["prologue", "init_ephemeral", "resp_ephemeral"].map(|it| bytes(&vector[it]));
            let end = |ephemeral| {
                let builder = builder(name, &secret, &prologue).unwrap();
                builder.fixed_ephemeral_key_for_testing_only(ephemeral)
            };
            let mut ends =
                [end(&first).build_initiator(), end(&second).build_responder()].map(Result::unwrap);
            let message =
                |n: usize| ["payload", "ciphertext"].map(|it| bytes(&vector["messages"][n][it]));
            for n in 0..2 {
                let ([payload, expected], mut out) = (message(n), [0; 99]);
                let len = ends[n].write_message(&payload, &mut out).unwrap();
                assert_eq!(out[..len], expected);
                ends[1 - n].read_message(&expected, &mut out).unwrap();
            }
            let ends = ends.map(|mut it| split(&mut it, suite));
            for n in 2..6 {
                let [payload, expected] = message(n);
                assert_eq!(ends[n % 2].sealer.bare(n as u64 / 2 - 1, &payload), expected);
            }
        }
    }

    #[test]
    fn each_handshake_gives_new_keys_and_needs_the_secret_and_the_prologue() {
        let (key, suite) = (Key::new(b"secret"), Suite::ChaChaPoly);
        let (initiator, first) = Initiator::new(&key, b"a").unwrap();
        assert!(respond(&Key::new(b"other"), b"a", &first, suite).is_none());
        assert!(respond(&key, b"b", &first, suite).is_none());
        let [(mut theirs, answer), (replayed, _)] =
            [(); 2].map(|()| respond(&key, b"a", &first, suite).unwrap());
        let mut ours = initiator.finish(&answer, suite).unwrap();
        let [one, two, three] = [&ours, &theirs, &replayed].map(|it| it.sealer.bare(0, b""));
        assert!(one != two && two != three && one != three);
        assert!(theirs.opener.open(&mut ours.sealer.seal(&mut [])).is_ok());
        assert!(ours.opener.open(&mut theirs.sealer.seal(&mut [])).is_ok());
    }
}
