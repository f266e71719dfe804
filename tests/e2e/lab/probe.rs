//! A flood of numbered datagrams, and a check that none arrives changed, twice or out of order.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Node, until};

/// How far the sender runs ahead of what has arrived before it slows down.
const WINDOW: u64 = 48;

#[derive(Default)]
struct Shared {
    stop: AtomicBool,
    arrived: AtomicU64,
    /// The numbers of the last that was sent, and of the last that arrived.
    sent: AtomicU64,
    newest: AtomicU64,
}

pub struct Probe {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

/// Datagram `number`: small ones that are batched, and large ones that are not.
fn datagram(number: u64) -> Vec<u8> {
    let words = [1, 8, 170, 20, 1100, 3, 7000, 500][usize::try_from(number % 8).unwrap()];
    let words: Vec<_> = (0..words).map(|word| (number + (word << 48)).to_be_bytes()).collect();
    words.into_flattened()
}

impl Probe {
    /// From one link to another on this machine.
    pub fn start(from: &Node<'_>, to: &Node<'_>) -> Self {
        let receiver = to.within(|| UdpSocket::bind("0.0.0.0:0"));
        let target = SocketAddr::new(to.address(), receiver.local_addr().unwrap().port());
        Self::between(from.within(|| UdpSocket::bind("0.0.0.0:0")), target, receiver)
    }

    /// To `target`, which sends each back or is `receiver`'s address.
    pub fn between(sender: UdpSocket, target: SocketAddr, receiver: UdpSocket) -> Self {
        let shared = Arc::<Shared>::default();
        let (sending, receiving) = (Arc::clone(&shared), Arc::clone(&shared));
        let send = move || {
            for number in (1..).take_while(|_| !sending.stop.load(Relaxed)) {
                // It fails while the link is down.
                let _ = sender.send_to(&datagram(number), target);
                sending.sent.store(number, Relaxed);
                if number > sending.newest.load(Relaxed) + WINDOW {
                    thread::sleep(Duration::from_millis(1));
                }
            }
        };
        let receive = move || {
            receiver.set_read_timeout(Some(Duration::from_millis(50))).unwrap();
            rustix::net::sockopt::set_socket_recv_buffer_size_force(&receiver, 4 << 20).unwrap();
            let mut buffer = vec![0; 65536];
            while !receiving.stop.load(Relaxed) {
                let Ok(len) = receiver.recv(&mut buffer) else { continue };
                let number = u64::from_be_bytes(*buffer.first_chunk().unwrap());
                assert!(buffer[..len] == datagram(number), "datagram {number} is corrupt");
                let before = receiving.newest.swap(number, Relaxed);
                assert!(number > before, "datagram {number} came after {before}");
                receiving.arrived.fetch_add(1, Relaxed);
            }
        };
        Self { shared, threads: vec![thread::spawn(send), thread::spawn(receive)] }
    }

    /// Waits for a datagram that has yet to be sent.
    #[track_caller]
    pub fn flows(&self) {
        let sent = self.shared.sent.load(Relaxed);
        until("the probe to flow", || {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "the probe found a fault");
            self.shared.newest.load(Relaxed) > sent + 1
        });
    }

    /// Ends it, and says how many arrived.
    pub fn finish(mut self) -> u64 {
        self.flows();
        self.shared.stop.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().expect("the probe found a fault"));
        self.shared.arrived.load(Relaxed)
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
    }
}
