//! Writes the super-packets of UDP tunnels to the device.
//!
//! The virtio-net header must give the offset of the outer UDP header. Linux 6.17 refuses an offset that
//! leaves no room for an Ethernet header, even on a TUN device, whose packets have none. It does accept an
//! offset that is too large, which the IP layer then corrects. Later kernels insist on the true offset. The
//! kernel cannot be asked, so the writer tries both, and keeps the one that works.

use etherparse::{Ipv4Header, Ipv6Header};

use super::offload::write_to;
use crate::packet::{self, ETHERNET_HEADER, Mode, Offload, TunnelLayout};
use crate::worker::counters::Loss;
use crate::worker::device::Device;

/// After this many packets have been refused in both forms, the kernel is taken to accept neither.
const MOST_REFUSALS: u8 = 8;

#[derive(Clone, Copy)]
enum OuterOffset {
    Exact,
    Padded,
}

pub struct TunnelWriter {
    mode: Mode,
    /// The forms that the kernel may accept.
    forms: &'static [OuterOffset],
    refusals: u8,
}

impl TunnelWriter {
    pub fn new(mode: Mode) -> Self {
        Self { mode, forms: &[OuterOffset::Exact, OuterOffset::Padded], refusals: 0 }
    }

    /// Writes a super-packet that follows its virtio-net header. Returns false if the kernel refuses it, in
    /// which case the caller must segment it.
    pub fn write(
        &mut self,
        bytes: &mut [u8],
        offload: Offload,
        device: &mut impl Device,
    ) -> Result<bool, Loss> {
        for form in self.forms {
            self.set_offsets(bytes, offload, *form).ok_or(Loss::BadOffload)?;
            match write_to(device, bytes) {
                Err(Loss::TunWrite) => continue,
                outcome => outcome?,
            }
            self.forms = std::slice::from_ref(form);
            return Ok(true);
        }
        if self.forms.len() > 1 {
            self.refusals += 1;
            if self.refusals == MOST_REFUSALS {
                self.forms = &[];
            }
        }
        Ok(false)
    }

    /// Returns `None` if the packet does not agree with its offloads.
    fn set_offsets(&self, bytes: &mut [u8], offload: Offload, form: OuterOffset) -> Option<()> {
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
        // The kernel puts this much into the packet's head, and would otherwise have to move the rest there.
        packet::set_header_len(header, packet::headers_len(frame, offload).try_into().ok()?);
        Some(())
    }
}
