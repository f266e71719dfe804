//! A device's capabilities, and the choice of receive queues and buffer counts that follows from
//! them.

use rdma_sys::ibv_device_attr;

use super::provider::Provider;
use crate::rail::{BufferCounts, FabricParams, OpenError, ReceiveChoice, ReceiveMode};
use crate::wire::BUFFER_SIZE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transport {
    InfiniBand,
    Roce,
    Iwarp,
}

impl Transport {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
            Self::Iwarp => "iWARP",
        }
    }
}

/// The device's limits from `ibv_query_device`, and its entry in the table of providers.
pub(super) struct Capabilities {
    pub provider: &'static Provider,
    pub transport: Transport,
    pub firmware: String,
    has_srq: bool,
    max_srq_buffers: u64,
    max_requests: u64,
    max_completions: u64,
    max_region: u64,
}

impl Capabilities {
    pub(super) fn new(attr: &ibv_device_attr, transport: Transport) -> Self {
        let count = |limit: i32| u64::try_from(limit).unwrap_or(0);
        let firmware = attr.fw_ver.iter().flat_map(|c| c.to_ne_bytes()).take_while(|&c| c != 0);
        Self {
            provider: Provider::of(attr.vendor_id, attr.vendor_part_id),
            transport,
            firmware: String::from_utf8_lossy(&firmware.collect::<Vec<_>>()).into(),
            has_srq: attr.max_srq > 0 && attr.max_srq_wr > 0,
            max_srq_buffers: count(attr.max_srq_wr),
            max_requests: count(attr.max_qp_wr),
            max_completions: count(attr.max_cqe),
            max_region: attr.max_mr_size,
        }
    }

    /// The reason why this device cannot use a shared receive queue at all, if there is one.
    fn why_no_srq(&self, rxring: u16) -> Option<&'static str> {
        if !self.has_srq {
            Some("the device has no shared receive queue")
        } else if self.transport == Transport::Iwarp {
            Some("on iWARP a message that finds no buffer ends its connection")
        } else if self.max_srq_buffers < rxring.into() {
            Some("the device's shared receive queue is smaller than `rxring`")
        } else {
            None
        }
    }

    /// Chooses the form of the receive queues, and returns the reason for the choice. `device` is
    /// the name for error messages.
    pub(super) fn choose_receive_mode(
        &self,
        device: &str,
        plan: &FabricParams,
    ) -> Result<(ReceiveMode, &'static str), OpenError> {
        const SETTING: &str = "the `receive` setting asks for it";
        let obstacle = self.why_no_srq(plan.rxring);
        match (plan.receive, obstacle) {
            (ReceiveChoice::Own, _) => Ok((ReceiveMode::Own, SETTING)),
            (ReceiveChoice::Shared, None) => Ok((ReceiveMode::Shared, SETTING)),
            (ReceiveChoice::Shared, Some(reason)) => {
                Err(OpenError::NotShared { device: device.into(), reason })
            }
            (ReceiveChoice::Auto, _) => Ok(match obstacle.or(self.provider.srq_defect) {
                Some(reason) => (ReceiveMode::Own, reason),
                None => (
                    ReceiveMode::Shared,
                    "the device has a shared receive queue with no known defect",
                ),
            }),
        }
    }

    /// Computes one worker's buffer counts, and checks them against the limits of the device and of
    /// memory.
    pub(super) fn buffer_counts(
        &self,
        device: &str,
        receive: ReceiveMode,
        plan: &FabricParams,
    ) -> Result<BufferCounts, OpenError> {
        let mut sizes = plan.sizes(receive);
        if let Some(own) = &mut sizes.own {
            own.window = own.window.min(self.max_requests.try_into().unwrap_or(u16::MAX));
        }
        let completions = sizes.completions(plan.sends) as u64;
        let region = u64::from(sizes.messages.max(plan.sends)) * BUFFER_SIZE as u64;
        let both = "`txring` or `rxring`";
        for (what, most, needed, settings) in [
            ("sends on a connection", self.max_requests, plan.txring.into(), "`txring`"),
            ("entries in a completion queue", self.max_completions, completions, both),
            ("bytes in a memory region", self.max_region, region, both),
        ] {
            if needed > most {
                let device = device.into();
                return Err(OpenError::DeviceLimit { device, what, most, needed, settings });
            }
        }
        let bytes = sizes.bytes(plan.sends);
        if bytes > plan.max_bytes {
            return Err(OpenError::Memory { device: device.into(), mebibytes: bytes >> 20 });
        }
        Ok(sizes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::Region;

    #[test]
    fn the_memory_limit_applies_to_own_queues_that_auto_has_chosen() {
        let capabilities = Capabilities {
            provider: Provider::of(0, 0),
            transport: Transport::Iwarp,
            firmware: String::new(),
            has_srq: true,
            max_srq_buffers: u64::MAX,
            max_requests: u64::MAX,
            max_completions: u64::MAX,
            max_region: u64::MAX,
        };
        let small = FabricParams::small(Region::carve(1, 1).unwrap().0, 241);
        let plan = FabricParams { rxring: 256, max_bytes: 32 << 20, ..small };
        assert!(capabilities.buffer_counts("a", ReceiveMode::Shared, &plan).is_ok());
        let (receive, _) = capabilities.choose_receive_mode("a", &plan).unwrap();
        let error = capabilities.buffer_counts("a", receive, &plan).unwrap_err();
        assert!(matches!(error, OpenError::Memory { mebibytes: 63, .. }), "{error}");
    }
}
