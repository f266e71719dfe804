//! Sends numbered UDP datagrams through the links. Unlike TCP, they hide no loss, duplication or
//! reordering.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::net::sockopt::set_socket_recv_buffer_size_force;

use super::pattern_at;
use crate::cli::selftest::link::TestLink;

/// The number of flows. Each has its own socket, so that the kernel spreads them over the queues.
const FLOWS: usize = 4;
/// The sizes of the datagrams. Small ones share a message, and large ones fill a buffer. The number
/// of sizes has no common factor with [`FLOWS`], so each flow gets every size.
const SIZES: [usize; 7] = [8, 64, 1400, 200, 9000, 60_000, 4000];
/// If nothing arrives for this long, the sender of a flood sends one more datagram.
const RECEIVE_TIMEOUT: Duration = Duration::from_millis(2);

/// How far the sender may run ahead of the receiver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::cli::selftest) enum Pace {
    /// So few datagrams are in flight that a link has no reason to drop one.
    Lossless,
    /// Enough datagrams are in flight to keep the rings busy. The sender does not wait for lost
    /// ones.
    Flood,
}

/// The bytes that follow the number in a datagram. Each datagram takes them from a different
/// position of the pattern.
fn body(number: u64) -> &'static [u8] {
    let size = SIZES.get(remainder(number, SIZES.len())).unwrap_or(&0);
    pattern_at(number.wrapping_mul(4099), *size)
}

fn remainder(number: u64, divisor: usize) -> usize {
    usize::try_from(number % divisor as u64).unwrap_or(0)
}

/// What has arrived.
#[derive(Default)]
struct Arrivals {
    count: u64,
    /// For each flow, the number of the newest datagram.
    newest: [u64; FLOWS],
}

impl Arrivals {
    fn check(&mut self, datagram: &[u8]) -> Result<(), String> {
        let corrupt = || format!("a datagram of {} bytes is corrupt", datagram.len());
        let (number, rest) = datagram.split_first_chunk().ok_or_else(corrupt)?;
        let number = u64::from_be_bytes(*number);
        if rest != body(number) {
            return Err(corrupt());
        }
        let newest = self.newest.get_mut(remainder(number, FLOWS)).ok_or_else(corrupt)?;
        if number <= *newest {
            return Err(format!(
                "datagram {number} is duplicated or out of order: it arrived after datagram {newest}"
            ));
        }
        *newest = number;
        self.count += 1;
        Ok(())
    }
}

/// The state that the thread shares with its owner. All accesses are relaxed: these are statistics
/// and a flag, and they order no other memory.
#[derive(Default)]
struct DatagramProgress {
    stop: AtomicBool,
    sent: AtomicU64,
    arrived: AtomicU64,
    /// Every flow has delivered this number or a later one.
    reached: AtomicU64,
}

struct Sockets {
    senders: Vec<UdpSocket>,
    receiver: UdpSocket,
    target: SocketAddr,
}

impl Sockets {
    fn open(from: &TestLink, to: &TestLink) -> io::Result<Self> {
        let receiver = to.open(|address| UdpSocket::bind((address, 0)))?;
        receiver.set_read_timeout(Some(RECEIVE_TIMEOUT))?;
        // If this is not permitted, the default size is still enough for `Pace::Lossless`.
        let _ = set_socket_recv_buffer_size_force(&receiver, 4 << 20);
        let open = |address| (0..FLOWS).map(|_| UdpSocket::bind((address, 0))).collect();
        Ok(Self { senders: from.open(open)?, target: receiver.local_addr()?, receiver })
    }

    fn send(&self, number: u64) {
        if let Some(sender) = self.senders.get(remainder(number, FLOWS)) {
            // Sending fails while the link is down. The datagram then counts as lost.
            let _ = sender.send_to(&[&number.to_be_bytes(), body(number)].concat(), self.target);
        }
    }

    fn exchange(&self, pace: Pace, limit: u64, progress: &DatagramProgress) -> Result<(), String> {
        let (mut arrivals, mut buffer) = (Arrivals::default(), vec![0; 1 << 16]);
        let (mut sent, mut has_timed_out) = (0, false);
        while !progress.stop.load(Relaxed) && arrivals.count < limit {
            let allowed = match pace {
                Pace::Lossless => arrivals.count + 8,
                Pace::Flood if has_timed_out => sent + 1,
                Pace::Flood => arrivals.newest.iter().max().unwrap_or(&0).saturating_add(64),
            };
            while sent < allowed.min(limit) {
                sent += 1;
                progress.sent.store(sent, Relaxed);
                self.send(sent);
            }
            let len = self.receiver.recv(&mut buffer);
            has_timed_out = len.is_err();
            if let Ok(len) = len {
                arrivals.check(buffer.get(..len).unwrap_or_default())?;
                progress.arrived.store(arrivals.count, Relaxed);
                progress.reached.store(*arrivals.newest.iter().min().unwrap_or(&0), Relaxed);
            }
        }
        Ok(())
    }
}

/// A thread that sends datagrams one way, and checks those that arrive.
pub(in crate::cli::selftest) struct Datagrams {
    progress: Arc<DatagramProgress>,
    thread: Option<JoinHandle<Result<(), String>>>,
}

impl Datagrams {
    /// Starts the thread. It stops by itself at a fault, or when `limit` datagrams have arrived.
    pub(in crate::cli::selftest) fn start(
        from: &TestLink,
        to: &TestLink,
        pace: Pace,
        limit: u64,
    ) -> Result<Self, String> {
        let cannot = |error| format!("cannot send datagrams: {error}");
        let sockets = Sockets::open(from, to).map_err(cannot)?;
        let progress = Arc::<DatagramProgress>::default();
        let shared = Arc::clone(&progress);
        let thread = thread::Builder::new().spawn(move || sockets.exchange(pace, limit, &shared));
        Ok(Self { progress, thread: Some(thread.map_err(cannot)?) })
    }

    pub(in crate::cli::selftest) fn sent(&self) -> u64 {
        self.progress.sent.load(Relaxed)
    }

    pub(in crate::cli::selftest) fn arrived(&self) -> u64 {
        self.progress.arrived.load(Relaxed)
    }

    /// Whether each flow has delivered a datagram with a number above `count`.
    pub(in crate::cli::selftest) fn has_passed(&self, count: u64) -> bool {
        self.progress.reached.load(Relaxed) > count
    }

    pub(in crate::cli::selftest) fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Stops the thread. Fails if the thread has found a fault.
    pub(in crate::cli::selftest) fn stop(&mut self) -> Result<(), String> {
        self.progress.stop.store(true, Relaxed);
        let Some(thread) = self.thread.take() else { return Ok(()) };
        thread.join().map_err(|_| "a thread of the test has panicked")?
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        let _ = self.stop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn datagram(number: u64) -> Vec<u8> {
        [&number.to_be_bytes(), body(number)].concat()
    }

    fn check(datagrams: &[Vec<u8>]) -> Result<(), String> {
        let mut arrivals = Arrivals::default();
        datagrams.iter().try_for_each(|datagram| arrivals.check(datagram))
    }

    #[test]
    fn duplicates_and_reordering_are_faults_only_within_a_flow() {
        assert_eq!(check(&[2, 1, 9, 6].map(datagram)), Ok(()));
        for numbers in [[5, 5], [5, 1]] {
            assert!(
                check(&numbers.map(datagram)).unwrap_err().contains("duplicated or out of order")
            );
        }
    }

    #[test]
    fn a_changed_bit_or_length_is_found() {
        let whole = datagram(5);
        let mut wrong = vec![whole[..3].to_vec(), whole[..59_000].to_vec()];
        for offset in [0, 7, 8, whole.len() - 1] {
            let mut changed = whole.clone();
            changed[offset] ^= 1;
            wrong.push(changed);
        }
        for datagram in wrong {
            assert!(check(&[datagram]).unwrap_err().contains("corrupt"));
        }
    }
}
