//! The virtio-net header, in which a TUN device describes a packet's checksum and segmentation
//! offloads.

use std::num::NonZeroU16;

use etherparse::{TcpHeaderSlice, UdpHeader};

use super::Malformed;

/// The size of `struct virtio_net_hdr_v1_hash_tunnel`. A kernel that does not know its later fields
/// skips them.
pub const VIRTIO_HEADER: usize = 24;

/// The offset of the checksum in a TCP header.
pub const TCP_CHECKSUM: usize = 16;
/// The offset of the checksum in a UDP header.
pub(super) const UDP_CHECKSUM: usize = 6;

/// The bits of `flags`.
const NEEDS_CHECKSUM: u8 = 1;
const TUNNEL_CHECKSUM: u8 = 8;
/// The bits of `gso_type` beside the [`Protocol`].
const TUNNEL_IPV4: u8 = 0x20;
const TUNNEL_IPV6: u8 = 0x40;
const ECN: u8 = 0x80;

/// The offloads that a device supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offloads {
    /// Checksums and TCP super-packets.
    pub tcp: bool,
    /// UDP super-packets, which need Linux 6.2.
    pub udp: bool,
    /// Those super-packets inside a UDP tunnel, which needs Linux 6.17.
    pub tunnels: bool,
}

impl Offloads {
    /// Plain packets only.
    pub const NONE: Self = Self { tcp: false, udp: false, tunnels: false };
    /// What every kernel supports.
    pub const TCP: Self = Self { tcp: true, ..Self::NONE };
    /// What the newest kernels support.
    pub const ALL: Self = Self { tcp: true, udp: true, tunnels: true };
}

/// The position of a partial checksum, which so far covers only the pseudo-header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checksum {
    /// The offset in the packet at which summing starts.
    pub start: u16,
    /// The offset of the checksum field, counted from `start`.
    pub offset: u16,
}

/// The protocol of a super-packet. The values are virtio's GSO types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// TCP over IPv4.
    Tcp4 = 1,
    /// TCP over IPv6.
    Tcp6 = 4,
    /// UDP over IPv4 or IPv6.
    Udp = 5,
}

/// The UDP tunnel around a super-packet, such as VXLAN or Geneve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunnel {
    /// Whether the outer packet is IPv6.
    pub is_ipv6: bool,
    /// Whether each segment gets an outer UDP checksum.
    pub has_checksum: bool,
    /// The distance from the inner IP header to the start of the checksum. It is 4 too large if the kernel has
    /// inserted a VLAN tag. The kernel's offset of the outer UDP header is not kept, because it is wrong for
    /// such a packet too, and may be wrong for one that GRO has made.
    pub inner_ip_len: u16,
}

/// How a super-packet is divided into segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segments {
    /// The protocol of the segments.
    pub protocol: Protocol,
    /// Whether TCP's CWR flag is set, for the first segment only.
    pub ecn: bool,
    /// The payload bytes in each segment but the last.
    pub size: NonZeroU16,
    /// The tunnel that the segments are in. The protocol and the checksum are then the inner ones.
    pub tunnel: Option<Tunnel>,
}

/// The checksumming and segmentation that a packet still needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    /// The checksum to complete, if it is partial.
    pub checksum: Option<Checksum>,
    /// How to segment the packet, if it is a super-packet.
    pub segments: Option<Segments>,
}

/// The raw fields of an [`Offload`], as they come from a TUN device or a peer, before validation.
/// The names are virtio's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OffloadFields {
    /// Whether the checksum is unfinished, and whether a tunnel has a checksum.
    pub flags: u8,
    /// The [`Protocol`] of a super-packet with the bits for ECN and tunnels, or zero for a plain packet.
    pub gso_type: u8,
    /// See [`Segments::size`].
    pub gso_size: u16,
    /// See [`Checksum::start`].
    pub csum_start: u16,
    /// See [`Checksum::offset`].
    pub csum_offset: u16,
    /// See [`Tunnel::inner_ip_len`].
    pub inner_ip_len: u16,
}

impl OffloadFields {
    /// Validates the fields. Fails if the protocol is unknown or the segment size is zero.
    #[inline]
    pub fn check(self) -> Result<Offload, Malformed> {
        let checksum = Checksum { start: self.csum_start, offset: self.csum_offset };
        let checksum = (self.flags & NEEDS_CHECKSUM != 0).then_some(checksum);
        let protocol = match self.gso_type & !(ECN | TUNNEL_IPV4 | TUNNEL_IPV6) {
            0 => return Ok(Offload { checksum, segments: None }),
            1 => Protocol::Tcp4,
            4 => Protocol::Tcp6,
            5 => Protocol::Udp,
            _ => return Err(Malformed),
        };
        let ecn = self.gso_type & ECN != 0;
        let size = NonZeroU16::new(self.gso_size).ok_or(Malformed)?;
        let tunnel = (self.gso_type & (TUNNEL_IPV4 | TUNNEL_IPV6) != 0).then_some(Tunnel {
            is_ipv6: self.gso_type & TUNNEL_IPV6 != 0,
            has_checksum: self.flags & TUNNEL_CHECKSUM != 0,
            inner_ip_len: self.inner_ip_len,
        });
        Ok(Offload { checksum, segments: Some(Segments { protocol, ecn, size, tunnel }) })
    }
}

impl Offload {
    /// [`OffloadFields::check`], for fields that are given in the order of the header.
    pub fn from_fields(flags: u8, gso_type: u8, words: [u16; 3]) -> Result<Self, Malformed> {
        let [gso_size, csum_start, csum_offset] = words;
        OffloadFields { flags, gso_type, gso_size, csum_start, csum_offset, inner_ip_len: 0 }
            .check()
    }

    /// Converts to the raw fields.
    #[inline]
    pub fn to_fields(self) -> OffloadFields {
        let mut fields = OffloadFields::default();
        if let Some(Checksum { start, offset }) = self.checksum {
            fields.flags = NEEDS_CHECKSUM;
            fields.csum_start = start;
            fields.csum_offset = offset;
        }
        if let Some(Segments { protocol, ecn, size, tunnel }) = self.segments {
            fields.gso_type = protocol as u8 | if ecn { ECN } else { 0 };
            fields.gso_size = size.get();
            if let Some(Tunnel { is_ipv6, has_checksum, inner_ip_len }) = tunnel {
                fields.flags |= if has_checksum { TUNNEL_CHECKSUM } else { 0 };
                fields.gso_type |= if is_ipv6 { TUNNEL_IPV6 } else { TUNNEL_IPV4 };
                fields.inner_ip_len = inner_ip_len;
            }
        }
        fields
    }

    /// Reads the header that a TUN device put before a packet.
    #[inline]
    pub fn parse(header: [u8; VIRTIO_HEADER]) -> Result<Self, Malformed> {
        let csum_start = u16::from_ne_bytes([header[6], header[7]]);
        let inner_ip = u16::from_le_bytes([header[22], header[23]]);
        let fields = OffloadFields {
            inner_ip_len: csum_start.wrapping_sub(inner_ip),
            flags: header[0],
            gso_type: header[1],
            gso_size: u16::from_ne_bytes([header[4], header[5]]),
            csum_start,
            csum_offset: u16::from_ne_bytes([header[8], header[9]]),
        };
        fields.check()
    }

    /// The header to write before a packet. Bytes 2 and 3 are `hdr_len`, which is only a hint. The kernel
    /// accepts a tunnel's super-packet only after [`set_tunnel_offsets`] has completed its header.
    #[inline]
    pub fn emit(self) -> [u8; VIRTIO_HEADER] {
        let fields = self.to_fields();
        let mut header = [0; VIRTIO_HEADER];
        header[0] = fields.flags;
        header[1] = fields.gso_type;
        header[4..6].copy_from_slice(&fields.gso_size.to_ne_bytes());
        header[6..8].copy_from_slice(&fields.csum_start.to_ne_bytes());
        header[8..10].copy_from_slice(&fields.csum_offset.to_ne_bytes());
        if self.segments.is_some_and(|segments| segments.tunnel.is_some()) {
            set_tunnel_offsets(&mut header, 0, fields.csum_start.wrapping_sub(fields.inner_ip_len));
        }
        header
    }

    /// The same offloads, with offsets adjusted for removing a header of `len` bytes from the
    /// packet.
    #[must_use]
    pub fn after(self, len: usize) -> Self {
        let len = u16::try_from(len).unwrap_or(u16::MAX);
        let moved = |old: Checksum| Checksum { start: old.start.saturating_sub(len), ..old };
        Self { checksum: self.checksum.map(moved), ..self }
    }

    /// Whether a device with these offloads accepts the packet without any work in software.
    #[inline]
    pub fn suits(self, device: Offloads) -> bool {
        let Some(Segments { protocol, tunnel, .. }) = self.segments else {
            return device.tcp || self.checksum.is_none();
        };
        let has_protocol = if protocol == Protocol::Udp { device.udp } else { device.tcp };
        has_protocol && (device.tunnels || tunnel.is_none())
    }
}

/// Writes the length of all of a packet's headers into its virtio-net header.
#[inline]
pub fn set_header_len(header: &mut [u8; VIRTIO_HEADER], len: u16) {
    header[2..4].copy_from_slice(&len.to_ne_bytes());
}

/// The length of the headers that each segment of a super-packet repeats.
#[inline]
pub fn headers_len(packet: &[u8], offload: Offload) -> usize {
    let network_header = offload.checksum.map_or(0, |checksum| checksum.start.into());
    let transport_header = match offload.segments.map(|segments| segments.protocol) {
        None | Some(Protocol::Udp) => UdpHeader::LEN,
        Some(Protocol::Tcp4 | Protocol::Tcp6) => {
            let transport = packet.get(network_header..).unwrap_or_default();
            TcpHeaderSlice::from_slice(transport).map_or(0, |header| header.slice().len())
        }
    };
    network_header + transport_header
}

/// Writes the offsets of a tunnel's outer UDP header and inner IP header into a virtio-net header.
#[inline]
pub fn set_tunnel_offsets(header: &mut [u8; VIRTIO_HEADER], outer_udp: u16, inner_ip: u16) {
    header[20..22].copy_from_slice(&outer_udp.to_le_bytes());
    header[22..24].copy_from_slice(&inner_ip.to_le_bytes());
}
