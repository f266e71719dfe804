//! Opening the RDMA device that has an address, to see how a link would use it.

use crate::config::Settings;
use crate::fabric::Adapter;

/// What a link with these settings would run on, if it can start. This locks no memory.
#[cfg(feature = "verbs")]
pub(super) fn of(settings: &Settings) -> Option<Adapter> {
    use crate::fabric::verbs::Verbs;
    use crate::fabric::{HostFabric, Plan};

    let Settings { local, rxring, receive, .. } = *settings;
    let plan =
        Plan { transmit: Vec::new(), sends: 2, txring: 2, rxring, receive, max_bytes: u64::MAX };
    let (fabric, _) = Verbs::open((local, 0).into(), &plan).ok()?;
    fabric.adapter().cloned()
}

#[cfg(not(feature = "verbs"))]
pub(super) fn of(_: &Settings) -> Option<Adapter> {
    None
}
