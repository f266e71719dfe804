//! A QP of the simulated network, as a ring or a reaper holds it.

use std::io;
use std::rc::Rc;

use ibtun::ring::QueuePair;

use crate::net::{QpId, net};

pub fn refused() -> io::Error {
    io::ErrorKind::OutOfMemory.into()
}

/// A worker's hold on an inbound QP.
pub type Inlet = Rc<QpId>;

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
        if net(|net| net.qps.get(&self.0).is_some_and(|qp| qp.inlet.strong_count() > 0)) {
            return Err((self, io::ErrorKind::ResourceBusy.into()));
        }
        net(|net| net.destroy(self.0));
        Ok(())
    }

    fn is_drained(&self, sends_are_polled: bool) -> bool {
        sends_are_polled && net(|net| net.qps[&self.0].loans.are_returned())
    }
}
