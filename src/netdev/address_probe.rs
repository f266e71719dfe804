//! Duplicate address detection: asks an Ethernet segment whether another host has an address,
//! before this host takes it.
//!
//! IPv4 uses an ARP probe (RFC 5227), and IPv6 a neighbour solicitation (RFC 4862). Neither has a
//! source address, so they change no host's neighbour table.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;

use etherparse::{Icmpv6Type, PacketBuilder};
use socket2::{Domain, Socket, Type};

use crate::packet::MacAddress;

const ARP: u16 = 0x0806;
const IPV6: u16 = 0x86dd;
const ICMPV6: u8 = 58;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
/// The most frames that one call reads. A limit is needed because an IPv6 probe's socket receives
/// all of the device's IPv6 traffic.
const MAX_FRAMES: usize = 1024;

/// A frame from another host about the probed address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeReply {
    /// The host with this MAC address already has the address.
    Holder(MacAddress),
    /// The host with this MAC address is probing for the same address.
    Rival(MacAddress),
}

/// A packet socket that probes for one address.
pub struct AddressProbe {
    socket: Socket,
    address: IpAddr,
}

impl AddressProbe {
    /// Opens a probe on a device in this thread's namespace. This needs `CAP_NET_RAW`.
    pub fn open(device: u32, address: IpAddr) -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        let socket_address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET.try_into().map_err(io::Error::other)?,
            sll_protocol: if address.is_ipv4() { ARP } else { IPV6 }.to_be(),
            sll_ifindex: device.cast_signed(),
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let size = size_of_val(&socket_address).try_into().map_err(io::Error::other)?;
        // SAFETY: the kernel reads `size` bytes, which is exactly the struct, and keeps no pointer.
        match unsafe { libc::bind(socket.as_raw_fd(), (&raw const socket_address).cast(), size) } {
            0 => Ok(Self { socket, address }),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Sends one probe from the device's MAC address.
    pub fn send(&self, from: MacAddress) -> io::Result<()> {
        let frame = match self.address {
            IpAddr::V4(address) => arp_probe(from, address),
            IpAddr::V6(address) => solicitation(from, address)?,
        };
        self.socket.send(&frame).map(drop)
    }

    /// The replies that have arrived since the last call.
    pub fn replies(&self) -> Vec<ProbeReply> {
        let (mut replies, mut frame) = (Vec::new(), [0; 128]);
        for _ in 0..MAX_FRAMES {
            let Ok(length) = (&self.socket).read(&mut frame) else { break };
            replies.extend(frame.get(..length).and_then(|frame| parse(frame, self.address)));
        }
        replies
    }
}

fn arp_probe(from: MacAddress, address: Ipv4Addr) -> Vec<u8> {
    const REQUEST_FOR_IPV4: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
    let header: [&[u8]; _] = [&[0xff; 6], &from.0, &ARP.to_be_bytes(), &REQUEST_FOR_IPV4];
    let addresses: [&[u8]; _] = [&from.0, &[0; 4], &[0; 6], &address.octets()];
    [header.concat(), addresses.concat()].concat()
}

fn solicitation(from: MacAddress, address: Ipv6Addr) -> io::Result<Vec<u8>> {
    let [.., high, middle, low] = address.octets();
    let group = [0xff, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0xff, high, middle, low];
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(from.0, [0x33, 0x33, 0xff, high, middle, low])
        .ipv6([0; 16], group, u8::MAX)
        .icmpv6(Icmpv6Type::Unknown { type_u8: SOLICITATION, code_u8: 0, bytes5to8: [0; 4] })
        .write(&mut frame, &address.octets())
        .map_err(io::Error::other)?;
    Ok(frame)
}

fn parse(frame: &[u8], address: IpAddr) -> Option<ProbeReply> {
    let sender_mac = MacAddress(frame.get(6..12)?.try_into().ok()?);
    let (is_holder, is_rival) = match address {
        IpAddr::V4(address) => {
            let (sender, target) = (frame.get(28..32)?, frame.get(38..42)?);
            (sender == address.octets(), sender == [0; 4] && target == address.octets())
        }
        IpAddr::V6(address) => {
            if *frame.get(20)? != ICMPV6 || frame.get(62..78)? != address.octets() {
                return None;
            }
            let (source, kind) = (frame.get(22..38)?, *frame.get(54)?);
            (kind == ADVERTISEMENT, kind == SOLICITATION && source == [0; 16])
        }
    };
    let holder = is_holder.then_some(ProbeReply::Holder(sender_mac));
    holder.or(is_rival.then_some(ProbeReply::Rival(sender_mac)))
}
