//! An impostor that plays both an honest member and someone who meddles with its connections.

use std::net::SocketAddr;

use ibtun::rail::tcp::Tcp;
use ibtun::rail::{ConnId, HostFabric};
use ibtun::wire::{Credentials, Goodbye, Hello, MESSAGE_HEADER, Opening, Refusal, Reply, Welcome};

use crate::lab::{Lab, fabric, is_helper, until};
use crate::native::encryption::{credentials, keyed};
use crate::portable::impostor::{End, Line, PACKET, Rebuff, frame, trailer};

const PORT: u16 = 9;
/// The links that have `encrypt on` and `encrypt off`.
const ON: u8 = 1;
const OFF: u8 = 2;

/// What somebody on the way does to the opening of a connection.
#[derive(Clone, Copy)]
enum Meddling {
    Nothing,
    Request(fn(Hello) -> Hello),
    Reply(fn(Welcome) -> Welcome),
    /// The member means to reach this link, but its connection is passed on to the other.
    Diversion(u8),
}

fn endpoint(link: u8) -> SocketAddr {
    ([198, 51, 100, link], 4755).into()
}

struct Member<F: HostFabric> {
    end: End<F>,
    credentials: Credentials,
    attempts: u16,
}

impl<F: HostFabric> Member<F> {
    /// Connects to a link. `encrypts` says whether the member asks for encryption.
    fn call(&mut self, link: u8, encrypts: bool, meddling: Meddling) -> Result<Line<F>, Rebuff> {
        self.attempts += 1;
        // Each is from another queue, so that none replaces another.
        let hello = Hello { uses_tls: true, encrypts, ..Hello::new(PORT, 0, 1500, self.attempts) };
        let delivered =
            if let Meddling::Request(change) = meddling { change(hello) } else { hello };
        let n = u64::from(self.attempts);
        let (connection, mut reply) = self.end.request(n, endpoint(link), &delivered, || ());
        let welcome = Reply::parse(&reply).unwrap().0.map_err(Rebuff::Request)?;
        if let Meddling::Reply(change) = meddling {
            reply = Reply(Ok(change(welcome))).emit();
        }
        let opening = Opening {
            request: &hello.emit(),
            reply: &reply,
            sender: self.end.address,
            receiver: endpoint(if let Meddling::Diversion(meant) = meddling {
                meant
            } else {
                link
            }),
        };
        let mut caller = Line::new(ConnId::outbound(n), connection.unwrap(), welcome.tag);
        self.end.greet(&mut caller, &self.credentials, &opening).map_err(Rebuff::Handshake)?;
        Ok(caller)
    }

    fn honest_call(&mut self, to: u8) -> Line<F> {
        let line = self.call(to, true, Meddling::Nothing).unwrap();
        assert!(line.protocol.is_encrypted());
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
        vec![[&first[..MESSAGE_HEADER], &frame(PACKET), &trailer(0)].concat()]
    }),
];

/// Messages that have the tag of another connection, which they must not disturb.
const WRONG_TAGS: [(&str, Forgery); 2] = [
    ("given another tag", |[first, _], other| {
        vec![[&other[..MESSAGE_HEADER], &first[MESSAGE_HEADER..]].concat()]
    }),
    ("copied from another connection", |_, other| vec![other.to_vec()]),
];

fn forge<F: HostFabric>(member: &mut Member<F>) {
    let mut bystander = member.honest_call(ON);
    let sound = bystander.seal(PACKET);
    for (name, forgery) in FORGERIES.into_iter().chain(WRONG_TAGS) {
        let mut line = member.honest_call(ON);
        for message in forgery([line.seal(PACKET), line.seal(PACKET)], &sound) {
            member.end.say(&mut line.connection, &message);
        }
        member.end.awaits_hang_up(&line, &format!("a message that is {name}"));
    }
    member.end.say(&mut bystander.connection, &sound);
}

fn downgrade<F: HostFabric>(member: &mut Member<F>) {
    const UNBOUND: Rebuff = Rebuff::Handshake(Goodbye::Handshake);
    // Either end may ask for encryption, and the other goes along.
    member.honest_call(OFF);
    assert!(member.call(ON, false, Meddling::Nothing).unwrap().protocol.is_encrypted());

    let no_tls = Meddling::Request(|it| Hello { uses_tls: false, encrypts: false, ..it });
    let clear_request = Meddling::Request(|it| Hello { encrypts: false, ..it });
    let clear_reply = Meddling::Reply(|it| Welcome { encrypts: false, ..it });
    let version_2 = Meddling::Request(|it| Hello { newest: 2, oldest: 2, ..it });
    let both_versions = Meddling::Request(|it| Hello { oldest: 2, ..it });
    for link in [ON, OFF] {
        for (name, meddling, rebuff) in [
            ("no TLS", no_tls, Rebuff::Request(Refusal::Key)),
            ("no encryption", clear_request, UNBOUND),
            ("version 2", version_2, Rebuff::Request(Refusal::Version)),
            ("both versions", both_versions, UNBOUND),
            ("another link", Meddling::Diversion(ON + OFF - link), UNBOUND),
        ] {
            assert_eq!(member.call(link, true, meddling).err(), Some(rebuff), "{name} to {link}");
        }
    }
    assert_eq!(member.call(ON, false, clear_reply).err(), Some(UNBOUND));
}

fn meddle<F: HostFabric>() {
    let mut member = Member { end: End::<F>::open(PORT), credentials: credentials(), attempts: 0 };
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
    // With one queue, the tags of all connections are in the table of the same worker.
    let [on, off] = [(ON, "on"), (OFF, "off")].map(|(n, encrypt)| {
        let link =
            lab.link(n, &keyed(&lab, &format!("encrypt {encrypt} queues 1 peer-timeout 60")));
        link.ibtun(&format!("neigh add 10.9.0.9 lladdr 198.51.100.1:{PORT} dev ibt0"));
        link
    });
    lab.run_helper();
    let received = |link: &crate::lab::Node<'_>| link.status()["stats64"]["rx"]["packets"].take();
    // The one that was replayed has arrived once, and so has the bystander's.
    until("the sound messages", || received(&on).as_u64() >= Some(2));
    assert_eq!([&on, &off].map(received), [2, 0]);
    assert_eq!(on.count("drops", "forged"), FORGERIES.len() as u64);
    assert_eq!(on.count("drops", "unknown_connection"), WRONG_TAGS.len() as u64);
}
