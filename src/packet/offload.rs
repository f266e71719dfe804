//! The virtio-net header: what a TUN device says about a packet's checksum and segments.

use std::num::NonZeroU16;

use super::Malformed;

/// The size of `struct virtio_net_hdr`.
pub const VIRTIO_HEADER: usize = 10;

const NEEDS_CHECKSUM: u8 = 1;
const ECN: u8 = 0x80;

/// The work that a device takes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offloads {
    /// Plain packets only.
    None,
    /// Checksums and TCP super-packets.
    Tcp,
    /// UDP super-packets too, which needs Linux 6.2.
    TcpAndUdp,
}

/// A checksum that so far covers only the pseudo-header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checksum {
    /// Where in the packet summing starts.
    pub start: u16,
    /// Where the result goes, from `start`.
    pub offset: u16,
}

/// What a super-packet holds. The values are virtio's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// TCP over IPv4.
    Tcp4 = 1,
    /// TCP over IPv6.
    Tcp6 = 4,
    /// UDP over either.
    Udp = 5,
}

/// How a super-packet divides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segments {
    /// What it holds.
    pub protocol: Protocol,
    /// Whether TCP's CWR flag is set, for the first segment only.
    pub ecn: bool,
    /// The payload bytes in each segment but the last.
    pub size: NonZeroU16,
}

/// The work that is still owed on a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    /// Its checksum, if that is unfinished.
    pub checksum: Option<Checksum>,
    /// Its segments, if it is a super-packet.
    pub segments: Option<Segments>,
}

impl Offload {
    /// Checks virtio's `flags` and `gso_type`, and its `gso_size`, `csum_start` and `csum_offset`.
    #[inline]
    pub fn from_fields(flags: u8, kind: u8, words: [u16; 3]) -> Result<Self, Malformed> {
        let [size, start, offset] = words;
        let checksum = (flags & NEEDS_CHECKSUM != 0).then_some(Checksum { start, offset });
        let protocol = match kind & !ECN {
            0 => return Ok(Self { checksum, segments: None }),
            1 => Protocol::Tcp4,
            4 => Protocol::Tcp6,
            5 => Protocol::Udp,
            _ => return Err(Malformed),
        };
        let size = NonZeroU16::new(size).ok_or(Malformed)?;
        Ok(Self { checksum, segments: Some(Segments { protocol, ecn: kind & ECN != 0, size }) })
    }

    /// The inverse of [`Self::from_fields`].
    #[inline]
    pub fn to_fields(self) -> (u8, u8, [u16; 3]) {
        let (flags, start, offset) =
            self.checksum.map_or((0, 0, 0), |sum| (NEEDS_CHECKSUM, sum.start, sum.offset));
        let (kind, size) = self.segments.map_or((0, 0), |Segments { protocol, ecn, size }| {
            (protocol as u8 | if ecn { ECN } else { 0 }, size.get())
        });
        (flags, kind, [size, start, offset])
    }

    /// Reads the header that a TUN device put before a packet.
    #[inline]
    pub fn parse(header: [u8; VIRTIO_HEADER]) -> Result<Self, Malformed> {
        let [flags, kind, _, _, s0, s1, c0, c1, o0, o1] = header;
        Self::from_fields(flags, kind, [[s0, s1], [c0, c1], [o0, o1]].map(u16::from_ne_bytes))
    }

    /// The header to write before a packet. `hdr_len` is only a hint, and is left to the kernel.
    #[inline]
    pub fn emit(self) -> [u8; VIRTIO_HEADER] {
        let (flags, kind, words) = self.to_fields();
        let [[s0, s1], [c0, c1], [o0, o1]] = words.map(u16::to_ne_bytes);
        [flags, kind, 0, 0, s0, s1, c0, c1, o0, o1]
    }

    /// Whether a device with these offloads takes the packet as it is.
    #[inline]
    pub fn suits(self, device: Offloads) -> bool {
        match device {
            Offloads::None => self == Self::default(),
            Offloads::Tcp => self.segments.is_none_or(|each| each.protocol != Protocol::Udp),
            Offloads::TcpAndUdp => true,
        }
    }
}
