//! Numbered datagrams at a steady pace, of which none may be lost, repeated or reordered.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::{Node, until};

/// The size of each datagram.
const SIZE: usize = 1400;
/// A sender that has fallen behind its pace catches up by at most this many datagrams.
const LONGEST_BURST: u32 = 64;

#[derive(Default)]
struct Tally {
    stop: AtomicBool,
    sent: AtomicU32,
    arrived: AtomicU32,
}

/// It ends when it is dropped.
pub struct Paced {
    tally: Arc<Tally>,
    sender: JoinHandle<()>,
    receiver: JoinHandle<()>,
}

fn datagram(number: u32) -> Vec<u8> {
    number.to_be_bytes().repeat(SIZE / 4)
}

impl Paced {
    /// Sends this many kilobits a second from one link to another on this machine.
    pub fn start(from: &Node<'_>, to: &Node<'_>, kilobits: u64) -> Self {
        let [sender, receiver] = [from, to].map(|it| it.within(|| UdpSocket::bind("0.0.0.0:9")));
        Self::between(sender, (to.address(), 9).into(), receiver, kilobits)
    }

    /// Sends to a link on any machine, which sends each datagram back.
    pub fn with_echo(from: &Node<'_>, to: &Node<'_>, kilobits: u64) -> Self {
        // There must be room for all that has waited for a new ring.
        to.lab.sh.run("sysctl -qw net.core.rmem_max=4000000");
        to.spawn(&format!("socat -u UDP-RECV:7,rcvbuf=4000000 UDP-SENDTO:{}:9", from.address()));
        until("the echo", || to.run("cat /proc/net/udp").contains(":0007 "));
        let socket = from.within(|| UdpSocket::bind("0.0.0.0:9"));
        Self::between(socket.try_clone().unwrap(), (to.address(), 7).into(), socket, kilobits)
    }

    fn between(sender: UdpSocket, target: SocketAddr, receiver: UdpSocket, kilobits: u64) -> Self {
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&receiver, 64 << 20).unwrap();
        receiver.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        let gap = Duration::from_nanos(SIZE as u64 * 8_000_000 / kilobits);
        let tally = Arc::<Tally>::default();
        let (sending, receiving) = (Arc::clone(&tally), Arc::clone(&tally));
        let send = move || {
            let mut due = Instant::now();
            while !sending.stop.load(Relaxed) {
                sender.send_to(&datagram(sending.sent.fetch_add(1, Relaxed)), target).unwrap();
                let now = Instant::now();
                due = (due + gap).max(now.checked_sub(gap * LONGEST_BURST).unwrap());
                thread::sleep(due - now);
            }
        };
        let receive = move || {
            let mut buffer = [0; 2 * SIZE];
            while Arc::strong_count(&receiving) > 1 {
                let Ok(len) = receiver.recv(&mut buffer) else { continue };
                let (expected, number) =
                    (receiving.arrived.load(Relaxed), *buffer.first_chunk().unwrap());
                assert!(
                    buffer[..len] == datagram(expected),
                    "{} came for {expected}",
                    u32::from_be_bytes(number)
                );
                receiving.arrived.store(expected + 1, Relaxed);
            }
        };
        Self { tally, sender: thread::spawn(send), receiver: thread::spawn(receive) }
    }

    /// Waits until this many have arrived. Returns false if one was not the next.
    fn awaits(&self, count: u32) -> bool {
        until("datagrams", || {
            self.receiver.is_finished() || self.tally.arrived.load(Relaxed) >= count
        });
        !self.receiver.is_finished()
    }

    /// Waits for a few datagrams that have yet to be sent. Returns false if one was not the next.
    pub fn flows(&self) -> bool {
        self.awaits(self.tally.sent.load(Relaxed) + 4)
    }

    /// Ends it, and returns how many arrived.
    pub fn finish(self) -> u32 {
        self.tally.stop.store(true, Relaxed);
        until("the sender", || self.sender.is_finished());
        let sent = self.tally.sent.load(Relaxed);
        assert!(self.awaits(sent));
        sent
    }
}

impl Drop for Paced {
    fn drop(&mut self) {
        self.tally.stop.store(true, Relaxed);
    }
}
