//! The link commands that need no daemon.

use std::time::{Duration, Instant};

use netlink_packet_route::link::LinkFlags;

use super::target::{Target, netlink};
use crate::daemon::Failure;

/// A daemon may need seconds to let go of dead peers.
const EXIT_PATIENCE: Duration = Duration::from_secs(15);

/// Polls `check` until it has a result or the time is up.
fn poll<T>(
    timeout: Option<Duration>,
    mut check: impl FnMut() -> Result<Option<T>, Failure>,
) -> Result<Option<T>, Failure> {
    let start = Instant::now();
    loop {
        let found = check()?;
        if found.is_some() || timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
            return Ok(found);
        }
        std::thread::sleep(
            (start.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(50)),
        );
    }
}

/// Deletes the device, which ends its daemon, and then whatever files are left.
pub(super) fn delete(name: &str) -> Result<(), Failure> {
    let Target { info, files } = Target::named(name)?;
    netlink()?.delete(info.index).map_err(Failure::cannot(format!("delete {name}")))?;
    let _lock = poll(Some(EXIT_PATIENCE), || files.lock())?.ok_or_else(|| {
        Failure::refused(format!(
            "{name} is deleted, but its daemon has not ended; see whether it is stopped"
        ))
    })?;
    files.remove();
    Ok(())
}

pub(super) fn wait(name: &str, timeout: Option<Duration>) -> Result<(), Failure> {
    let ready = || Ok(Target::named(name)?.info.flags.contains(LinkFlags::LowerUp).then_some(()));
    poll(timeout, ready)?.ok_or_else(|| {
        Failure::refused(format!("{name} is down or has no carrier; see `ibtun link show {name}`"))
    })
}
