//! A QP of the simulated network, as a ring or a reaper holds it.

use std::io;

use ibtun::ring::QueuePair;

use crate::net::{QpId, net};

pub fn refused() -> io::Error {
    io::ErrorKind::OutOfMemory.into()
}

/// Dropping one without destroying it leaves its QP behind, which the end of a run finds.
pub struct Connection(pub QpId);

impl QueuePair for Connection {
    fn halt(&mut self) {
        net(|net| net.halt(self.0));
    }

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        if net(|net| net.fault("destroy fails", 0.1)) {
            return Err((self, refused()));
        }
        net(|net| net.destroy(self.0));
        Ok(())
    }
}
