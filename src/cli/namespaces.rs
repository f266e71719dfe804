//! Finding the namespaces that have links, for `-all`.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use crate::config::Files;
use crate::netdev::{Namespace, Netlink};
use crate::util::failure::Failure;

/// Each as `-n` would take it: by its name, or else by one of its processes. `None` is the caller's.
pub(super) fn with_links() -> Result<Vec<Option<String>>, Failure> {
    let own = Netlink::open().map_err(Failure::cannot("open a netlink socket"))?;
    let mut sought = Files::namespaces(&own)?;
    sought.remove(&own.namespace_cookie().map_err(Failure::namespace("."))?);
    let (mut found, mut seen) = (vec![None], BTreeSet::new());
    seen.insert(Namespace::current().map_err(Failure::namespace("."))?.identity());
    let mut candidates = Namespace::names().chain(Namespace::processes());
    while !sought.is_empty()
        && let Some(which) = candidates.next()
    {
        // Another user's process cannot be looked at, and any may have ended.
        let Ok(namespace) = Namespace::open(&which) else { continue };
        if !seen.insert(namespace.identity()) {
            continue;
        }
        match namespace.within(|| Netlink::open()?.namespace_cookie()) {
            Ok(cookie) => found.extend(sought.remove(&cookie).then_some(Some(which))),
            // A name may be left over from a namespace that is gone.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {}
            Err(error) => return Err(Failure::namespace(&which)(error)),
        }
    }
    Ok(found)
}

/// Does `work` in one of them. `None` if that is gone.
pub(super) fn within<T: Send>(
    which: Option<&str>,
    work: impl FnOnce() -> Result<T, Failure> + Send,
) -> Result<Option<T>, Failure> {
    let Some(which) = which else { return work().map(Some) };
    let is_gone = |error: &io::Error| {
        matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH | libc::EINVAL))
    };
    match Namespace::open(which).and_then(|namespace| namespace.within(|| Ok(work()))) {
        Err(error) if is_gone(&error) => Ok(None),
        other => other.map_err(Failure::namespace(which))?.map(Some),
    }
}
