//! A peer that is played by the test, and that need not keep to the protocol.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, SystemTime};

use ibtun::netdev::Namespace;
use ibtun::packet::{Checksum, Offload};
use ibtun::pool::{Buffer, Region};
use ibtun::rail::tcp::Tcp;
use ibtun::rail::{
    Attachment, Completion, Completions, ConnId, ConnectionParams, FabricEvent, FabricParams,
    HostFabric, Queue, RailBuffers, SharedBuffer,
};
use ibtun::ring::{self, Handled, WrId};
use ibtun::wire::{
    Acknowledgement, BUFFER_SIZE, Credentials, Goodbye, Greeting, Handshake, Hello, MESSAGE_HEADER,
    Opening, RECORDS_FOLLOW, ReceiverProtocol, Record, Refusal, Reply, SenderProtocol, Side, Tag,
    Trailer, frame_header,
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
    Trailer { sequence, is_oldest: true, ..Trailer::default() }.emit().into()
}

/// The tag that this reply to a request assigns.
pub fn tag_of(reply: &[u8]) -> Result<Tag, Refusal> {
    Reply::parse(reply).unwrap().0.map(|welcome| welcome.tag)
}

/// A frame with this packet, and no offloads.
pub fn frame(packet: &[u8]) -> Vec<u8> {
    [&frame_header(packet.len(), Offload::default()), packet].concat()
}

/// The step at which a connection was refused, with the reason.
#[derive(Debug, PartialEq, Eq)]
pub enum Rebuff {
    Request(Refusal),
    Handshake(Goodbye),
}

/// An outbound connection that the link has accepted.
pub struct Line<F: HostFabric> {
    pub id: ConnId,
    pub connection: F::Connection,
    pub tag: Tag,
    pub protocol: SenderProtocol,
    /// The flights that this end has sent, as an eavesdropper could have recorded them.
    pub flights: Vec<Vec<u8>>,
    sequence: u64,
}

impl<F: HostFabric> Line<F> {
    /// A connection whose handshake has not begun.
    pub fn new(id: ConnId, connection: F::Connection, tag: Tag) -> Self {
        let protocol = SenderProtocol::new();
        Self { id, connection, tag, protocol, flights: Vec::new(), sequence: 0 }
    }

    /// The next message, with one packet. It is encrypted if the connection is.
    pub fn seal(&mut self, packet: &[u8]) -> Vec<u8> {
        assert!(self.protocol.spend_credit(false));
        let trailer = Trailer { sequence: self.sequence, is_oldest: true, ..Trailer::default() };
        self.sequence += 1;
        let mut message = Region::carve(1, 2048).unwrap().1.remove(0);
        message.set_len(0);
        message.extend(&[&self.tag.emit()[..], &frame(packet)].concat());
        self.protocol.seal(&mut message, trailer);
        message.to_vec()
    }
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
    pub sent_replies: Vec<Buffer>,
    has_own_queues: bool,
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
            has_own_queues: own.is_some(),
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
    pub fn greeting(&self) -> Greeting {
        Greeting::new(self.address.port().into(), 1)
    }

    /// Connects to a link, and makes the whole handshake with these credentials.
    pub fn call(
        &mut self,
        n: u64,
        to: SocketAddr,
        hello: &Hello,
        credentials: &Credentials,
    ) -> Result<Line<F>, Rebuff> {
        let (connection, reply) = self.request(n, to, hello, || ());
        let tag = tag_of(&reply).map_err(Rebuff::Request)?;
        let mut line = Line::new(ConnId::outbound(n), connection.unwrap(), tag);
        let opening =
            Opening { request: &hello.emit(), reply: &reply, sender: self.address, receiver: to };
        self.greet(&mut line, credentials, &opening).map_err(Rebuff::Handshake)?;
        Ok(line)
    }

    /// Makes the sender's handshake on a connection, which it believes to have had this opening.
    pub fn greet(
        &mut self,
        line: &mut Line<F>,
        credentials: &Credentials,
        opening: &Opening<'_>,
    ) -> Result<(), Goodbye> {
        let mut handshake = Handshake::new(Side::Sender, credentials, opening, SystemTime::now())?;
        loop {
            let flight = handshake.next_flight(&self.greeting());
            if handshake.receive(&self.exchange(line, &flight)?)?.is_some() {
                line.protocol.open(handshake.ciphers());
                return Ok(());
            }
        }
    }

    /// Sends one flight of a handshake, and returns the receiver's whole next flight.
    pub fn exchange(&mut self, line: &mut Line<F>, mut flight: &[u8]) -> Result<Vec<u8>, Goodbye> {
        line.flights.push(flight.into());
        loop {
            // An empty flight asks for the next part of the answer.
            let body = SenderProtocol::flight_message(std::mem::take(&mut flight));
            let trailer = line.protocol.request(0).expect("a credit");
            let message = [&line.tag.emit()[..], &body, &trailer.emit()].concat();
            let reply = self.ask(&mut line.connection, &message);
            if let Some(answer) = line.protocol.handle_handshake_reply(&reply)? {
                return Ok(answer);
            }
        }
    }

    /// Waits until the link has closed this connection.
    #[track_caller]
    pub fn awaits_hang_up(&mut self, line: &Line<F>, why: &str) {
        until(
            &format!("the link to hang up on {why}"),
            || matches!(self.fabric.event(), Some(FabricEvent::Failed(id, _)) if id == line.id),
        );
    }

    /// Answers the greeting of a sender that uses no TLS, and asks it for no credits.
    pub fn answer_greeting(
        &mut self,
        inlet: &F::InboundHandle,
        opening: &Opening<'_>,
        message: &mut [u8],
    ) {
        let mut handshake =
            Handshake::new(Side::Receiver, &Credentials::default(), opening, SystemTime::now())
                .unwrap();
        let mut protocol = ReceiverProtocol::new();
        let (mut body, mut records) = (&mut message[MESSAGE_HEADER..], Vec::new());
        protocol.take_trailer(&mut body).unwrap();
        let flight = protocol.handle_records(body.strip_prefix(&RECORDS_FOLLOW).unwrap());
        handshake.receive(&flight.expect("a flight")).unwrap().expect("a greeting");
        protocol.open(handshake.next_flight(&self.greeting()), None);
        protocol.reply(None, Acknowledgement::default(), &mut records);
        self.send_reply(inlet, &records);
    }

    /// Acknowledges a message that is the `count`th on its connection, if it asks for that, and posts its
    /// buffer again.
    pub fn acknowledge(&mut self, inlet: &F::InboundHandle, mut message: Buffer, count: u64) {
        let mut body = &mut message[MESSAGE_HEADER..];
        let trailer = Trailer::take(&mut body).unwrap();
        let next = trailer.sequence + u64::from(!body.is_empty());
        if self.has_own_queues {
            self.queue.post_own(inlet, Tag(0), message).unwrap();
        } else {
            self.queue.post_receive(&mut vec![message]).unwrap();
        }
        if trailer.wants_reply {
            let mut records = Vec::new();
            Record::Acknowledgement(Acknowledgement { next, count, window: 0 }).emit(&mut records);
            self.send_reply(inlet, &records);
        }
    }

    fn send_reply(&mut self, inlet: &F::InboundHandle, records: &[u8]) {
        let mut reply = self.sent_replies.pop().unwrap();
        reply.set_len(0);
        reply.extend(records);
        self.queue.post_reply(inlet, Tag(0), reply).unwrap();
    }

    /// Connects, doing `meanwhile` as it waits, and returns the reply too.
    #[cfg(feature = "verbs")]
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
        guard.ring(id).unwrap().map(SharedBuffer::new(buffer)).unwrap();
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
            let handled =
                guard.handle_tx_wc(wr_id, true, |mut sent| self.buffers.extend(sent.take()));
            matches!(handled, Handled::Completed(_))
        });
    }
}

fn misbehave<F: HostFabric>() {
    let mut end = End::<F>::open(9);
    let link = SocketAddr::from(([198, 51, 100, 1], 4755));
    let call = |end: &mut End<F>, n| end.call(n, link, &hello_from(9), &Credentials::default());
    let plain = frame(PACKET);

    let mut caller = call(&mut end, 0).unwrap();
    end.say(&mut caller.connection, &[1, 2]);
    end.awaits_hang_up(&caller, "a message that is shorter than a tag");

    let mut caller = call(&mut end, 1).unwrap();
    let unknown_tag = caller.tag.emit().map(|byte| !byte);
    end.say(&mut caller.connection, &[&unknown_tag[..], &plain, &trailer(0)].concat());
    end.awaits_hang_up(&caller, "an unknown tag");

    let mut caller = call(&mut end, 2).unwrap();
    let tag = caller.tag.emit();
    let beyond = Offload { checksum: Some(Checksum { start: 9000, offset: 6 }), segments: None };
    for message in [
        [&tag[..], &plain[..20], &trailer(0)].concat(),
        [
            &tag[..],
            &frame(b"\0 is no IP version"),
            &frame_header(PACKET.len(), beyond),
            PACKET,
            &plain,
            &trailer(1),
        ]
        .concat(),
        // Too long for any buffer. This ends the connection.
        vec![0; 70_000],
    ] {
        end.say(&mut caller.connection, &message);
    }
    end.awaits_hang_up(&caller, "a message that is too long");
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
