//! The offloads that the worker leaves to the device, and those that it does in software.

use etherparse::PacketBuilder;

use crate::packet::{Mode, Offload, OffloadFields, Offloads};
use crate::wire;
use crate::worker::rx::offload::{PacketWriter, SegmentBudget};
use crate::worker::{Device, DeviceError};

/// The packets that were written, each with the work that was left to the device.
#[derive(Default)]
struct Written(Vec<(Offload, Vec<u8>)>);

/// A kernel that accepts a tunnel's super-packet only with one offset of its UDP header, or with none.
struct StrictKernel {
    outer_udp: Option<u8>,
    refused: usize,
    lengths: Vec<usize>,
}

impl Device for StrictKernel {
    fn read(&mut self, _: &mut [u8]) -> Result<usize, DeviceError> {
        Err(DeviceError::Empty)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), DeviceError> {
        let (header, packet) = bytes.split_first_chunk().unwrap();
        let is_plain = Offload::parse(*header).unwrap() == Offload::default();
        if is_plain || (header[2], Some(header[20]), header[22]) == (90, self.outer_udp, 50) {
            self.lengths.push(packet.len());
            return Ok(());
        }
        self.refused += 1;
        Err(DeviceError::Failed)
    }
}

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
    writer.set_offloads(Offloads::TCP, Offloads::TCP);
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

/// Writes 20 VXLAN super-packets of three TCP segments, whose frames claim this length of the inner IP header.
fn write_tunnel(offloads: Offloads, outer_udp: Option<u8>, inner_ip_len: u16) -> StrictKernel {
    let (mut inner, mut packet) = (vec![0; 8 + 14], Vec::new());
    PacketBuilder::ipv4([3; 4], [4; 4], 64).tcp(1, 2, 0, 0).write(&mut inner, &[0; 3000]).unwrap();
    PacketBuilder::ipv4([1; 4], [2; 4], 64).udp(1, 4789).write(&mut packet, &inner).unwrap();
    let fields = OffloadFields {
        flags: 1,
        gso_type: 0x21,
        gso_size: 1000,
        csum_start: 70,
        csum_offset: 16,
        inner_ip_len,
    };
    let frame = [&wire::frame_header(packet.len(), fields.check().unwrap()), &packet[..]].concat();
    let mut writer = PacketWriter::new(Mode::Ip);
    let mut device = StrictKernel { outer_udp, refused: 0, lengths: Vec::new() };
    writer.set_offloads(offloads, Offloads::NONE);
    for _ in 0..20 {
        let mut message = frame.clone();
        let frame = wire::take_frame(&mut &mut message[..]).unwrap();
        let _ = writer.write(frame, &mut SegmentBudget::default(), &mut device);
    }
    device
}

#[test]
fn a_tunnels_super_packet_is_written_in_the_form_that_the_kernel_accepts_or_else_segmented() {
    let (whole, segments) = (vec![3090; 20], vec![1090; 60]);
    for (offloads, outer_udp, refused, lengths) in [
        (Offloads::ALL, Some(20), 0, &whole),
        (Offloads::ALL, Some(34), 1, &whole),
        (Offloads::ALL, None, 16, &segments),
        (Offloads::TCP, None, 0, &segments),
    ] {
        let device = write_tunnel(offloads, outer_udp, 20);
        assert_eq!((device.refused, &device.lengths), (refused, lengths), "{outer_udp:?}");
    }
}

#[test]
fn a_tunnels_super_packet_that_contradicts_its_offsets_never_reaches_the_kernel() {
    for offloads in [Offloads::ALL, Offloads::NONE] {
        for inner_ip_len in [0, 19, 21, 70, 3000, u16::MAX] {
            let device = write_tunnel(offloads, Some(20), inner_ip_len);
            assert_eq!(
                (device.refused, device.lengths.len()),
                (0, 0),
                "it was written with a header of {inner_ip_len}"
            );
        }
    }
}
