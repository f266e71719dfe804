//! Network namespaces: entering one for `-n`, and finding those that have links for `-all`.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use crate::config::RuntimeFiles;
use crate::netdev::{Namespace, Netlink};
use crate::util::error::Failure;

/// Moves this thread into a namespace, which is given by a name, a process id or a path.
pub(super) fn enter(netns: &str) -> Result<(), Failure> {
    let entered = Namespace::open(netns).and_then(|namespace| namespace.enter());
    entered.map_err(Failure::namespace(netns))
}

/// The namespaces to search for links, in the form that `-n` takes: a name if there is one, and
/// otherwise a process id. The first item is `None`, which stands for this thread's namespace.
pub(super) fn with_links() -> Result<Vec<Option<String>>, Failure> {
    // The run-time files identify a namespace only by its cookie, with which it cannot be opened.
    // So every namespace on the host is tried, until all of the cookies have been found.
    let netlink = Netlink::open().map_err(Failure::cannot("open a netlink socket"))?;
    let mut missing_cookies = RuntimeFiles::namespaces(&netlink)?;
    missing_cookies.remove(&netlink.namespace_cookie().map_err(Failure::namespace("."))?);

    let own = Namespace::current().map_err(Failure::namespace("."))?;
    let mut visited = BTreeSet::from([own.identity()]);
    let mut found = vec![None];
    let mut candidates = Namespace::names().chain(Namespace::processes());
    while !missing_cookies.is_empty()
        && let Some(netns) = candidates.next()
    {
        // This fails for another user's process, and for a process that has just exited.
        let Ok(namespace) = Namespace::open(&netns) else { continue };
        if !visited.insert(namespace.identity()) {
            continue;
        }
        match namespace.within(|| Netlink::open()?.namespace_cookie()) {
            Ok(cookie) => {
                if missing_cookies.remove(&cookie) {
                    found.push(Some(netns));
                }
            }
            // A name may be left over from a namespace that is gone.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {}
            Err(error) => return Err(Failure::namespace(&netns)(error)),
        }
    }
    Ok(found)
}

/// Runs `work` in a namespace that [`with_links`] found. Returns `None` if the namespace is gone.
pub(super) fn within<T: Send>(
    netns: Option<&str>,
    work: impl FnOnce() -> Result<T, Failure> + Send,
) -> Result<Option<T>, Failure> {
    let Some(netns) = netns else { return work().map(Some) };
    let is_gone = |error: &io::Error| {
        matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH | libc::EINVAL))
    };
    match Namespace::open(netns).and_then(|namespace| namespace.within(|| Ok(work()))) {
        Ok(result) => result.map(Some),
        Err(error) if is_gone(&error) => Ok(None),
        Err(error) => Err(Failure::namespace(netns)(error)),
    }
}
