//! Writes the super-packets of UDP tunnels to the device.
//!
//! The virtio-net header must give the offset of the outer UDP header. Linux 6.17 refuses an offset that
//! leaves no room for an Ethernet header, even on a TUN device, whose packets have none. It does accept an
//! offset that is too large, which the IP layer then corrects. Later kernels insist on the true offset. The
//! kernel cannot be asked, so the writer tries both, beginning with the one that worked last.

use etherparse::{Ipv4Header, Ipv6Header, UdpHeader};

use super::offload::write_to;
use crate::packet::{self, ETHERNET_HEADER, Mode, Offload, TunnelLayout};
use crate::worker::counters::Loss;
use crate::worker::device::Device;

/// If this many packets are refused in both forms before any is accepted, the kernel accepts neither.
const MOST_REFUSALS: u8 = 8;

#[derive(Clone, Copy)]
enum OuterOffset {
    Exact,
    Padded,
}

pub struct TunnelWriter {
    mode: Mode,
    forms: [OuterOffset; 2],
    /// This is `None` once the kernel has accepted a packet.
    refusals: Option<u8>,
}

impl TunnelWriter {
    pub fn new(mode: Mode) -> Self {
        Self { mode, forms: [OuterOffset::Exact, OuterOffset::Padded], refusals: Some(0) }
    }

    pub fn forget_refusals(&mut self) {
        self.refusals = self.refusals.and(Some(0));
    }

    /// Writes a super-packet that follows its virtio-net header. Returns false if the kernel refuses it, in
    /// which case the caller must segment it.
    pub fn write(
        &mut self,
        bytes: &mut [u8],
        offload: Offload,
        device: &mut impl Device,
    ) -> Result<bool, Loss> {
        if self.refusals == Some(MOST_REFUSALS) {
            return Ok(false);
        }
        for (index, form) in self.forms.into_iter().enumerate() {
            if !self.set_offsets(bytes, offload, form).ok_or(Loss::BadOffload)? {
                return Ok(false);
            }
            match write_to(device, bytes) {
                Err(Loss::TunWrite) => continue,
                outcome => outcome?,
            }
            self.forms.swap(0, index);
            self.refusals = None;
            return Ok(true);
        }
        self.refusals = self.refusals.map(|count| count + 1);
        Ok(false)
    }

    /// Returns whether the tunnel's header is long enough for this form. Returns `None` if the packet
    /// does not agree with its offloads.
    fn set_offsets(&self, bytes: &mut [u8], offload: Offload, form: OuterOffset) -> Option<bool> {
        let (header, frame) = bytes.split_first_chunk_mut()?;
        let (link, ip) = self.mode.split(frame).ok()?;
        let (checksum, segments) = (offload.after(link.len()).checksum?, offload.segments?);
        let layout = TunnelLayout::of(ip, checksum, segments).ok()?;
        let least = match form {
            OuterOffset::Exact => 0,
            OuterOffset::Padded if segments.tunnel?.is_ipv6 => ETHERNET_HEADER + Ipv6Header::LEN,
            OuterOffset::Padded => ETHERNET_HEADER + Ipv4Header::MIN_LEN,
        };
        let outer_udp = least.max(link.len() + layout.outer_udp).try_into().ok()?;
        packet::set_tunnel_offsets(
            header,
            outer_udp,
            (link.len() + layout.inner_ip).try_into().ok()?,
        );
        // The kernel copies this many bytes into the skb's linear area, where it needs all of the headers.
        packet::set_header_len(header, packet::headers_len(frame, offload).try_into().ok()?);
        Some(least + UdpHeader::LEN <= link.len() + layout.inner_ip)
    }
}
