//! The virtio-net header, in which a TUN device describes a packet's checksum and segmentation
//! offloads.

use std::num::NonZeroU16;

use super::Malformed;

/// The size of `struct virtio_net_hdr`.
pub const VIRTIO_HEADER: usize = 10;

const NEEDS_CHECKSUM: u8 = 1;
const ECN: u8 = 0x80;

/// The offloads that a device supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offloads {
    /// Plain packets only.
    None,
    /// Checksums and TCP super-packets.
    Tcp,
    /// UDP super-packets too, which needs Linux 6.2.
    TcpAndUdp,
}

impl Offloads {
    /// The same offloads, except for UDP super-packets.
    #[must_use]
    pub fn without_udp(self) -> Self {
        match self {
            Self::None => Self::None,
            Self::Tcp | Self::TcpAndUdp => Self::Tcp,
        }
    }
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

/// How a super-packet is divided into segments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segments {
    /// The protocol of the segments.
    pub protocol: Protocol,
    /// Whether TCP's CWR flag is set, for the first segment only.
    pub ecn: bool,
    /// The payload bytes in each segment but the last.
    pub size: NonZeroU16,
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
    /// Whether the checksum is unfinished.
    pub flags: u8,
    /// The [`Protocol`] of a super-packet with the ECN bit, or zero for a plain packet.
    pub gso_type: u8,
    /// See [`Segments::size`].
    pub gso_size: u16,
    /// See [`Checksum::start`].
    pub csum_start: u16,
    /// See [`Checksum::offset`].
    pub csum_offset: u16,
}

impl OffloadFields {
    /// Validates the fields. Fails if the protocol is unknown or the segment size is zero.
    #[inline]
    pub fn check(self) -> Result<Offload, Malformed> {
        let checksum = Checksum { start: self.csum_start, offset: self.csum_offset };
        let checksum = (self.flags & NEEDS_CHECKSUM != 0).then_some(checksum);
        let protocol = match self.gso_type & !ECN {
            0 => return Ok(Offload { checksum, segments: None }),
            1 => Protocol::Tcp4,
            4 => Protocol::Tcp6,
            5 => Protocol::Udp,
            _ => return Err(Malformed),
        };
        let ecn = self.gso_type & ECN != 0;
        let size = NonZeroU16::new(self.gso_size).ok_or(Malformed)?;
        Ok(Offload { checksum, segments: Some(Segments { protocol, ecn, size }) })
    }
}

impl Offload {
    /// [`OffloadFields::check`], for fields that are given in the order of the header.
    pub fn from_fields(flags: u8, gso_type: u8, words: [u16; 3]) -> Result<Self, Malformed> {
        let [gso_size, csum_start, csum_offset] = words;
        OffloadFields { flags, gso_type, gso_size, csum_start, csum_offset }.check()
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
        if let Some(Segments { protocol, ecn, size }) = self.segments {
            fields.gso_type = protocol as u8 | if ecn { ECN } else { 0 };
            fields.gso_size = size.get();
        }
        fields
    }

    /// Reads the header that a TUN device put before a packet.
    #[inline]
    pub fn parse(header: [u8; VIRTIO_HEADER]) -> Result<Self, Malformed> {
        let fields = OffloadFields {
            flags: header[0],
            gso_type: header[1],
            gso_size: u16::from_ne_bytes([header[4], header[5]]),
            csum_start: u16::from_ne_bytes([header[6], header[7]]),
            csum_offset: u16::from_ne_bytes([header[8], header[9]]),
        };
        fields.check()
    }

    /// The header to write before a packet. Bytes 2 and 3 are `hdr_len`, which is only a hint, and
    /// is left to the kernel.
    #[inline]
    pub fn emit(self) -> [u8; VIRTIO_HEADER] {
        let fields = self.to_fields();
        let mut header = [0; VIRTIO_HEADER];
        header[0] = fields.flags;
        header[1] = fields.gso_type;
        header[4..6].copy_from_slice(&fields.gso_size.to_ne_bytes());
        header[6..8].copy_from_slice(&fields.csum_start.to_ne_bytes());
        header[8..10].copy_from_slice(&fields.csum_offset.to_ne_bytes());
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
        match device {
            Offloads::None => self == Self::default(),
            Offloads::Tcp => self.segments.is_none_or(|each| each.protocol != Protocol::Udp),
            Offloads::TcpAndUdp => true,
        }
    }
}
