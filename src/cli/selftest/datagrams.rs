//! Numbered datagrams through the links. Unlike TCP, they hide no loss, repeat or reordering.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::net::sockopt::set_socket_recv_buffer_size_force;

use super::link::TestLink;
use super::pattern;

/// Each has a socket of its own, so that the kernel spreads them over the queues.
const FLOWS: usize = 4;
/// Some are batched, and some fill a buffer. There are seven, so that each flow gets them all.
const SIZES: [usize; 7] = [8, 64, 1400, 200, 9000, 60_000, 4000];
/// How long a silence lasts before the sender of a flood sends one more.
const SILENCE: Duration = Duration::from_millis(2);

/// How far the sender runs ahead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pace {
    /// So few are under way that a link has no reason to drop one.
    Gentle,
    /// Enough to keep the rings busy, and it does not wait for those that are lost.
    Flood,
}

/// Datagram `number` is that number, and then the pattern from a place of its own.
fn body(number: u64) -> &'static [u8] {
    let size = SIZES.get(remainder(number, SIZES.len())).unwrap_or(&0);
    pattern::at(number.wrapping_mul(4099), *size)
}

fn remainder(number: u64, divisor: usize) -> usize {
    usize::try_from(number % divisor as u64).unwrap_or(0)
}

/// What has arrived.
#[derive(Default)]
struct Arrivals {
    count: u64,
    /// The number of the newest in each flow.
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
            return Err(format!("datagram {number} is repeated or late: it came after {newest}"));
        }
        *newest = number;
        self.count += 1;
        Ok(())
    }
}

/// What the thread shares. These are statistics and a flag, and order no other memory.
#[derive(Default)]
struct Progress {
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
        receiver.set_read_timeout(Some(SILENCE))?;
        // Where this is not allowed, the usual size still holds a gentle pace.
        let _ = set_socket_recv_buffer_size_force(&receiver, 4 << 20);
        let open = |address| (0..FLOWS).map(|_| UdpSocket::bind((address, 0))).collect();
        Ok(Self { senders: from.open(open)?, target: receiver.local_addr()?, receiver })
    }

    fn send(&self, number: u64) {
        if let Some(sender) = self.senders.get(remainder(number, FLOWS)) {
            // It fails while the link is down, and the datagram then counts as lost.
            let _ = sender.send_to(&[&number.to_be_bytes(), body(number)].concat(), self.target);
        }
    }

    fn exchange(&self, pace: Pace, limit: u64, progress: &Progress) -> Result<(), String> {
        let (mut arrivals, mut buffer) = (Arrivals::default(), vec![0; 1 << 16]);
        let (mut sent, mut is_silent) = (0, false);
        while !progress.stop.load(Relaxed) && arrivals.count < limit {
            let allowed = match pace {
                Pace::Gentle => arrivals.count + 8,
                Pace::Flood if is_silent => sent + 1,
                Pace::Flood => arrivals.newest.iter().max().unwrap_or(&0).saturating_add(64),
            };
            while sent < allowed.min(limit) {
                sent += 1;
                progress.sent.store(sent, Relaxed);
                self.send(sent);
            }
            let len = self.receiver.recv(&mut buffer);
            is_silent = len.is_err();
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
pub(super) struct Datagrams {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<Result<(), String>>>,
}

impl Datagrams {
    /// It ends by itself at a fault, or when `limit` have arrived.
    pub(super) fn start(
        from: &TestLink,
        to: &TestLink,
        pace: Pace,
        limit: u64,
    ) -> Result<Self, String> {
        let cannot = |error| format!("cannot send datagrams: {error}");
        let sockets = Sockets::open(from, to).map_err(cannot)?;
        let progress = Arc::<Progress>::default();
        let shared = Arc::clone(&progress);
        let thread = thread::Builder::new().spawn(move || sockets.exchange(pace, limit, &shared));
        Ok(Self { progress, thread: Some(thread.map_err(cannot)?) })
    }

    pub(super) fn sent(&self) -> u64 {
        self.progress.sent.load(Relaxed)
    }

    pub(super) fn arrived(&self) -> u64 {
        self.progress.arrived.load(Relaxed)
    }

    /// Whether each flow has delivered one that was sent after the first `count`.
    pub(super) fn has_passed(&self, count: u64) -> bool {
        self.progress.reached.load(Relaxed) > count
    }

    pub(super) fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Ends it, and gives the fault that it has found.
    pub(super) fn stop(&mut self) -> Result<(), String> {
        self.progress.stop.store(true, Relaxed);
        let Some(thread) = self.thread.take() else { return Ok(()) };
        thread.join().map_err(|_| "a thread failed")?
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
    fn flows_may_overtake_each_other_but_none_may_repeat_or_turn_back() {
        assert_eq!(check(&[2, 1, 9, 6].map(datagram)), Ok(()));
        for numbers in [[5, 5], [5, 1]] {
            assert!(check(&numbers.map(datagram)).unwrap_err().contains("repeated or late"));
        }
    }

    #[test]
    fn a_changed_bit_or_length_is_found() {
        let whole = datagram(5);
        let mut wrong = vec![whole[..3].to_vec(), whole[..59_000].to_vec()];
        for place in [0, 7, 8, whole.len() - 1] {
            let mut changed = whole.clone();
            changed[place] ^= 1;
            wrong.push(changed);
        }
        for datagram in wrong {
            assert!(check(&[datagram]).unwrap_err().contains("corrupt"));
        }
    }
}
