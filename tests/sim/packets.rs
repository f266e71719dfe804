//! Numbered test packets, and the checks on each packet that is delivered.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ibtun::packet::{Mode, VIRTIO_HEADER};

use crate::topology::HOSTS;

/// The packets from one queue of a host to another host. If `to` is `HOSTS`, they are multicast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    pub from: usize,
    pub queue: usize,
    pub to: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub sent: u32,
    pub delivered: u32,
    pub newest: u32,
}

#[derive(Default)]
pub struct Flows {
    pub mode: Mode,
    pub unicast: BTreeMap<Flow, Tally>,
    /// A tally for each multicast flow and each host that it should reach.
    multicast: BTreeMap<(Flow, usize), Tally>,
}

const DONT_FRAGMENT: u8 = 0x40;

const ETHERNET_HEADER: usize = 14;

fn byte(n: usize) -> u8 {
    n.try_into().unwrap()
}

pub fn inner_address(host: usize) -> IpAddr {
    [10, 9, 0, byte(host + 1)].into()
}

fn mac_address(host: usize) -> [u8; 6] {
    [if host == HOSTS { 1 } else { 2 }, 0, 0, 0, 0, byte(host + 1)]
}

/// Builds a packet: a virtio-net header, in Ethernet mode an Ethernet header, an IPv4 header, the flow,
/// the number, and a filler that depends on the number.
fn packet(mode: Mode, flow: Flow, number: u32) -> Vec<u8> {
    let len = [28_u16, 28, 90, 1500, 2100, 2100, 2100, 9000][number as usize % 8];
    let len = if number % 61 == 60 { 65520 } else { len };
    let ([high, low], [.., fill]) = (len.to_be_bytes(), number.to_be_bytes());
    let flags = if number.is_multiple_of(3) { DONT_FRAGMENT } else { 0 };
    let mut packet = vec![0; VIRTIO_HEADER];
    if mode == Mode::Ethernet {
        packet.extend([mac_address(flow.to), mac_address(flow.from)].as_flattened());
        packet.extend([8, 0]);
    }
    let start = packet.len();
    packet.extend([0x45, 0, high, low, 0, 0, flags, 0, 64, 253, 0, 0]);
    packet.extend([10, 9, 0, byte(flow.from + 1)]);
    packet.extend([if flow.to == HOSTS { 239 } else { 10 }, 9, 0]);
    packet.extend([flow.to + 1, flow.from, flow.queue, flow.to, 0].map(byte));
    packet.extend(number.to_be_bytes());
    packet.resize(start + usize::from(len), fill);
    packet
}

impl Flows {
    /// The IP packet in what a worker has written to its device.
    fn ip_packet<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[VIRTIO_HEADER + if self.mode == Mode::Ethernet { ETHERNET_HEADER } else { 0 }..]
    }

    /// Whether a link with this MTU must refuse a packet.
    pub fn is_too_big(&self, bytes: &[u8], mtu: u16) -> bool {
        let packet = self.ip_packet(bytes);
        packet.len() > mtu.into() && packet[6] == DONT_FRAGMENT && packet[16] == 10
    }

    /// The ICMP code of a packet, or `None` if it is not ICMP.
    pub fn icmp_code(&self, bytes: &[u8]) -> Option<u8> {
        let packet = self.ip_packet(bytes);
        (packet[9] == 1).then(|| packet[21])
    }

    pub fn next(&mut self, flow: Flow) -> Vec<u8> {
        if flow.to == HOSTS {
            let others = (0..HOSTS).filter(|&host| host != flow.from);
            let numbers = others.map(|host| {
                let tally = self.multicast.entry((flow, host)).or_default();
                tally.sent += 1;
                tally.sent
            });
            return packet(self.mode, flow, numbers.max().unwrap());
        }
        let tally = self.unicast.entry(flow).or_default();
        tally.sent += 1;
        packet(self.mode, flow, tally.sent)
    }

    /// How many copies of multicast packets have arrived, and how many have not.
    pub fn copies(&self) -> (u64, u64) {
        let sum = |of: fn(&Tally) -> u32| self.multicast.values().map(|it| u64::from(of(it))).sum();
        (sum(|it| it.delivered), sum(|it| it.sent - it.delivered))
    }

    /// Checks a delivered packet for its order and for repetition (invariants 7 and 12), and for the corruption that a breach
    /// of invariant 2 would cause.
    pub fn deliver(&mut self, host: usize, bytes: &[u8]) {
        let [from, queue, to, _, number @ ..] =
            *self.ip_packet(bytes)[20..].first_chunk::<8>().unwrap();
        let flow = Flow { from: from.into(), queue: queue.into(), to: to.into() };
        let number = u32::from_be_bytes(number);
        assert!(bytes == packet(self.mode, flow, number), "a packet is corrupt");
        // A frame is flooded until the place of its destination has been learned.
        if self.mode == Mode::Ethernet && ![host, HOSTS].contains(&flow.to) {
            return;
        }
        let tally = if flow.to == host {
            self.unicast.get_mut(&flow)
        } else {
            self.multicast.get_mut(&(flow, host))
        };
        let tally = tally.expect("a packet has reached the wrong host");
        assert!(number > tally.newest, "{flow:?}: {number} came after {}", tally.newest);
        tally.newest = number;
        tally.delivered += 1;
    }
}
