//! A steady stream of numbered datagrams, every one of which must arrive once and in order.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{Node, eventually};

/// The sender pauses while this many are on their way, so that a slow machine overflows no queue.
const WINDOW: u64 = 64;
const INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Progress {
    stop: AtomicBool,
    sent: AtomicU64,
    arrived: AtomicU64,
}

pub struct Lossless {
    name: String,
    progress: Arc<Progress>,
    thread: JoinHandle<()>,
}

impl Lossless {
    /// Starts the stream, and waits until it flows.
    #[track_caller]
    pub fn start(from: &Node<'_>, to: &Node<'_>) -> Self {
        let source = from.address();
        let sender = from.within(|| UdpSocket::bind((source, 0)));
        let receiver = to.within(|| UdpSocket::bind("0.0.0.0:0"));
        let target = SocketAddr::new(to.address(), receiver.local_addr().unwrap().port());
        receiver.set_nonblocking(true).unwrap();

        let name = format!("the stream from link {} to link {}", from.n, to.n);
        let progress = Arc::<Progress>::default();
        let shared = Arc::clone(&progress);
        let work = move || {
            let (mut sent, mut arrived, mut number) = (0_u64, 0, [0; 8]);
            while !shared.stop.load(SeqCst) {
                if sent < arrived + WINDOW {
                    sender.send_to(&sent.to_be_bytes(), target).unwrap();
                    sent += 1;
                    shared.sent.store(sent, SeqCst);
                }
                thread::sleep(INTERVAL);
                while receiver.recv(&mut number).is_ok() {
                    assert_eq!(
                        u64::from_be_bytes(number),
                        arrived,
                        "a datagram is out of sequence"
                    );
                    arrived += 1;
                    shared.arrived.store(arrived, SeqCst);
                }
            }
        };
        let thread = thread::Builder::new().name(name.clone()).spawn(work).unwrap();
        let stream = Self { name, progress, thread };
        stream.has_lost_nothing();
        stream
    }

    /// One stream in each direction.
    #[track_caller]
    pub fn both_ways(one: &Node<'_>, other: &Node<'_>) -> [Self; 2] {
        [Self::start(one, other), Self::start(other, one)]
    }

    /// Waits until all datagrams that were sent so far, and some more, have arrived.
    #[track_caller]
    pub fn has_lost_nothing(&self) {
        let goal = self.progress.sent.load(SeqCst) + 20;
        let is_intact = eventually(|| match self.progress.arrived.load(SeqCst) {
            _ if self.thread.is_finished() => Ok(false),
            arrived if arrived >= goal => Ok(true),
            arrived => Err(format!("datagram {arrived} of {}", self.name)),
        });
        assert!(is_intact, "{} has lost, repeated or reordered a datagram", self.name);
    }
}

impl Drop for Lossless {
    fn drop(&mut self) {
        self.progress.stop.store(true, SeqCst);
    }
}
