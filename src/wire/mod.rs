//! What peers say to each other. Every number is big-endian.

mod handshake;
mod message;

pub use handshake::{Hello, Refusal, Reply, VERSION, Welcome};
pub use message::{
    BUFFER_SIZE, FIRST_PACKET, FRAME_HEADER, Frame, MAX_PACKET, MESSAGE_HEADER, Tag, count_frames,
    first_frame, frame_header, take_frame,
};
