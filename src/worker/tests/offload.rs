//! The offloads that the worker leaves to the device, and those that it does in software.

use etherparse::PacketBuilder;

use crate::packet::{Mode, Offload, Offloads};
use crate::wire;
use crate::worker::rx::offload::{PacketWriter, SegmentBudget};
use crate::worker::{Device, DeviceError};

/// The packets that were written, each with the work that was left to the device.
#[derive(Default)]
struct Written(Vec<(Offload, Vec<u8>)>);

impl Device for Written {
    fn read(&mut self, _: &mut [u8]) -> Result<usize, DeviceError> {
        Err(DeviceError::Empty)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), DeviceError> {
        let (header, packet) = bytes.split_first_chunk().unwrap();
        self.0.push((Offload::parse(*header).unwrap(), packet.to_vec()));
        Ok(())
    }
}

/// Writes one message with `copies` of a packet, as a link with the default settings does.
fn write(mode: Mode, packet: &[u8], offload: Offload, copies: usize) -> Written {
    let (mut writer, mut device) = (PacketWriter::new(mode), Written::default());
    writer.set_offloads(Offloads::Tcp, Offloads::Tcp);
    let frame = [&wire::frame_header(packet.len(), offload), packet].concat();
    let (mut message, mut budget) = (frame.repeat(copies), SegmentBudget::default());
    let mut frames = &mut message[..];
    while let Ok(frame) = wire::take_frame(&mut frames) {
        let _ = writer.write(frame, &mut budget, &mut device);
    }
    device
}

#[test]
fn tcp_keeps_its_checksum_offload() {
    let (mut v4, mut v6) = (Vec::new(), Vec::new());
    let plain = PacketBuilder::ipv4([1; 4], [2; 4], 64);
    plain.tcp(1, 2, 0, 0).write(&mut v4, b"data").unwrap();
    let tagged = PacketBuilder::ethernet2([2; 6], [4; 6]).single_vlan(5.try_into().unwrap());
    tagged.ipv6([1; 16], [2; 16], 64).tcp(1, 2, 0, 0).write(&mut v6, b"data").unwrap();
    for (mode, packet, start) in [(Mode::Ip, v4, 20), (Mode::Ethernet, v6, 58)] {
        let offload = Offload::from_fields(1, 0, [0, start, 16]).unwrap();
        assert_eq!(write(mode, &packet, offload, 1).0, [(offload, packet)]);
    }
}

#[test]
fn the_smallest_datagrams_that_linux_sends_all_arrive_and_more_are_refused() {
    let offload = Offload::from_fields(1, 5, [1, 20, 6]).unwrap();
    let writes = |datagrams, copies| {
        let mut packet = Vec::new();
        let headers = PacketBuilder::ipv4([1; 4], [2; 4], 64).udp(1, 2);
        headers.write(&mut packet, &vec![0; datagrams]).unwrap();
        write(Mode::Ip, &packet, offload, copies).0.len()
    };
    assert_eq!(writes(128, 390), 128 * 390);
    assert_eq!(writes(65_000, 1), 0);
}
