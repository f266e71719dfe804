//! One daemon, and a thousand peers that a helper plays.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};

use ibtun::packet::Offload;
use ibtun::rail::tcp::Tcp;
use ibtun::rail::{BufferRole, Completion, Completions, ConnId, FabricEvent, HostFabric, Queue};
use ibtun::wire::{
    Credentials, FIRST_PACKET, Opening, Refusal, Reply, Tag, VERSION, Welcome, frame_header,
};

use crate::lab::{Lab, Node, fabric, is_helper, lladdr, resident, until};
use crate::portable::impostor::{End, Line, TERMS, hello_from, tag_of, trailer};

const PEERS: u16 = 1000;
/// The first peer's port. Each has the address `10.9.0.0` plus its port.
const FIRST: u16 = 10_000;
/// The most connections from the link that the peers have accepted, and on which no packet has come
/// yet. Each holds one of the link's reply buffers until the link has read the peer's greeting.
/// Only a packet proves that it has read the greeting.
const MOST_OPENING: usize = 128;

fn address(port: u16) -> Ipv4Addr {
    Ipv4Addr::from(0x0a09_0000 + u32::from(port))
}

/// A connection's first message after the greeting, with one echo request for link 1.
pub fn ping(tag: Tag, port: u16) -> Vec<u8> {
    let mut message = [&tag.emit()[..], &frame_header(28, Offload::default())].concat();
    let builder = etherparse::PacketBuilder::ipv4(address(port).octets(), [10, 9, 0, 1], 64);
    builder.icmpv4_echo_request(port, 0).write(&mut message, &[]).unwrap();
    [message, trailer(0)].concat()
}

/// Makes the handshake on a connection that the link has accepted with `reply`, and sends a ping.
fn greet_and_ping<F: HostFabric>(
    end: &mut End<F>,
    id: ConnId,
    link: SocketAddr,
    reply: &[u8],
) -> Line<F> {
    let port = end.address.port();
    let mut caller = Line::new(id, end.fabric.take(id).unwrap(), tag_of(reply).unwrap());
    let request = hello_from(port).emit();
    let opening = Opening { request: &request, reply, sender: end.address, receiver: link };
    end.greet(&mut caller, &Credentials::default(), &opening).unwrap();
    end.say(&mut caller.connection, &ping(caller.tag, port));
    caller
}

/// All connect at once and ping. Each takes the link's connection, and waits for the answer.
pub fn play<F: HostFabric>() {
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let limit = rustix::process::Rlimit { current: most, maximum: most };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let link = SocketAddr::from(([198, 51, 100, 1], 4755));
    let directory = std::env::var("IBTUN_RUNTIME_DIR").unwrap();
    let told = |name| std::fs::read_to_string(format!("{directory}/{name}")).unwrap();
    let [first, count]: [u16; 2] = ["first", "count"].map(|it| told(it).trim().parse().unwrap());
    let mut ends: Vec<_> = (first..first + count).map(End::<F>::open).collect();
    let mut attempts = 0..;
    let mut connect = |end: &mut End<F>| {
        let id = ConnId::outbound(attempts.next().unwrap());
        end.fabric.connect(id, link, hello_from(end.address.port()).emit(), TERMS).unwrap();
        id
    };
    let mut ids: Vec<_> = ends.iter_mut().map(&mut connect).collect();
    let welcome =
        Reply(Ok(Welcome { version: VERSION, tag: Tag(1), mtu: 1500, encrypts: false })).emit();
    let (mut connections, mut answered) = (Vec::new(), BTreeSet::new());
    let (mut ungreeted, mut inlets) = (BTreeMap::new(), BTreeMap::new());
    let (mut requests, mut opening) = (BTreeMap::new(), BTreeSet::new());
    let start = std::time::Instant::now();
    while answered.len() < count.into() {
        assert!(
            start.elapsed().as_secs() < 200,
            "{} connected, {} answered",
            connections.len(),
            answered.len()
        );
        for (end, id) in ends.iter_mut().zip(&mut ids) {
            let port = end.address.port();
            match end.fabric.event() {
                // The link accepts more requests only as these handshakes end, so none is put off.
                Some(FabricEvent::Established(it, reply, _)) if it == *id => {
                    connections.push(greet_and_ping(end, it, link, &reply));
                }
                // One thread plays all peers, so on a slow machine a request may wait for too long.
                Some(FabricEvent::Refused(_, reply)) if tag_of(&reply) == Err(Refusal::Busy) => {
                    *id = connect(end);
                }
                Some(FabricEvent::Request(it, _, request)) => {
                    requests.insert(port, (it, request));
                }
                Some(event @ (FabricEvent::Failed(..) | FabricEvent::Refused(..))) => {
                    panic!("{port}: {event:?}")
                }
                _ => {}
            }
            if opening.len() < MOST_OPENING
                && let Some((it, request)) = requests.remove(&port)
            {
                ungreeted.insert(port, (end.accept(it, &welcome), request));
                opening.insert(port);
            }
            let mut polled = Completions::new();
            end.queue.poll(&mut polled).unwrap();
            for completion in polled {
                let mut message = match completion {
                    Completion::Received(_, buffer)
                    | Completion::Returned { buffer, purpose: BufferRole::Message(_), .. } => {
                        buffer
                    }
                    Completion::Returned { buffer, purpose: BufferRole::SentReply(_), .. } => {
                        end.sent_replies.push(buffer);
                        continue;
                    }
                    _ => continue,
                };
                if let Some((inlet, request)) = ungreeted.remove(&port) {
                    let (request, reply, receiver) = (&request, &welcome, end.address);
                    let terms = Opening { request, reply, sender: link, receiver };
                    end.answer_greeting(&inlet, &terms, &mut message);
                    inlets.insert(port, (inlet, 0));
                    continue;
                }
                if let Some(packet) = message.get(FIRST_PACKET..) {
                    assert_eq!(ibtun::packet::addresses(packet).unwrap().1, address(port));
                    answered.insert(port);
                    opening.remove(&port);
                }
                let (inlet, count) = inlets.get_mut(&port).unwrap();
                *count += 1;
                end.acknowledge(inlet, message, *count);
            }
        }
    }
    let pid = told("pid");
    std::fs::write(
        format!("{directory}/memory"),
        resident(pid.trim().parse().unwrap()).to_string(),
    )
    .unwrap();
    // The kernel closes a thousand of everything sooner than they would themselves.
    std::mem::forget((connections, inlets, ends));
}

#[test]
#[ignore = "needs root"]
fn a_thousand_peers_connect_at_once_exchange_packets_and_cost_little() {
    if is_helper() {
        #[cfg(feature = "verbs")]
        if fabric() == "verbs" {
            return play::<ibtun::rail::verbs::Verbs>();
        }
        assert_eq!(fabric(), "tcp");
        return play::<Tcp>();
    }
    let lab = Lab::new();
    let (a, b) =
        (lab.link(1, "address none address 10.9.0.1/16 peer-timeout 120"), lab.link(2, ""));
    // One ordinary peer first, so that what is measured is not the program's own pages.
    crate::lab::introduce(&[&a, &b]);
    a.pings(&b);
    let (connected, _) = visit(&a, FIRST, PEERS);
    assert!(connected <= 100 << 10);
    // The first thousand leave the allocator's caches full, which more peers do not add to. On tcp,
    // buffers go on becoming resident, up to the size of the pools.
    assert!(fabric() == "tcp" || visit(&a, FIRST + PEERS, PEERS).1 <= 2 << 10);
}

/// Lists so many more peers and has them connect. Gives the bytes that each adds, connected and
/// closed again.
pub fn visit(a: &Node<'_>, first: u16, count: u16) -> (u64, u64) {
    let (lab, before, ask) = (a.lab, a.memory(), a.hotline());
    for port in first..first + count {
        let endpoint = lladdr(&format!("198.51.100.1:{port}"));
        ask(&ibtun::api::Request::AddNeighbour {
            address: address(port).into(),
            endpoint,
            replace: false,
        });
    }
    let listed = a.memory();
    lab.sh.run(&format!(
        "(cd \"$IBTUN_RUNTIME_DIR\"; echo {} >pid; echo {first} >first; echo {count} >count)",
        a.pid()
    ));
    lab.run_helper();
    let connected: u64 = lab.sh.run("cat \"$IBTUN_RUNTIME_DIR/memory\"").parse().unwrap();
    until("their connections to close", || {
        a.count("connections", "outbound") + a.count("connections", "inbound") <= 2
    });
    a.comes_to_rest();
    let closed = a.memory();
    let each = |memory: u64| memory.saturating_sub(before) * 1024 / u64::from(count);
    println!(
        "bytes a peer: {} listed, {} connected both ways, {} closed again",
        each(listed),
        each(connected),
        each(closed)
    );
    (each(connected), each(closed))
}
