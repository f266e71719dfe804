//! The formats of everything that peers send each other, and both ends of a connection's protocol.
//!
//! Every number is big-endian. `docs/protocol.md` describes the formats.

mod cipher;
mod discovery;
mod field;
mod greeting;
mod handshake;
mod key;
mod message;
mod noise;
mod receiving;
mod record;
mod sending;

pub use cipher::{Ciphers, Opener, Sealer};
pub use discovery::{Datagram, DatagramBody, MAX_DERIVED, MAX_LISTED, RequestKind};
pub use greeting::{Expected, Greeted, Introduction, MAX_ENDS};
pub use handshake::{
    Additions, Hello, PING_QUEUE, PROBE_QUEUE, Proof, RailNews, Refusal, Reply, VERSION, Welcome,
};
pub use key::{Key, Keys, Mac, Nonce};
pub use message::{
    BUFFER_SIZE, FIRST_PACKET, FRAME_HEADER, Frame, MAX_PACKET, MAX_REPLY, MESSAGE_HEADER,
    RECORDS_FOLLOW, SEAL, TRAILER, Tag, Trailer, count_frames, count_packets, first_frame,
    frame_header, has_frames, mark_flooded, packets, take_frame,
};
pub use noise::Encryption;
pub use receiving::ReceiverProtocol;
pub use record::{Goodbye, Greeting, RailEnd, Record};
pub use sending::{IDLE_CREDITS, SenderProtocol};
