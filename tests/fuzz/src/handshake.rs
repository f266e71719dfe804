//! The targets for a connection's handshake, its credentials and its encryption.
//!
//! Real flights and files contain random keys, so no corpus can hold them. An input therefore
//! either replaces the real bytes, or describes changes to them; see [`alter`].

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use ibtun::wire::{
    self, Acknowledgement, Authority, Credentials, Greeted, Greeting, Handshake, Hello, Opening,
    ReceiverProtocol, Record, Reply, SenderProtocol, SharedKey, Side, Tag, TlsFiles, Trailer,
    Welcome,
};

fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_hours(500_000)
}

static FILES: LazyLock<TlsFiles> = LazyLock::new(|| {
    let authority = Authority::new(now()).unwrap();
    let lifetime = Duration::from_hours(1);
    let issued = authority.issue("host", &[[10, 9, 0, 1].into()], now(), lifetime).unwrap();
    TlsFiles {
        ca: Some(authority.certificate_pem().into()),
        crl: Some(authority.revocation_list(&[vec![1]], now()).unwrap().into()),
        cert: Some(issued.cert_pem.as_bytes().into()),
        key: Some(issued.key_pem.as_bytes().into()),
    }
});

/// No credentials, a shared key, and a certificate.
static CREDENTIALS: LazyLock<[Credentials; 3]> = LazyLock::new(|| {
    [
        Credentials::default(),
        Credentials::from_keys(vec![Some(SharedKey::from_bytes([1; 32]))]),
        Credentials::new(Vec::new(), FILES.clone()).unwrap(),
    ]
});

/// Applies an input to some real bytes. If its first byte is even, the rest replaces them.
/// Otherwise each further three bytes are an offset and a value to store there, and two bytes that
/// are left over are a length to cut to.
fn alter(real: &mut Vec<u8>, input: &[u8]) {
    let Some((mode, rest)) = input.split_first() else { return };
    if mode % 2 == 0 || real.is_empty() {
        return rest.clone_into(real);
    }
    let len = real.len();
    let offset = |bytes| usize::from(u16::from_be_bytes(bytes)) % len;
    let (changes, left_over) = rest.as_chunks();
    for &[high, low, value] in changes {
        real[offset([high, low])] = value;
    }
    if let &[high, low] = left_over {
        real.truncate(offset([high, low]));
    }
}

/// One end of a handshake.
struct End {
    handshake: Handshake,
    greeting: Greeting,
    greeted: Option<Greeted>,
}

/// Runs a handshake until it completes or fails, and returns the sender and the receiver. Each
/// flight passes through `on_the_way` with its number.
fn shake_hands(
    credentials: &Credentials,
    mut on_the_way: impl FnMut(u8, &mut Vec<u8>),
) -> [End; 2] {
    let uses_tls = credentials.can_answer_tls();
    let request = Hello { uses_tls, encrypts: uses_tls, ..Hello::new(4755, 0, 1500, 0) }.emit();
    let welcome = Welcome { version: wire::VERSION, tag: Tag(1), mtu: 1500, encrypts: false };
    let reply = Reply(Ok(welcome)).emit();
    let [sender, receiver] = [1, 2].map(|host| ([192, 0, 2, host], 4755).into());
    let opening = Opening { request: &request, reply: &reply, sender, receiver };
    let mut ends = [(Side::Sender, 1), (Side::Receiver, 2)].map(|(side, node)| End {
        handshake: Handshake::new(side, credentials, &opening, now()).unwrap(),
        greeting: Greeting::new(node, 7),
        greeted: None,
    });
    let [mut from, mut to] = ends.each_mut();
    for number in 0..8 {
        let mut flight = from.handshake.next_flight(&from.greeting);
        assert!(flight.len() <= wire::MAX_FLIGHT);
        on_the_way(number, &mut flight);
        let Ok(greeted) = to.handshake.receive(&flight) else { break };
        to.greeted = greeted.or(to.greeted.take());
        if from.greeted.is_some() && to.greeted.is_some() {
            break;
        }
        std::mem::swap(&mut from, &mut to);
    }
    ends
}

/// No flight causes a panic at either end. Under TLS, an end that completes the handshake has the
/// other end's true greeting and proof.
///
/// The first byte chooses the credentials, and the second chooses the flight to alter.
pub fn flights(bytes: &[u8]) {
    let [kind, target, input @ ..] = bytes else { return };
    let credentials = &CREDENTIALS[usize::from(*kind) % CREDENTIALS.len()];
    let mut is_altered = false;
    let [sender, receiver] = shake_hands(credentials, |number, flight| {
        if number == target % 4 {
            let real = flight.clone();
            alter(flight, input);
            is_altered = *flight != real;
        }
    });
    for (end, other) in [(&sender, &receiver), (&receiver, &sender)] {
        let Some(greeted) = &end.greeted else {
            assert!(is_altered, "a handshake failed by itself");
            continue;
        };
        assert_eq!(greeted.proof, credentials.own_proof());
        assert_eq!(greeted.is_encrypted, credentials.can_answer_tls());
        if credentials.can_answer_tls() {
            assert_eq!(greeted.greeting, other.greeting);
        }
    }
}

/// Any files give either a one-line error, or credentials with which a handshake does not panic.
///
/// The first byte chooses the file to alter.
pub fn credentials(bytes: &[u8]) {
    let [target, input @ ..] = bytes else { return };
    let mut files = FILES.clone();
    let file = match target % 4 {
        0 => &mut files.ca,
        1 => &mut files.crl,
        2 => &mut files.cert,
        _ => &mut files.key,
    };
    alter(file.get_or_insert_default(), input);
    match Credentials::new(Vec::new(), files) {
        Ok(credentials) => {
            let [sender, _] = shake_hands(&credentials, |_, _| {});
            assert!(sender.greeted.is_none() || credentials.own_fault(now()).is_none());
        }
        Err(error) => assert!(!error.message.contains('\n'), "{}", error.message),
    }
}

fn let_reply(receiver: &mut ReceiverProtocol) {
    let trailer = Trailer { wants_reply: true, ..Trailer::default() };
    receiver.take_trailer(&mut &mut trailer.emit()[..]).unwrap();
}

/// A receiver that has sent its last flight.
fn open_receiver(ciphers: Option<Box<wire::Ciphers>>) -> ReceiverProtocol {
    let mut receiver = ReceiverProtocol::new();
    let_reply(&mut receiver);
    receiver.handle_records(&SenderProtocol::flight_message(b"a")[wire::RECORDS_FOLLOW.len()..]);
    receiver.open(b"b".into(), ciphers);
    receiver.reply(None, Acknowledgement::default(), &mut Vec::new());
    assert!(receiver.is_open());
    receiver
}

/// Records survive a round trip. Neither end panics on any records, during the handshake or after
/// it. No records open a connection, or make a flight that is too long.
pub fn records(bytes: &[u8]) {
    let mut rest = bytes;
    while let Ok(record) = Record::take(&mut rest) {
        let mut again = Vec::new();
        record.emit(&mut again);
        assert_eq!(Record::take(&mut &*again), Ok(record));
    }
    for mut receiver in [ReceiverProtocol::new(), open_receiver(None)] {
        let was_open = receiver.is_open();
        for _ in 0..2 {
            let_reply(&mut receiver);
            if let Some(flight) = receiver.handle_records(bytes) {
                assert!(!was_open && flight.len() <= wire::MAX_FLIGHT);
                receiver.answer(flight);
            }
            let mut reply = Vec::new();
            if receiver.has_reply(true) {
                receiver.reply(Some(1), Acknowledgement::default(), &mut reply);
                assert!((1..=wire::MAX_REPLY).contains(&reply.len()));
            }
            assert!(was_open || !receiver.is_open());
        }
        let _ = receiver.take_trailer(&mut &mut bytes.to_vec()[..]);
    }
    let mut sender = SenderProtocol::new();
    sender.open(None);
    let _ = sender.handle_reply(&mut bytes.to_vec());
}

/// A sender collects no more than the longest flight from any replies. Any flight that a receiver
/// cuts into replies is put together unchanged.
pub fn replies(bytes: &[u8]) {
    let mut sender = SenderProtocol::new();
    let reply = &bytes[..bytes.len().min(wire::MAX_REPLY)];
    for _ in 0..64 {
        sender.request(0);
        match sender.handle_handshake_reply(reply) {
            Ok(Some(flight)) => assert!(flight.len() <= wire::MAX_FLIGHT),
            Ok(None) => {}
            Err(_) => break,
        }
    }

    let flight: Vec<u8> = bytes.iter().cycle().take(bytes.len() * 100).copied().collect();
    if !(1..=wire::MAX_FLIGHT).contains(&flight.len()) {
        return;
    }
    let (mut sender, mut receiver) = (SenderProtocol::new(), ReceiverProtocol::new());
    let mut message = SenderProtocol::flight_message(b"a");
    loop {
        message.extend(sender.request(0).expect("a credit").emit());
        let mut body = &mut message[wire::RECORDS_FOLLOW.len()..];
        receiver.take_trailer(&mut body).unwrap();
        if receiver.handle_records(body).is_some() {
            receiver.answer(flight.clone());
        }
        let mut reply = Vec::new();
        receiver.reply(Some(1), Acknowledgement::default(), &mut reply);
        assert!((1..=wire::MAX_REPLY).contains(&reply.len()));
        if let Some(whole) = sender.handle_handshake_reply(&reply).unwrap() {
            return assert_eq!(whole, flight);
        }
        message = SenderProtocol::flight_message(&[]);
    }
}

/// Arbitrary bytes never pass authentication on an encrypted connection, in either direction.
pub fn sealed(bytes: &[u8]) {
    let ends = shake_hands(&CREDENTIALS[1], |_, _| {});
    let [sender_ciphers, receiver_ciphers] = ends.map(|end| end.handshake.ciphers());
    let (mut sender, mut receiver) = (SenderProtocol::new(), open_receiver(receiver_ciphers));
    sender.open(sender_ciphers);

    assert!(receiver.decrypt(&mut bytes.to_vec()).is_err() && !receiver.is_open());
    assert!(sender.handle_reply(&mut bytes.to_vec()).is_err());
    assert!(sender.unseal(&mut bytes.to_vec()).is_none());
    assert!(wire::count_packets(bytes) <= u64::from(u16::MAX).max(bytes.len() as u64));
}
