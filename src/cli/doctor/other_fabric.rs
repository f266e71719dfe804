//! Knocking at an endpoint over the fabric that the link does not use.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use crate::config::FabricChoice;
use crate::pool::Region;
use crate::rail::tcp::Tcp;
use crate::rail::{ConnId, Event, HostFabric, Plan, Terms};
use crate::wire::Reply;

const PATIENCE: Duration = Duration::from_secs(2);

/// Whether an ibtun there refuses an empty request, as any would.
fn answers<F: HostFabric>(local: IpAddr, endpoint: SocketAddr) -> Option<()> {
    let (region, _) = Region::carve(1, 64).ok()?;
    let (mut fabric, _queues) = F::open(SocketAddr::new(local, 0), &Plan::small(region, 2)).ok()?;
    let terms = Terms { queue: 0, depth: 2, tos: 0, timeout: PATIENCE };
    fabric.connect(ConnId::outbound(0), endpoint, vec![0], terms).ok()?;
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        match fabric.event() {
            Some(Event::Refused(_, reply)) => return Reply::parse(&reply).ok().map(drop),
            Some(Event::Failed(..) | Event::Established(..)) => break,
            Some(_) => {}
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    None
}

/// The other fabric, if the endpoint is an ibtun link on it.
pub(super) fn of(endpoint: SocketAddr, local: IpAddr, ours: FabricChoice) -> Option<FabricChoice> {
    match ours {
        FabricChoice::Verbs => answers::<Tcp>(local, endpoint).map(|()| FabricChoice::Tcp),
        #[cfg(feature = "verbs")]
        FabricChoice::Tcp => {
            answers::<crate::rail::verbs::Verbs>(local, endpoint).map(|()| FabricChoice::Verbs)
        }
        #[cfg(not(feature = "verbs"))]
        FabricChoice::Tcp => None,
        FabricChoice::Auto => None,
    }
}
