//! What peers say to each other. Every number is big-endian.

mod discovery;
mod field;
mod handshake;
mod key;
mod message;

pub use discovery::{Datagram, MAX_LISTED, Purpose, Say};
pub use handshake::{Hello, Proof, Refusal, Reply, VERSION, Welcome};
pub use key::{Key, Mac, Nonce};
pub use message::{
    BUFFER_SIZE, FIRST_PACKET, FRAME_HEADER, Frame, MAX_PACKET, MESSAGE_HEADER, Tag, count_frames,
    first_frame, frame_header, take_frame,
};
