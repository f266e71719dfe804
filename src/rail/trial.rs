//! Opening the RDMA device that has an address, to see how a link would use it.

use std::net::IpAddr;

use super::{Adapter, OpenError, Plan};

/// What a rail with this plan would run on. The plan has no workers, so this locks no memory.
#[cfg(feature = "verbs")]
pub fn try_adapter(local: IpAddr, plan: &Plan) -> Result<Adapter, OpenError> {
    use super::HostFabric;

    let (fabric, _) = super::verbs::Verbs::open((local, 0).into(), plan)?;
    fabric.adapter().cloned().ok_or(OpenError::NoDevice(local))
}

/// Without verbs there is no adapter.
#[cfg(not(feature = "verbs"))]
pub fn try_adapter(local: IpAddr, _: &Plan) -> Result<Adapter, OpenError> {
    Err(OpenError::NoDevice(local))
}
