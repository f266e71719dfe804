//! The interface between a worker and its queue of the TUN or TAP device.

use std::io;

use crate::netdev::TunQueue;

/// Why a packet could not be read from the device, or written to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceError {
    /// The device has no packet to read.
    Empty,
    /// The device is down.
    Down,
    /// The device has been deleted.
    Gone,
    /// The call failed for this packet, but may work for the next.
    Failed,
}

/// One queue of a network device. Each packet is preceded by a virtio-net header.
pub trait Device {
    /// Reads the next packet into `buffer`, and returns its length with the header. It never
    /// blocks.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, DeviceError>;

    /// Passes a packet to the kernel.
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
