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
mod receiving;
mod record;
mod request;
mod sending;
mod tls;

pub use cipher::{Ciphers, Opener, Sealer};
pub use discovery::{Datagram, DatagramBody, MAX_DERIVED, MAX_LISTED, RequestKind};
pub use greeting::{Greeting, MAX_ENDS, RailEnd};
pub use handshake::{Greeted, Handshake, Opening};
pub use key::{Key, Keys, Mac, Nonce, SharedKey};
pub use message::{
    BUFFER_SIZE, FIRST_PACKET, FRAME_HEADER, Frame, MAX_FLIGHT, MAX_PACKET, MAX_REPLY,
    MESSAGE_HEADER, RECORDS_FOLLOW, SEAL, TRAILER, Tag, Trailer, count_frames, count_packets,
    first_frame, frame_header, has_frames, mark_flooded, packets, take_frame,
};
pub use receiving::ReceiverProtocol;
pub use record::{Acknowledgement, Goodbye, Record};
pub use request::{
    CertificateFault, Hello, PING_QUEUE, PROBE_QUEUE, Refusal, Reply, VERSION, Welcome,
};
pub use sending::{IDLE_CREDITS, MAX_REQUESTS, SenderProtocol};
pub use tls::{
    Authority, AuthorityError, Certificate, CertificateFields, CredentialError, Credentials,
    Expiry, HostKey, Issued, Proof, Side, TlsFile, TlsFiles, TlsSession,
};
