//! A peer that is played by the test, and that need not keep to the protocol.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use ibtun::netdev::Namespace;
use ibtun::packet::{Checksum, Offload};
use ibtun::pool::{Buffer, Region};
use ibtun::rail::tcp::Tcp;
use ibtun::rail::{
    Attachment, Completion, Completions, ConnId, ConnectionParams, FabricEvent, FabricParams,
    HostFabric, Queue, RailBuffers,
};
use ibtun::ring::{self, Handled, WrId};
use ibtun::wire::{
    BUFFER_SIZE, Greeting, Hello, Introduction, Key, MESSAGE_HEADER, RECORDS_FOLLOW,
    ReceiverProtocol, Reply, SenderProtocol, Tag, Trailer, frame_header,
};

use crate::lab::{Lab, eventually, fabric, is_helper, until};

pub const TERMS: ConnectionParams =
    ConnectionParams { queue: 0, depth: 4, tos: 0, timeout: Duration::from_secs(30) };

/// An IP header with nothing behind it.
pub const PACKET: &[u8] = b"\x45\0\0\x14\0\0\0\0\x40\xfd\0\0\x0a\x09\0\x02\x0a\x09\0\x01";

/// The request of a peer that listens at this port.
pub fn hello_from(port: u16) -> Hello {
    Hello::new(port, 0, 1500, 0)
}

/// The end of the message with this number.
pub fn trailer(sequence: u64) -> Vec<u8> {
    Trailer { sequence, is_listening: false, has_waited: false }.emit().into()
}

/// One end of a connection, with no daemon around it.
pub struct End<F: HostFabric> {
    pub fabric: F,
    pub queue: F::Queue,
    pub address: SocketAddr,
    pub buffers: Vec<Buffer>,
    /// For receive queues of their own, if the provider has no shared one.
    receives: Vec<Buffer>,
    /// For the replies that it waits for.
    replies: Vec<Buffer>,
    /// For the replies that it sends.
    sent_replies: Vec<Buffer>,
    heard: Option<Buffer>,
}

impl<F: HostFabric> End<F> {
    pub fn open(port: u16) -> Self {
        let (transmit, buffers) = Region::carve(4, 1 << 17).unwrap();
        let address = SocketAddr::from(([198, 51, 100, 1], port));
        let (fabric, mut queues) = F::open(address, &FabricParams::small(transmit, 4)).unwrap();
        let Attachment {
            mut queue,
            rail_buffers: RailBuffers { mut messages, own, awaited_replies, sent_replies },
        } = queues.remove(0);
        if own.is_none() {
            queue.post_receive(&mut messages).unwrap();
        }
        Self {
            fabric,
            queue,
            address,
            buffers,
            receives: messages,
            replies: awaited_replies,
            sent_replies,
            heard: None,
        }
    }

    pub fn accept(&mut self, id: ConnId, reply: &[u8]) -> F::InboundHandle {
        let inlet = self.fabric.prepare(id, reply.into(), TERMS).unwrap();
        self.queue.start_receiving(&inlet).unwrap();
        for buffer in self.receives.drain(..self.receives.len().min(4)) {
            self.queue.post_own(&inlet, Tag(0), buffer).unwrap();
        }
        self.fabric.accept(id).unwrap();
        inlet
    }

    /// Each end is a node of its own, which is named after its port.
    fn introduction(&self, key: Option<Key>, request: &[u8], reply: &[u8]) -> Box<Introduction> {
        Introduction::new(Greeting::new(self.address.port().into(), 1), key, request, reply).into()
    }

    /// Exchanges greetings on a connection that this handshake has opened, and returns its tag.
    pub fn greet(
        &mut self,
        connection: &mut F::Connection,
        key: Option<Key>,
        hello: &Hello,
        reply: &[u8],
    ) -> Tag {
        let tag = Reply::parse(reply).unwrap().0.unwrap().tag;
        let (mut session, records) =
            SenderProtocol::new(self.introduction(key, &hello.emit(), reply));
        let message =
            [&tag.emit()[..], &records, &session.trailer(0, true).unwrap().emit()].concat();
        session.handle_reply(&mut self.ask(connection, &message)).unwrap();
        tag
    }

    /// Answers the greeting of a sender that has no key, and asks it for no credits.
    pub fn answer_greeting(&mut self, inlet: &F::InboundHandle, message: &mut [u8]) {
        let mut session = ReceiverProtocol::new(self.introduction(None, &[], &[]));
        let (mut body, mut records) = (&mut message[MESSAGE_HEADER..], Vec::new());
        session.take_trailer(&mut body).unwrap();
        session.handle_records(body.strip_prefix(&RECORDS_FOLLOW).unwrap()).expect("a greeting");
        session.reply(None, &mut records);
        let mut reply = self.sent_replies.pop().unwrap();
        reply.set_len(0);
        reply.extend(&records);
        self.queue.post_reply(inlet, Tag(0), reply).unwrap();
    }

    /// Connects, doing `meanwhile` as it waits, and returns the reply too.
    pub fn connect(
        &mut self,
        n: u64,
        to: SocketAddr,
        meanwhile: impl FnMut(),
    ) -> (F::Connection, Vec<u8>) {
        let (connection, reply) = self.request(n, to, &hello_from(self.address.port()), meanwhile);
        (connection.expect("a welcome"), reply)
    }

    /// The same with any request, which may be refused.
    pub fn request(
        &mut self,
        n: u64,
        to: SocketAddr,
        hello: &Hello,
        mut meanwhile: impl FnMut(),
    ) -> (Option<F::Connection>, Vec<u8>) {
        let id = ConnId::outbound(n);
        self.fabric.connect(id, to, hello.emit(), TERMS).unwrap();
        eventually(|| {
            meanwhile();
            match self.fabric.event() {
                Some(FabricEvent::Established(it, reply, _)) if it == id => {
                    Ok((self.fabric.take(id), reply))
                }
                Some(FabricEvent::Refused(it, reply)) if it == id => Ok((None, reply)),
                other => Err(format!("an answer, not {other:?}")),
            }
        })
    }

    /// Sends one message, and returns the reply.
    pub fn ask(&mut self, connection: &mut F::Connection, message: &[u8]) -> Vec<u8> {
        let any_ring = ring::table::<(), ()>(1).0.open((), 1).unwrap();
        self.queue.await_reply(connection, any_ring, self.replies.pop().unwrap()).unwrap();
        self.say(connection, message);
        until("a reply", || {
            self.poll();
            self.heard.is_some()
        });
        let reply = self.heard.take().unwrap();
        let bytes = reply.to_vec();
        self.replies.push(reply);
        bytes
    }

    /// Keeps any reply, and gives the last send that has completed.
    fn poll(&mut self) -> Option<WrId> {
        let (mut polled, mut sent) = (Completions::new(), None);
        self.queue.poll(&mut polled).unwrap();
        for completion in polled {
            match completion {
                Completion::Sent(wr_id, _) => sent = Some(wr_id),
                Completion::Returned { buffer, is_ok: true, .. } => self.heard = Some(buffer),
                _ => {}
            }
        }
        sent
    }

    /// Sends one message, and waits until it has completed in any way.
    pub fn say(&mut self, connection: &mut F::Connection, message: &[u8]) {
        let mut buffer = self.buffers.pop().unwrap();
        buffer.set_len(message.len());
        buffer.copy_from_slice(message);
        // A queue takes requests only from a ring.
        let (keeper, mut driver) = ring::table(1);
        let id = keeper.open(connection, 1).ok().unwrap();
        let mut guard = driver.enter();
        guard.ring(id).unwrap().map(buffer).unwrap();
        let mut posted = false;
        until("a completion", || {
            let offered = guard.ring(id).unwrap().post_chains(|connection, chain| {
                // The other end may hang up in the middle of a message.
                let taken = self.queue.post_send(connection, &chain).unwrap_or(1);
                posted = taken == 1;
                Ok::<_, ()>(taken)
            });
            assert!(offered.is_ok());
            let Some(wr_id) = self.poll() else {
                return posted && message.len() > BUFFER_SIZE;
            };
            let handled = guard.handle_tx_wc(wr_id, true, |buffer| self.buffers.push(buffer));
            matches!(handled, Handled::Completed(_))
        });
    }
}

fn misbehave<F: HostFabric>() {
    let mut end = End::<F>::open(9);
    let (mut connection, reply) = end.connect(0, ([198, 51, 100, 1], 4755).into(), || ());
    let tag = end.greet(&mut connection, None, &hello_from(9), &reply).emit();
    let frame = |packet: &[u8], offload| [&frame_header(packet.len(), offload), packet].concat();
    let plain = frame(PACKET, Offload::default());
    let beyond = Offload { checksum: Some(Checksum { start: 9000, offset: 6 }), segments: None };
    for message in [
        vec![1, 2],
        [&tag.map(|byte| !byte)[..], &plain, &trailer(0)].concat(),
        [&tag[..], &plain[..20], &trailer(0)].concat(),
        [
            &tag[..],
            &frame(b"\0 is no IP version", Offload::default()),
            &frame(PACKET, beyond),
            &plain,
            &trailer(1),
        ]
        .concat(),
        // Too long for any buffer. This ends the connection.
        vec![0; 70_000],
    ] {
        end.say(&mut connection, &message);
    }
    until("the link to hang up", || matches!(end.fabric.event(), Some(FabricEvent::Failed(..))));
}

#[test]
#[ignore = "needs root"]
fn bad_messages_and_failed_writes_are_counted_and_the_daemon_goes_on() {
    if is_helper() {
        #[cfg(feature = "verbs")]
        if fabric() == "verbs" {
            return misbehave::<ibtun::rail::verbs::Verbs>();
        }
        assert_eq!(fabric(), "tcp");
        return misbehave::<Tcp>();
    }
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    a.ibtun("neigh add 10.9.0.9 lladdr 198.51.100.1:9 dev ibt0");
    lab.run_helper();
    until("the connection to end", || a.count("connections", "inbound") == 0);
    let status = a.comes_to_rest();
    let drops = ["bad_frame", "unknown_connection", "bad_offload", "tun_write"]
        .map(|it| status["drops"][it].as_u64());
    assert_eq!(drops, [2, 1, 1, 1].map(Some), "{status}");
    assert_eq!(status["stats64"]["rx"]["packets"], 1);
    a.pings(&b);
}

#[test]
#[ignore = "needs root"]
fn silent_and_unlisted_connections_are_capped_expire_and_hardly_reach_the_log() {
    let lab = Lab::new();
    // Only TCP has connections that have yet to say anything.
    let [a, b] = lab.mesh(["fabric tcp peer-timeout 3600", "fabric tcp"]);
    let underlay = lab.under.strip_prefix("nsenter --net=").unwrap_or("/proc/self/ns/net");
    let connect = |count| -> Vec<TcpStream> {
        let each = || (0..count).map(|_| TcpStream::connect("198.51.100.1:4755")).collect();
        Namespace::open(underlay).unwrap().within(each).unwrap()
    };
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let limit = rustix::process::Rlimit { current: most, maximum: most };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();

    let silent = connect(1200);
    b.pings(&a);
    // The member's connection was one more, and is no stranger now.
    until("the cap", || a.count("connections", "inbound") == 1024);
    for (port, mut socket) in (1..).zip(silent.into_iter().skip(200)) {
        let mut request = Hello::new(port, 0, 1500, 0).emit();
        request.resize(64, 0);
        socket.write_all(&request).unwrap();
    }
    until("the refusals", || a.count("connections", "inbound") == 1);
    let log = std::fs::read_to_string(a.status()["log_file"].as_str().unwrap()).unwrap();
    assert!((10..40).contains(&log.matches("it is not listed").count()), "{log}");

    a.ibtun("link set ibt0 peer-timeout 1");
    let socket = connect(1).remove(0);
    socket.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
    assert!(
        std::io::copy(&mut &socket, &mut std::io::sink()).is_ok(),
        "it is closed for its silence"
    );
}
