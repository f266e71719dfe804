//! What a worker needs of the network device.

use std::io;

use crate::netdev::TunQueue;

/// Why a device did not give or take a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceError {
    /// It has no packet now.
    Empty,
    /// It is down.
    Down,
    /// It has been deleted.
    Gone,
    /// It failed for this packet, and may work for the next.
    Failed,
}

/// One queue of a network device. Each packet has a virtio-net header before it.
pub trait Device {
    /// Takes the next packet. Never blocks.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, DeviceError>;

    /// Delivers a packet.
    fn write(&mut self, packet: &[u8]) -> Result<(), DeviceError>;
}

impl Device for TunQueue {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, DeviceError> {
        TunQueue::read(self, buffer).map_err(|error| classify(&error))
    }

    #[inline]
    fn write(&mut self, packet: &[u8]) -> Result<(), DeviceError> {
        TunQueue::write(self, packet).map_err(|error| classify(&error))
    }
}

#[inline]
fn classify(error: &io::Error) -> DeviceError {
    if TunQueue::means_empty(error) {
        DeviceError::Empty
    } else if TunQueue::means_down(error) {
        DeviceError::Down
    } else if TunQueue::means_deleted(error) {
        DeviceError::Gone
    } else {
        DeviceError::Failed
    }
}
