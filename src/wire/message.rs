//! The format of a message: the tag of its connection, then one frame for each whole packet.
//!
//! ```text
//! message  │ tag (4) │ frame │ frame │ … [│ zeros (4) │ record │ …] │ trailer (8) │
//!
//! frame    0        4       5          6          8            10            12       14      24
//!          │ length │ flags │ gso_type │ gso_size │ csum_start │ csum_offset │ tunnel │ zeros │ packet
//! ```
//!
//! A frame's header is as long as a virtio-net header, so that either can replace the other in place.
//!
//! The trailer comes last so that it can be added just before the message is posted, when no more
//! frames can be appended.

use crate::packet::{Malformed, Offload, OffloadFields, VIRTIO_HEADER};

/// The size of a message's header, which comes before the first frame.
pub const MESSAGE_HEADER: usize = 4;
/// The size of a frame's header, which comes before each packet.
pub const FRAME_HEADER: usize = VIRTIO_HEADER;
/// Where the first packet of a message starts.
pub const FIRST_PACKET: usize = MESSAGE_HEADER + FRAME_HEADER;
/// The size of the trailer at the end of a message.
pub const TRAILER: usize = 8;
/// The size of the seal, which follows the trailer on an encrypted connection.
pub const SEAL: usize = 24;
/// The last byte of a seal.
pub(super) const SEALED: u8 = 0x80;
/// In the place of a frame's length, this value says that the rest of the message consists of
/// records.
pub const RECORDS_FOLLOW: [u8; 4] = [0; 4];
/// The size of the longest reply. A reply consists only of records.
pub const MAX_REPLY: usize = 1152;
/// The size of the longest flight of a handshake. A chain of three RSA certificates needs about 7 KB.
pub const MAX_FLIGHT: usize = 32 << 10;
/// The longest IP packet: an IPv6 header and a full payload.
pub const MAX_PACKET: usize = 40 + 65535;
/// The size of every buffer, and so of the longest message. It is larger than any packet needs, so
/// a truncated read from the device cannot be mistaken for a whole packet.
pub const BUFFER_SIZE: usize = 65536 + 128;

const _: () = assert!(BUFFER_SIZE > FIRST_PACKET + MAX_PACKET + TRAILER + SEAL);
const _: () = assert!(FRAME_HEADER > TRAILER);

/// Identifies a connection in each message. The receiver chooses it, and it is opaque to the
/// sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(pub u32);

impl Tag {
    /// Splits a message into its tag and its body.
    #[inline]
    pub fn parse(message: &mut [u8]) -> Result<(Self, &mut [u8]), Malformed> {
        let (tag, frames) = message.split_first_chunk_mut().ok_or(Malformed)?;
        Ok((Self(u32::from_be_bytes(*tag)), frames))
    }

    /// The bytes with which a message starts.
    #[inline]
    pub fn emit(self) -> [u8; MESSAGE_HEADER] {
        self.0.to_be_bytes()
    }
}

/// The end of a message: a sequence number of 7 bytes, and a byte of flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent flags on the wire")]
pub struct Trailer {
    /// Numbers the messages with frames from one worker to one peer, across their connections. A
    /// message of the handshake carries the number that the next new message will get.
    pub sequence: u64,
    /// Flag 1: the sender asks for a reply, and has posted a buffer for it.
    pub wants_reply: bool,
    /// Flag 2: the sender has had to wait for a credit since its last message.
    pub has_waited: bool,
    /// Flag 4: the sender keeps no message with a lower number, so the receiver must not wait for one.
    pub is_oldest: bool,
    /// Flag 8: the message has been sent before, on another connection.
    pub is_retransmission: bool,
}

impl Trailer {
    /// Removes the trailer from the end of `body`, and parses it.
    #[inline]
    #[expect(clippy::mut_mut, reason = "the slice is a cursor that loses the trailer")]
    pub fn take(body: &mut &mut [u8]) -> Result<Self, Malformed> {
        let (rest, bytes) = std::mem::take(body).split_last_chunk_mut().ok_or(Malformed)?;
        *body = rest;
        let bits = u64::from_be_bytes(*bytes);
        Ok(Self {
            sequence: bits >> 8,
            wants_reply: bits & 1 != 0,
            has_waited: bits & 2 != 0,
            is_oldest: bits & 4 != 0,
            is_retransmission: bits & 8 != 0,
        })
    }

    /// The trailer's bytes on the wire.
    #[inline]
    pub fn emit(self) -> [u8; TRAILER] {
        let flags = u64::from(self.wants_reply)
            | u64::from(self.has_waited) << 1
            | u64::from(self.is_oldest) << 2
            | u64::from(self.is_retransmission) << 3;
        (self.sequence << 8 | flags).to_be_bytes()
    }
}

/// The frame flag that [`mark_flooded`] sets. The other flags are those of virtio.
const FLOODED: u8 = 0x80;

/// The header for a packet of `len` bytes.
#[inline]
pub fn frame_header(len: usize, offload: Offload) -> [u8; FRAME_HEADER] {
    let fields = offload.to_fields();
    let mut header = [0; FRAME_HEADER];
    header[0..4].copy_from_slice(&u32::try_from(len).unwrap_or(u32::MAX).to_be_bytes());
    header[4] = fields.flags;
    header[5] = fields.gso_type;
    header[6..8].copy_from_slice(&fields.gso_size.to_be_bytes());
    header[8..10].copy_from_slice(&fields.csum_start.to_be_bytes());
    header[10..12].copy_from_slice(&fields.csum_offset.to_be_bytes());
    header[12..14].copy_from_slice(&fields.inner_ip_len.to_be_bytes());
    header
}

/// Marks a frame that is sent to every peer because its destination is unknown.
pub fn mark_flooded(frame: &mut [u8]) {
    if let Some(flags) = frame.get_mut(4) {
        *flags |= FLOODED;
    }
}

/// The first frame, header included, if it is whole.
#[inline]
pub fn first_frame(frames: &[u8]) -> Option<&[u8]> {
    let len = usize::try_from(u32::from_be_bytes(*frames.first_chunk()?)).ok()?;
    if !(1..=MAX_PACKET).contains(&len) {
        return None;
    }
    frames.get(..FRAME_HEADER + len)
}

/// Whether a message's body begins with a frame, and not with records. The trailer must have been
/// removed.
#[inline]
pub fn has_frames(body: &[u8]) -> bool {
    body.first_chunk().is_some_and(|length| *length != RECORDS_FOLLOW)
}

/// How many whole frames there are.
pub fn count_frames(mut frames: &[u8]) -> u64 {
    let mut count = 0;
    while let Some(rest) = first_frame(frames).and_then(|frame| frames.get(frame.len()..)) {
        frames = rest;
        count += 1;
    }
    count
}

/// The packet count in the seal of a message's body, or `None` if the message is not sealed.
fn count_sealed(body: &[u8]) -> Option<u64> {
    let &[high, low, 0, SEALED] = body.last_chunk()? else { return None };
    Some(u16::from_be_bytes([high, low]).into())
}

/// How many packets to count as dropped if a message with this body is lost. A malformed body
/// counts as one.
pub fn count_packets(body: &[u8]) -> u64 {
    let is_control = body.len() == TRAILER || body.starts_with(&RECORDS_FOLLOW);
    count_sealed(body).unwrap_or_else(|| count_frames(body).max((!is_control).into()))
}

/// A validated frame inside a received message.
#[derive(Debug)]
pub struct Frame<'a> {
    /// The checksum and segmentation work that is still to be done for the packet.
    pub offload: Offload,
    /// The header, then the packet.
    bytes: &'a mut [u8],
}

/// Removes the first frame from `frames`, and validates it.
#[inline]
#[expect(clippy::mut_mut, reason = "the slice is a cursor that moves past the frame")]
pub fn take_frame<'a>(frames: &mut &'a mut [u8]) -> Result<Frame<'a>, Malformed> {
    let len = first_frame(frames).ok_or(Malformed)?.len();
    let frame = frames.split_off_mut(..len).ok_or(Malformed)?;
    let offload = offload_of(frame)?;
    Ok(Frame { offload, bytes: frame })
}

/// The packet and the offload information of each frame. The iterator stops at the first malformed
/// frame.
#[inline]
pub fn packets(mut frames: &[u8]) -> impl Iterator<Item = (&[u8], Offload)> {
    std::iter::from_fn(move || {
        let frame = frames.split_off(..first_frame(frames)?.len())?;
        Some((frame.get(FRAME_HEADER..)?, offload_of(frame).ok()?))
    })
}

#[inline]
fn offload_of(frame: &[u8]) -> Result<Offload, Malformed> {
    let header: &[u8; FRAME_HEADER] = frame.first_chunk().ok_or(Malformed)?;
    let fields = OffloadFields {
        flags: header[4],
        gso_type: header[5],
        gso_size: u16::from_be_bytes([header[6], header[7]]),
        csum_start: u16::from_be_bytes([header[8], header[9]]),
        csum_offset: u16::from_be_bytes([header[10], header[11]]),
        inner_ip_len: u16::from_be_bytes([header[12], header[13]]),
    };
    fields.check()
}

impl<'a> Frame<'a> {
    /// The packet.
    #[inline]
    pub fn packet(&mut self) -> &mut [u8] {
        self.bytes.get_mut(FRAME_HEADER..).unwrap_or_default()
    }

    /// Whether the sender marked the frame with [`mark_flooded`].
    pub fn is_flooded(&self) -> bool {
        self.bytes.get(4).is_some_and(|flags| flags & FLOODED != 0)
    }

    /// Rewrites the frame in place into the format of a TUN device: a virtio-net header and the
    /// packet.
    #[inline]
    pub fn into_virtio(self) -> &'a mut [u8] {
        if let Some(header) = self.bytes.first_chunk_mut() {
            *header = self.offload.emit();
        }
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn tags_and_frames_keep_their_bytes() {
        let fields = OffloadFields {
            flags: 9,
            gso_type: 0xa1,
            gso_size: 1448,
            csum_start: 70,
            csum_offset: 16,
            inner_ip_len: 20,
        };
        let offload = fields.check().unwrap();
        let plain = frame_header(1, Offload::default());
        let built = [&Tag(0xa1b2_c3d4).emit()[..], &frame_header(2, offload), b"ab", &plain, b"c"];
        let mut recorded = *b"\xa1\xb2\xc3\xd4\
            \0\0\0\x02\x09\xa1\x05\xa8\0\x46\0\x10\0\x14\0\0\0\0\0\0\0\0\0\0ab\
            \0\0\0\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0c";
        assert_eq!(built.concat(), recorded);

        let (tag, mut frames) = Tag::parse(&mut recorded).unwrap();
        assert_eq!((tag, count_frames(frames)), (Tag(0xa1b2_c3d4), 2));
        let first = take_frame(&mut frames).unwrap().into_virtio();
        assert_eq!(Offload::parse(*first.first_chunk().unwrap()), Ok(offload));
        assert_eq!(&first[VIRTIO_HEADER..], b"ab");
        assert_eq!(take_frame(&mut frames).unwrap().packet(), b"c");
        assert!(frames.is_empty());
    }

    #[test]
    fn trailers_keep_their_bytes_and_unknown_flags_are_ignored() {
        let plain = Trailer { sequence: 0x01_0203_0405_0607, ..Trailer::default() };
        for (trailer, flags) in [
            (plain, 0),
            (Trailer { wants_reply: true, ..plain }, 1),
            (Trailer { has_waited: true, ..plain }, 2),
            (Trailer { is_oldest: true, ..plain }, 4),
            (Trailer { is_retransmission: true, ..plain }, 8),
        ] {
            assert_eq!(trailer.emit(), [1, 2, 3, 4, 5, 6, 7, flags]);
            let mut body = &mut [9, 1, 2, 3, 4, 5, 6, 7, flags | 0xf0][..];
            assert_eq!((Trailer::take(&mut body), &*body), (Ok(trailer), &[9][..]));
        }
    }

    #[test]
    fn a_frame_that_is_empty_cut_or_of_unknown_type_is_malformed() {
        for mut bytes in [
            *b"\0\0\0\0\0\0\0\0\0\0\0\0x",
            *b"\0\0\0\x02\0\0\0\0\0\0\0\0x",
            *b"\xff\xff\xff\xff\0\0\0\0\0\0\0\0x",
            *b"\0\0\0\x01\0\x03\0\x01\0\0\0\0x",
            *b"\0\0\0\x01\0\x01\0\0\0\0\0\0x",
        ] {
            assert!(take_frame(&mut &mut bytes[..]).is_err());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_never_claim_more_than_the_message_holds(
            mut bytes in prop::collection::vec(prop_oneof![9 => Just(0u8), 1 => 0..8u8], 0..200),
        ) {
            let (total, whole) = (bytes.len(), count_frames(&bytes));
            let (mut frames, mut used, mut taken) = (&mut bytes[..], 0, 0);
            while let Ok(mut frame) = take_frame(&mut frames) {
                used += FRAME_HEADER + frame.packet().len();
                taken += 1;
            }
            prop_assert!(used <= total && taken <= whole);
        }
    }
}
