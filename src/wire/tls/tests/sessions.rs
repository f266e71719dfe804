//! The handshake itself, and shared keys.

use rustls::sign::CertifiedKey;

use super::*;
use crate::wire::cipher::Suite;
use crate::wire::tls::config::Configs;
use crate::wire::tls::identity::SigningKey;
use crate::wire::{Ciphers, Key};

fn certified_key(number: u8) -> CertifiedKey {
    SigningKey::derive(&SharedKey::from_bytes([number; 32])).unwrap().certified().unwrap()
}

/// A session that accepts key 1, and presents `own`.
fn session(own: CertifiedKey, side: Side, has_aes: bool) -> TlsSession {
    let credentials = keyed(&[1]);
    let configs = Configs::for_cpu(own, credentials.verifier(), has_aes).unwrap();
    TlsSession::with_configs(&configs, credentials.verifier(), side, start()).unwrap()
}

fn seal(ciphers: &mut Ciphers) -> Vec<u8> {
    let mut body = b"a message".to_vec();
    let seal = ciphers.sealer.seal(&mut body);
    [&body[..], &seal].concat()
}

#[test]
fn data_passes_in_the_third_and_fourth_flights_and_no_ticket_follows() {
    let mut pair = Pair::new(&keyed(&[1]), &keyed(&[1]), start());
    // This is more than `rustls` buffers by default.
    let long = vec![7; 70_000];
    pair.sender.write(&long);
    pair.receiver.write(b"answer");
    assert_eq!(pair.deliver(Side::Receiver), Ok(Vec::new()));
    assert_eq!(pair.deliver(Side::Sender), Ok(Vec::new()));
    assert!(pair.sender.proof().is_some());
    assert!(pair.receiver.proof().is_none() && pair.receiver.ciphers().is_none());
    assert_eq!(pair.deliver(Side::Receiver), Ok(long));
    assert_eq!(pair.deliver(Side::Sender), Ok(b"answer".into()));

    let mut quiet = Pair::new(&keyed(&[1]), &keyed(&[1]), start()).complete().unwrap();
    assert_eq!(quiet.receiver.take_flight(), [0; 0]);
}

#[test]
fn each_direction_of_each_connection_has_its_own_key() {
    let ciphers = || {
        let pair = Pair::new(&keyed(&[1]), &keyed(&[1]), start()).complete().unwrap();
        [pair.sender.ciphers().unwrap(), pair.receiver.ciphers().unwrap()]
    };
    let ([mut sender, mut receiver], [mut other, _]) = (ciphers(), ciphers());
    let (mut message, mut reply) = (seal(&mut sender), seal(&mut receiver));
    assert_ne!(message, reply);
    assert_ne!(message, seal(&mut other));
    assert_eq!(receiver.opener.open(&mut message).unwrap(), b"a message");
    assert_eq!(sender.opener.open(&mut reply).unwrap(), b"a message");
}

#[test]
fn aes_is_used_only_if_both_ends_have_it() {
    for has_aes in [[true, true], [true, false], [false, true], [false, false]] {
        let sender = session(certified_key(1), Side::Sender, has_aes[0]);
        let receiver = session(certified_key(1), Side::Receiver, has_aes[1]);
        let pair = Pair { sender, receiver }.complete().unwrap();
        let suite = if has_aes == [true; 2] { Suite::AesGcm } else { Suite::ChaChaPoly };
        assert_eq!([pair.sender.suite(), pair.receiver.suite()], [Some(suite); 2]);
    }
}

#[test]
fn a_certificate_proves_nothing_without_its_private_key() {
    let mismatched = || CertifiedKey::new(certified_key(1).cert, certified_key(2).key);
    let cases = [
        (mismatched(), certified_key(1), Side::Receiver),
        (certified_key(1), mismatched(), Side::Sender),
    ];
    for (sender, receiver, judge) in cases {
        let sender = session(sender, Side::Sender, true);
        let receiver = session(receiver, Side::Receiver, true);
        let ended = Pair { sender, receiver }.complete().unwrap_err();
        assert_eq!(ended, Ended(judge, Goodbye::Handshake));
    }
}

#[test]
fn a_damaged_flight_ends_the_handshake() {
    let mut pair = Pair::new(&keyed(&[1]), &keyed(&[1]), start());
    pair.deliver(Side::Receiver).unwrap();
    let mut flight = pair.receiver.take_flight();
    *flight.last_mut().unwrap() ^= 1;
    assert_eq!(pair.sender.receive(&flight), Err(Goodbye::Handshake));
    assert_eq!(pair.receiver.receive(b"this is not TLS"), Err(Goodbye::Handshake));
    assert!(pair.sender.proof().is_none());
}

#[test]
fn a_link_presents_its_first_key_and_accepts_all_of_its_keys() {
    let second = Proof::Key(SharedKey::from_bytes([2; 32]));
    assert_eq!(verdict(&keyed(&[1, 2]), &keyed(&[2, 1]), start()), Ok(second));
    assert_eq!(verdict(&keyed(&[1]), &keyed(&[2, 1]), start()), Err(Refusal::Key));
}

#[test]
fn a_link_whose_first_line_is_none_sends_without_tls_but_answers_with_its_key() {
    let starting = keyed(&[0, 1]);
    assert_eq!(starting.own_proof(), Proof::None);
    assert!(Pair::new(&keyed(&[1, 0]), &starting, start()).complete().is_ok());
    assert!(starting.can_answer_tls() && !keyed(&[0]).can_answer_tls());
    assert_eq!(starting.check(&Proof::None, start()), Ok(()));
    assert_eq!(Credentials::default().check(&Proof::None, start()), Ok(()));
    assert_eq!(keyed(&[1]).check(&Proof::None, start()), Err(Refusal::Key));
}

#[test]
fn each_step_from_a_key_to_certificates_works_with_the_next() {
    let authority = Authority::new(start()).unwrap();
    let all = files(&authority.certificate_pem(), &issue(&authority, "a"));
    let only_ca = TlsFiles { cert: None, key: None, ..all.clone() };
    let with_key = |files| Credentials::new(keys(&[1]), files).unwrap();
    let steps = [keyed(&[1]), with_key(only_ca), with_key(all.clone()), load(all)];
    for pair in steps.windows(2) {
        assert_eq!(verdict(&pair[0], &pair[1], start()), Ok(pair[1].own_proof()));
        assert_eq!(verdict(&pair[1], &pair[0], start()), Ok(pair[0].own_proof()));
    }
    assert_eq!(fault(&steps[0], &steps[2], start()), Some(CertificateFault::UnknownAuthority));
    assert_eq!(fault(&steps[3], &steps[1], start()), Some(CertificateFault::Missing));
    let missing = Refusal::Certificate(CertificateFault::Missing);
    assert_eq!(steps[3].check(&Proof::None, start()), Err(missing));
    assert_eq!(verdict(&steps[2], &keyed(&[2]), start()), Err(Refusal::Key));
}

#[test]
fn a_shared_key_is_argon2id_of_the_hashed_secret() {
    let mut expected = [0; 32];
    let hashed = Key::new(b"a secret").to_bytes();
    // The defaults are Argon2id with 19 MiB and two passes.
    (argon2::Argon2::default())
        .hash_password_into(&hashed, b"ibtun protocol 3 shared key", &mut expected)
        .unwrap();
    let key = SharedKey::derive(b"a secret");
    assert_eq!(key.to_bytes(), expected);
    assert_ne!(key.discovery_key().to_bytes(), *key.signing_seed());
    assert_eq!(format!("{key:?}"), "SharedKey");
}
