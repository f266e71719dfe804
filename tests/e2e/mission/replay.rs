//! What a ring had not had confirmed is sent again. These tests need Soft-RoCE, since on tcp and on
//! iWARP a send is confirmed before it has arrived. They also need a shared receive queue, since a sender
//! with credits posts nothing that a stopped receiver would leave unconfirmed.

use std::net::UdpSocket;
use std::time::Duration;

use ibtun::api::Request;

use crate::lab::{Lab, Node, PATIENT, setting, until};

/// Numbered datagrams, each of which is a message of its own, and must arrive once and in order.
struct Datagrams {
    sender: UdpSocket,
    receiver: UdpSocket,
    sent: u32,
    received: u32,
}

fn datagram(number: u32) -> Vec<u8> {
    number.to_be_bytes().repeat(2000)
}

impl Datagrams {
    fn between(from: &Node<'_>, to: &Node<'_>) -> Self {
        let receiver = to.within(|| UdpSocket::bind("0.0.0.0:9"));
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&receiver, 16 << 20).unwrap();
        receiver.set_read_timeout(Some(Duration::from_mins(1))).unwrap();
        let sender = from.within(|| UdpSocket::bind("0.0.0.0:0"));
        sender.connect((to.address(), 9)).unwrap();
        Self { sender, receiver, sent: 0, received: 0 }
    }

    fn send(&mut self, count: u32) {
        for _ in 0..count {
            self.sender.send(&datagram(self.sent)).unwrap();
            self.sent += 1;
        }
    }

    fn receive_all(&mut self) {
        let mut buffer = [0; 9000];
        while self.received < self.sent {
            let len = self.receiver.recv(&mut buffer).expect("a datagram was lost");
            let (came, expected) = (&buffer[..len], self.received);
            assert!(came == datagram(expected), "{:?} came for {expected}", &came[..4]);
            self.received += 1;
        }
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_reset_with_sends_outstanding_loses_repeats_and_reorders_nothing() {
    let lab = Lab::new();
    let [a, b] = lab.mesh([PATIENT, &format!("{PATIENT} rxring 4")]);
    let (ask, endpoint) = (a.hotline(), b.endpoint().into());
    let reset = Request::ResetPeer { endpoint };
    let mut datagrams = Datagrams::between(&a, &b);
    datagrams.send(1);
    datagrams.receive_all();

    // A receiver that is out of buffers leaves most of these unconfirmed.
    b.freeze();
    datagrams.send(16);
    until("sends to be outstanding", || a.count("tx_slots", "in_flight") > 0);
    ask(&reset);
    b.thaw();
    datagrams.receive_all();
    assert!(a.count("messages", "replayed") > 0);

    for _ in 0..setting("IBTUN_TEST_TEARDOWNS", 30) {
        datagrams.send(16);
        ask(&reset);
        datagrams.send(4);
        datagrams.receive_all();
    }
    println!("{} datagrams; the sender's messages: {}", datagrams.sent, a.status()["messages"]);
    assert_eq!((a.count("drops", "teardown"), b.count("messages", "missed")), (0, 0));
}
