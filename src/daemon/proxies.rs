//! Following the addresses of `ip neigh add proxy`, which discovery answers for.
//!
//! The kernel announces no change to them. So they are read again after a discovery datagram has come,
//! which is before a member gives up on an address, and at each roll call.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::netdev::Netlink;
use crate::util::mailbox::Post;

/// The least time between two readings.
const REST: Duration = Duration::from_millis(250);

/// The way to the thread that reads them. That ends when this is dropped.
pub(super) struct ProxyReader(mpsc::SyncSender<()>);

impl ProxyReader {
    /// Posts those of the device with this index, whenever they have changed. The first reading is
    /// posted before this returns, as members delete any address that a link's first answer lacks.
    pub(super) fn start(
        netlink: Netlink,
        index: u32,
        post: Post<Arc<BTreeSet<IpAddr>>>,
    ) -> io::Result<Self> {
        let (cue, cues) = mpsc::sync_channel(1);
        let mut last = Arc::new(netlink.proxies(index).unwrap_or_default());
        post.send(Arc::clone(&last));
        let follow = move || {
            for () in cues {
                match netlink.proxies(index) {
                    Ok(proxies) if proxies == *last => {}
                    Ok(proxies) => {
                        last = Arc::new(proxies);
                        post.send(Arc::clone(&last));
                    }
                    Err(error) => tracing::debug!("cannot read the proxy entries: {error}"),
                }
                std::thread::sleep(REST);
            }
        };
        std::thread::Builder::new().name("ibtun-proxies".into()).spawn(follow)?;
        Ok(Self(cue))
    }

    /// Has them read soon.
    pub(super) fn cue(&self) {
        // This fails if a reading is due already.
        let _ = self.0.try_send(());
    }
}
