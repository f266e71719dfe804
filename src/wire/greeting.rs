//! The exchange of greetings that follows a handshake, and its authentication.
//!
//! A proof covers the handshake's bytes as they were received, with any fields that this release
//! does not know. So nobody on the way can take out what either end has offered.

use std::net::SocketAddr;
use std::sync::Arc;

use super::cipher::{Ciphers, Suite};
use super::noise::{self, Encryption, Initiator, NoiseMessage};
use super::record::{Goodbye, Greeting, RailEnd, Record};
use super::{Key, Mac};

/// How much of the request and of the reply is covered: all that RDMA's request can hold.
const COVERED: usize = 56;
/// The most ends in a greeting. With so many it still fits a reply.
pub const MAX_ENDS: usize = 16;

/// The feature of an end whose CPU is fit for AES-GCM.
const HAS_AES: u32 = 1;

/// Whom a greeting must come from, if it comes from an endpoint that a peer has only vouched for.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    /// That peer's node.
    pub node: u128,
    /// The endpoint that it is known by. If it has restarted as another node, it still has that.
    pub endpoint: SocketAddr,
}

/// What one end needs in order to greet, and to check the other's greeting.
#[derive(Clone, Debug)]
pub struct Introduction {
    ours: Greeting,
    ends: Arc<[RailEnd]>,
    expected: Option<Expected>,
    /// The one that the handshake has proved.
    key: Option<Key>,
    request: [u8; COVERED],
    reply: [u8; COVERED],
    /// The proof of the sender's greeting, once that is known. The receiver's proof covers it.
    first_proof: Option<Mac>,
    encryption: Encryption,
    /// Our message of the Noise handshake, once that is made.
    noise: Option<NoiseMessage>,
    /// Theirs, and the cipher that follows from both greetings, if the connection is to be encrypted.
    agreed: Option<(NoiseMessage, Suite)>,
}

/// What the other end has said in a greeting that holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Greeted {
    /// Who it is.
    pub greeting: Greeting,
    /// Its rails.
    pub ends: Vec<RailEnd>,
    /// From a receiver that needs credits: the first of them.
    pub credit: Option<u16>,
    /// Whether all that follows is encrypted.
    pub is_encrypted: bool,
}

fn padded(bytes: &[u8]) -> [u8; COVERED] {
    std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
}

impl Introduction {
    /// For a connection that was opened with this request and this reply.
    pub fn new(ours: Greeting, key: Option<Key>, request: &[u8], reply: &[u8]) -> Self {
        let (request, reply) = (padded(request), padded(reply));
        Self {
            ours,
            ends: Arc::default(),
            expected: None,
            key,
            request,
            reply,
            first_proof: None,
            encryption: Encryption::Off,
            noise: None,
            agreed: None,
        }
    }

    /// The same for a link with these rails, which may have someone in mind.
    #[must_use]
    pub fn with_rails(self, ends: Arc<[RailEnd]>, expected: Option<Expected>) -> Self {
        Self { ends, expected, ..self }
    }

    /// The same for a link that may or must encrypt.
    #[must_use]
    pub fn with_encryption(mut self, encryption: Encryption) -> Self {
        if encryption != Encryption::Off && Suite::has_aes() {
            self.ours.features |= HAS_AES;
        }
        Self { encryption, ..self }
    }

    /// The key to encrypt with, if it would.
    fn secret(&self) -> Option<&Key> {
        self.key.as_ref().filter(|_| self.encryption != Encryption::Off)
    }

    fn prologue(&self) -> Vec<u8> {
        [self.request, self.reply].concat()
    }

    /// Has a sender's greeting offer encryption, if it would.
    pub(super) fn offer(&mut self) -> Option<Initiator> {
        let (initiator, message) = Initiator::new(self.secret()?, &self.prologue())?;
        self.noise = Some(message);
        Some(initiator)
    }

    /// Has a receiver's greeting take up any offer in the one that it has checked.
    pub(super) fn answer(&mut self) -> Result<Option<Box<Ciphers>>, Goodbye> {
        let Some((key, (first, suite))) = self.secret().zip(self.agreed) else { return Ok(None) };
        let (ciphers, answer) =
            noise::respond(key, &self.prologue(), &first, suite).ok_or(Goodbye::Key)?;
        self.noise = Some(answer);
        Ok(Some(ciphers))
    }

    /// Takes any answer to a sender's offer, from the greeting that it has checked.
    pub(super) fn finish(&self, offer: Option<Initiator>) -> Result<Option<Box<Ciphers>>, Goodbye> {
        let Some((answer, suite)) = self.agreed else { return Ok(None) };
        offer.and_then(|it| it.finish(&answer, suite)).map(Some).ok_or(Goodbye::Key)
    }

    fn covered<'a>(&'a self, records: &'a [u8]) -> [&'a [u8]; 5] {
        match &self.first_proof {
            None => [b"greeting", &self.request, &self.reply, &[], records],
            Some(proof) => [b"response", &self.request, &self.reply, proof, records],
        }
    }

    /// Puts our greeting into `out`, which is empty. A receiver may give its first credits with it.
    pub(super) fn greet(&mut self, credit: Option<u16>, out: &mut Vec<u8>) {
        Record::Greeting(self.ours).emit(out);
        for &end in self.ends.iter().take(MAX_ENDS) {
            Record::End(end).emit(out);
        }
        if let Some(count) = credit {
            Record::Credit(count).emit(out);
        }
        if let Some(message) = self.noise {
            Record::Noise(message).emit(out);
        }
        if let Some(key) = self.key {
            let proof = key.sign(&self.covered(out));
            Record::Proof(proof).emit(out);
            self.first_proof.get_or_insert(proof);
        }
    }

    /// Checks the other end's greeting.
    pub(super) fn check(&mut self, records: &[u8]) -> Result<Greeted, Goodbye> {
        let mut rest = records;
        let theirs = match Record::take(&mut rest)? {
            Record::Greeting(theirs) => theirs,
            Record::Goodbye(goodbye) => return Err(goodbye),
            _ => return Err(Goodbye::Protocol),
        };
        let (mut ends, mut credit, mut noise, mut proved) = (Vec::new(), None, None, None);
        while proved.is_none() && !rest.is_empty() {
            let before = records.get(..records.len() - rest.len()).unwrap_or_default();
            match Record::take(&mut rest)? {
                Record::End(end) if ends.len() < MAX_ENDS => ends.push(end),
                Record::Credit(count) => credit = Some(count),
                Record::Noise(message) => noise = self.secret().and(Some(message)),
                Record::Proof(proof) => proved = Some((before, proof)),
                _ => {}
            }
        }
        if let Some(key) = self.key {
            let holds = |(signed, proof): &(&[u8], Mac)| key.verifies(&self.covered(signed), proof);
            let (_, proof) = proved.filter(holds).ok_or(Goodbye::Key)?;
            self.first_proof.get_or_insert(proof);
        }
        if theirs.mode != self.ours.mode {
            return Err(Goodbye::Mode);
        }
        if noise.is_none() && self.encryption == Encryption::On {
            return Err(Goodbye::Encryption);
        }
        let both_have_aes = self.ours.features & theirs.features & HAS_AES != 0;
        self.agreed =
            noise.zip(Some(if both_have_aes { Suite::AesGcm } else { Suite::ChaChaPoly }));
        let is_met = |Expected { node, endpoint }| {
            node == theirs.node || ends.iter().any(|end| end.endpoint == endpoint)
        };
        if !self.expected.is_none_or(is_met) {
            return Err(Goodbye::Identity);
        }
        Ok(Greeted { greeting: theirs, ends, credit, is_encrypted: noise.is_some() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(request: &[u8], reply: &[u8]) -> Introduction {
        Introduction::new(Greeting::new(1, 2), Some(Key::new(b"secret")), request, reply)
    }

    fn greeting(end: &mut Introduction, credit: Option<u16>) -> Vec<u8> {
        let mut records = Vec::new();
        end.greet(credit, &mut records);
        records
    }

    #[test]
    fn proofs_keep_their_values_however_the_handshake_was_padded() {
        let (mut sender, mut receiver) = (end(b"ask", &padded(b"yes")), end(b"ask\0\0", b"yes"));
        let first = greeting(&mut sender, None);
        assert_eq!(receiver.check(&first).map(|it| it.credit), Ok(None));
        let second = greeting(&mut receiver, Some(2));
        assert_eq!(sender.check(&second).map(|it| it.credit), Ok(Some(2)));
        let proofs = [first, second].map(|it| u128::from_be_bytes(*it.last_chunk().unwrap()));
        assert_eq!(
            proofs,
            [0x29fa_c2bc_14d6_6162_9cf7_02e2_c796_de18, 0xf623_cae0_ce5d_d967_a0c6_446c_9993_8f10]
        );
    }

    #[test]
    fn no_change_to_a_greeting_or_to_the_handshake_before_it_goes_unnoticed() {
        let first = greeting(&mut end(b"ask", b"yes"), None);
        for at in 0..first.len() {
            let mut changed = first.clone();
            changed[at] ^= 1;
            assert!(end(b"ask", b"yes").check(&changed).is_err(), "byte {at}");
            assert!(end(b"ask", b"yes").check(&first[..at]).is_err(), "cut at {at}");
        }
        // A field that this release does not know, in the last byte that a request can have.
        let mut longer = padded(b"ask");
        longer[COVERED - 1] = 1;
        assert_eq!(end(&longer, b"yes").check(&first), Err(Goodbye::Key));
        assert_eq!(end(b"ask", b"yes!").check(&first), Err(Goodbye::Key));

        let mut sender = end(b"ask", b"yes");
        let reflected = greeting(&mut sender, None);
        assert_eq!(sender.check(&reflected), Err(Goodbye::Key));
    }

    /// The cipher that two ends come to, as the sender sees it.
    fn agree(
        mut sender: Introduction,
        mut receiver: Introduction,
    ) -> Result<Option<Suite>, Goodbye> {
        let offer = sender.offer();
        receiver.check(&greeting(&mut sender, None))?;
        let theirs = receiver.answer()?;
        sender.check(&greeting(&mut receiver, None))?;
        let ours = sender.finish(offer)?;
        assert_eq!(ours.is_some(), theirs.is_some());
        for (mut ours, mut theirs) in ours.into_iter().zip(theirs) {
            assert!(theirs.opener.open(&mut ours.sealer.seal(&mut [])).is_ok());
        }
        Ok(sender.agreed.map(|(_, suite)| suite))
    }

    #[test]
    fn two_ends_encrypt_if_both_would_and_use_aes_if_both_have_it() {
        use Encryption::{Off, On, Prefer};
        let with = |encryption, features| {
            let mut end = end(b"ask", b"yes").with_encryption(encryption);
            end.ours.features = features;
            end
        };
        let (aes, chacha, refused) =
            (Ok(Some(Suite::AesGcm)), Ok(Some(Suite::ChaChaPoly)), Err(Goodbye::Encryption));
        for (one, other, outcome) in [
            (with(On, HAS_AES), with(Prefer, HAS_AES), aes),
            (with(Prefer, HAS_AES), with(Prefer, 0), chacha),
            (with(Prefer, HAS_AES), with(Off, 0), Ok(None)),
            (with(On, HAS_AES), with(Off, 0), refused),
            (
                Introduction { key: None, ..with(On, 0) },
                Introduction { key: None, ..with(On, 0) },
                refused,
            ),
        ] {
            assert_eq!([agree(one.clone(), other.clone()), agree(other, one)], [outcome; 2]);
        }
    }

    #[test]
    fn an_offer_to_encrypt_and_its_answer_cannot_be_taken_out() {
        let [mut sender, mut receiver] =
            [(); 2].map(|()| end(b"ask", b"yes").with_encryption(Encryption::Prefer));
        let without_noise = |mut records: &[u8]| {
            let mut rest = Vec::new();
            let all = std::iter::from_fn(|| Record::take(&mut records).ok());
            all.filter(|it| !matches!(it, Record::Noise(_))).for_each(|it| it.emit(&mut rest));
            rest
        };
        sender.offer();
        let first = greeting(&mut sender, None);
        assert_eq!(receiver.check(&without_noise(&first)), Err(Goodbye::Key));
        receiver.check(&first).unwrap();
        receiver.answer().unwrap();
        assert_eq!(sender.check(&without_noise(&greeting(&mut receiver, None))), Err(Goodbye::Key));
    }

    #[test]
    fn a_peer_in_another_mode_is_refused_and_one_with_more_features_is_not() {
        let ours = Greeting::new(1, 2);
        let outcomes =
            [Greeting { mode: 1, ..ours }, Greeting { features: !0, ..ours }].map(|it| {
                let records = greeting(&mut Introduction::new(it, None, b"", b""), None);
                Introduction::new(ours, None, b"", b"").check(&records).map(|it| it.credit)
            });
        assert_eq!(outcomes, [Err(Goodbye::Mode), Ok(None)]);
    }

    #[test]
    fn sixteen_ends_fit_a_reply_and_an_endpoint_that_was_vouched_for_must_be_that_of_its_peer() {
        let endpoint = |n| SocketAddr::from(([192, 0, 2, n], 4755));
        let one = |place| RailEnd {
            place,
            endpoint: endpoint(place),
            is_tcp: false,
            is_standby: false,
            is_up: true,
            speed: 1,
        };
        let ends: Arc<[_]> = (0..16).map(one).collect();
        let mut ours =
            end(b"", b"").with_rails(Arc::clone(&ends), None).with_encryption(Encryption::On);
        ours.offer().unwrap();
        let records = greeting(&mut ours, Some(2));
        assert!(records.len() <= crate::wire::MAX_REPLY);
        let outcomes = [(1, 99), (7, 15), (7, 99)].map(|(node, n)| {
            let expected = Some(Expected { node, endpoint: endpoint(n) });
            end(b"", b"").with_rails(Arc::default(), expected).check(&records).map(|it| it.ends)
        });
        assert_eq!(outcomes, [Ok(ends.to_vec()), Ok(ends.to_vec()), Err(Goodbye::Identity)]);
    }
}
