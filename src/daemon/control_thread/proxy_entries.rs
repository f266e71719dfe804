//! Follows the addresses added with `ip neigh add proxy`, for which discovery answers.
//!
//! The kernel sends no notification when these entries change. So they are read again whenever a
//! discovery datagram has arrived. That covers each periodic discovery request, and is soon enough
//! to answer a member before it gives up on an address.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::netdev::Netlink;
use crate::util::mailbox::MailboxSender;

/// The shortest time between two reads.
const MIN_INTERVAL: Duration = Duration::from_millis(250);

/// The handle of the thread that reads the entries. Dropping it ends the thread.
pub(super) struct ProxyReader(mpsc::SyncSender<()>);

impl ProxyReader {
    /// Sends the proxy entries of the device with this index whenever they have changed. The first
    /// set is sent before this function returns, because members delete any address that is missing
    /// from a link's first answer.
    pub(super) fn start(
        netlink: Netlink,
        index: u32,
        post: MailboxSender<Arc<BTreeSet<IpAddr>>>,
    ) -> io::Result<Self> {
        let (sender, requests) = mpsc::sync_channel(1);
        let mut last = Arc::new(netlink.proxies(index).unwrap_or_default());
        post.send(Arc::clone(&last));
        let follow = move || {
            for () in requests {
                match netlink.proxies(index) {
                    Ok(proxies) if proxies == *last => {}
                    Ok(proxies) => {
                        last = Arc::new(proxies);
                        post.send(Arc::clone(&last));
                    }
                    Err(error) => tracing::debug!("cannot read the proxy entries: {error}"),
                }
                std::thread::sleep(MIN_INTERVAL);
            }
        };
        std::thread::Builder::new().name("ibtun-proxies".into()).spawn(follow)?;
        Ok(Self(sender))
    }

    /// Asks the thread to read the entries soon.
    pub(super) fn request_read(&self) {
        // This fails if a read has already been requested.
        let _ = self.0.try_send(());
    }
}
