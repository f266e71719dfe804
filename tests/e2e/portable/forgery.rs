//! An impostor that plays both an honest member and someone who meddles with its connections.

use std::net::SocketAddr;

use ibtun::packet::Offload;
use ibtun::pool::Region;
use ibtun::rail::tcp::Tcp;
use ibtun::rail::{ConnId, FabricEvent, HostFabric};
use ibtun::wire::{
    Encryption, Goodbye, Greeting, Hello, Introduction, Key, MESSAGE_HEADER, Refusal, Reply,
    SenderProtocol, Tag, Trailer, frame_header,
};

use crate::lab::{Lab, fabric, is_helper, until};
use crate::native::encryption::{SECRET, keyed};
use crate::portable::impostor::{End, PACKET};

const PORT: u16 = 9;
/// The links that have `encrypt on` and `encrypt prefer`.
const MUST: u8 = 1;
const WOULD: u8 = 2;

/// A connection on which both ends have greeted.
struct Line<F: HostFabric> {
    id: ConnId,
    connection: F::Connection,
    tag: Tag,
    session: SenderProtocol,
    sequence: u64,
}

impl<F: HostFabric> Line<F> {
    /// The next message, with one packet.
    fn seal(&mut self) -> Vec<u8> {
        let trailer = self.session.trailer(self.sequence, false).unwrap();
        self.sequence += 1;
        let mut message = Region::carve(1, 256).unwrap().1.remove(0);
        message.set_len(0);
        message.extend(&[&self.tag.emit()[..], &frame()].concat());
        self.session.seal(&mut message, trailer);
        message.to_vec()
    }
}

fn frame() -> Vec<u8> {
    [&frame_header(PACKET.len(), Offload::default()), PACKET].concat()
}

#[derive(Debug, PartialEq, Eq)]
enum Rebuff {
    Request(Refusal),
    Greeting(Goodbye),
}

struct Member<F: HostFabric> {
    end: End<F>,
    attempts: u16,
}

impl<F: HostFabric> Member<F> {
    /// Connects to a link. Its greeting offers what `encryption` says, and `on_the_way` may change
    /// its request.
    fn call(
        &mut self,
        link: u8,
        encryption: Encryption,
        on_the_way: fn(Hello) -> Hello,
    ) -> Result<Line<F>, Rebuff> {
        let (key, to) =
            (Key::new(SECRET.as_bytes()), SocketAddr::from(([198, 51, 100, link], 4755)));
        self.attempts += 2;
        // Each is from another queue, so that none replaces another.
        let mut hello =
            Hello::new(PORT, 0, 1500, self.attempts).with_encryption(Encryption::Prefer);
        hello.proof.salt = self.attempts.into();
        let n = u64::from(self.attempts);
        let mut answer = self.end.request(n - 1, to, &on_the_way(hello), || ());
        if let Err(Refusal::Challenge(nonce)) = Reply::parse(&answer.1).unwrap().0 {
            hello = hello.signed(&key, [self.end.address, to], nonce);
            answer = self.end.request(n, to, &on_the_way(hello), || ());
        }
        let tag = Reply::parse(&answer.1).unwrap().0.map_err(Rebuff::Request)?.tag;
        let mut connection = answer.0.unwrap();

        let introduction =
            Introduction::new(Greeting::new(7, 1), Some(key), &hello.emit(), &answer.1);
        let (mut session, records) =
            SenderProtocol::new(introduction.with_encryption(encryption).into());
        let trailer = session.trailer(0, true).unwrap();
        let message = [&tag.emit()[..], &records, &trailer.emit()].concat();
        session
            .handle_reply(&mut self.end.ask(&mut connection, &message))
            .map_err(Rebuff::Greeting)?;
        Ok(Line { id: ConnId::outbound(n), connection, tag, session, sequence: 0 })
    }

    fn honest_call(&mut self, to: u8) -> Line<F> {
        let line = self.call(to, Encryption::Prefer, |hello| hello).unwrap();
        assert!(line.session.is_encrypted());
        line
    }
}

/// Given the first two messages of a connection and the first of another, what is sent instead.
type Forgery = fn([Vec<u8>; 2], &[u8]) -> Vec<Vec<u8>>;

const FORGERIES: [(&str, Forgery); 6] = [
    ("changed", |[mut first, _], _| {
        first[30] ^= 1;
        vec![first]
    }),
    ("cut", |[first, _], _| vec![first[..first.len() - 1].to_vec()]),
    ("replayed", |[first, _], _| vec![first.clone(), first]),
    ("reordered", |[_, second], _| vec![second]),
    ("moved", |[first, _], other| {
        vec![[&first[..MESSAGE_HEADER], &other[MESSAGE_HEADER..]].concat()]
    }),
    ("in the clear", |[first, _], _| {
        let trailer = Trailer { sequence: 0, is_listening: false, has_waited: false };
        vec![[&first[..MESSAGE_HEADER], &frame(), &trailer.emit()].concat()]
    }),
];

fn forge<F: HostFabric>(member: &mut Member<F>) {
    let mut bystander = member.honest_call(MUST);
    let sound = bystander.seal();
    for (name, forgery) in FORGERIES {
        let mut line = member.honest_call(MUST);
        for message in forgery([line.seal(), line.seal()], &sound) {
            member.end.say(&mut line.connection, &message);
        }
        until(
            &format!("the link to hang up on a message that is {name}"),
            || matches!(member.end.fabric.event(), Some(FabricEvent::Failed(id, _)) if id == line.id),
        );
    }
    member.end.say(&mut bystander.connection, &sound);
}

fn downgrade<F: HostFabric>(member: &mut Member<F>) {
    use Encryption::{Off, Prefer};
    use Rebuff::{Greeting, Request};
    let [whole, no_flags, version_1, both_versions]: [fn(Hello) -> Hello; 4] = [
        |it| it,
        |it| it.with_encryption(Off),
        |it| Hello { newest: 1, oldest: 1, ..it },
        |it| Hello { oldest: 1, ..it },
    ];
    member.honest_call(WOULD);
    for (link, offer, on_the_way, rebuff) in [
        (MUST, Prefer, no_flags, Request(Refusal::Encryption)),
        (MUST, Prefer, version_1, Request(Refusal::Version)),
        (MUST, Prefer, both_versions, Request(Refusal::Key)),
        (MUST, Off, whole, Greeting(Goodbye::Encryption)),
        (WOULD, Prefer, no_flags, Greeting(Goodbye::Key)),
        (WOULD, Prefer, version_1, Request(Refusal::Version)),
        (WOULD, Prefer, both_versions, Request(Refusal::Key)),
    ] {
        assert_eq!(member.call(link, offer, on_the_way).err(), Some(rebuff));
    }
}

fn meddle<F: HostFabric>() {
    let mut member = Member { end: End::<F>::open(PORT), attempts: 0 };
    downgrade(&mut member);
    forge(&mut member);
}

#[test]
#[ignore = "needs root"]
fn no_downgrade_works_and_a_forged_message_is_counted_and_ends_only_its_connection() {
    if is_helper() {
        #[cfg(feature = "verbs")]
        if fabric() == "verbs" {
            return meddle::<ibtun::rail::verbs::Verbs>();
        }
        assert_eq!(fabric(), "tcp");
        return meddle::<Tcp>();
    }
    let lab = Lab::new();
    let [must, would] = [(MUST, "on"), (WOULD, "prefer")].map(|(n, encrypt)| {
        let link = lab.link(n, &keyed(&lab, &format!("encrypt {encrypt} peer-timeout 60")));
        link.ibtun(&format!("neigh add 10.9.0.9 lladdr 198.51.100.1:{PORT} dev ibt0"));
        link
    });
    lab.run_helper();
    let received = |link: &crate::lab::Node<'_>| link.status()["stats64"]["rx"]["packets"].take();
    // The one that was replayed has arrived once, and so has the bystander's.
    until("the sound messages", || received(&must).as_u64() >= Some(2));
    assert_eq!([&must, &would].map(received), [2, 0]);
    assert_eq!(must.count("drops", "forged"), FORGERIES.len() as u64);
}
