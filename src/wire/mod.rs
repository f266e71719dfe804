//! What peers say to each other. Every number is big-endian.

mod discovery;
mod handshake;
mod key;
mod message;

use crate::packet::Malformed;

pub use discovery::{Datagram, MAX_LISTED, Purpose, Say};
pub use handshake::{Hello, Proof, Refusal, Reply, VERSION, Welcome};
pub use key::{Key, Mac, Nonce};
pub use message::{
    BUFFER_SIZE, FIRST_PACKET, FRAME_HEADER, Frame, MAX_PACKET, MESSAGE_HEADER, Tag, count_frames,
    first_frame, frame_header, take_frame,
};

/// Takes the next field off `bytes`.
fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], Malformed> {
    let (first, rest) = bytes.split_first_chunk().ok_or(Malformed)?;
    *bytes = rest;
    Ok(*first)
}
