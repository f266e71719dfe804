//! Checks that each path to a peer carries messages of full size, and finds its MTU if it does not.

use std::net::SocketAddr;
use std::time::Duration;

use super::link::CheckedLink;
use super::parallel_map;
use super::report::{RUN_DOCTOR, Report, Status};
use crate::api::PeerStatus;
use crate::cli::probe::{MIN_PROBE_SIZE, ProbePath, Prober};
use crate::control::PathState;
use crate::netdev::Port;
use crate::packet::IPV6_MIN_MTU;
use crate::rail::{FabricKind, Fault};
use crate::util::shell_quote::quoted;

/// During the search, a probe times out after this time, or after [`GREETINGS_PER_TIMEOUT`] times
/// as long as a greeting took if that is longer.
const MIN_SEARCH_TIMEOUT: Duration = Duration::from_millis(400);
const GREETINGS_PER_TIMEOUT: u32 = 8;
/// Every network carries a message of this size, so a search that ends below it has met random
/// loss.
const MIN_PLAUSIBLE_LIMIT: u16 = 512;

/// A path to test, with the peer that it leads to and the port that it starts from.
struct PathTest<'a> {
    peer: SocketAddr,
    route: ProbePath,
    port: &'a Port,
    /// Whether the peer has other paths, and this one is not merely a spare through a router.
    is_one_of_several: bool,
}

/// Sends a message of full size on each path to these peers.
pub(super) fn check(report: &mut Report, link: &CheckedLink<'_>, peers: &[&PeerStatus]) {
    let locals = link.ports.iter().map(|port| port.address.addr()).collect();
    // This fails if a key or certificate cannot be read, which has a finding of its own.
    let Ok(prober) = Prober::new(link.settings, locals) else { return };
    let mut tests = Vec::new();
    for peer in peers {
        for route in paths_to_test(peer) {
            if let Some(port) = link.ports.iter().find(|port| port.address.addr() == route.local) {
                let is_one_of_several =
                    peer.paths.len() > 1 && port.address.contains(&route.to.ip());
                tests.push(PathTest { peer: peer.endpoint, route, port, is_one_of_several });
            }
        }
    }
    let results = parallel_map(&tests, |test| {
        let result = link.daemon_namespace.within(|| Ok(find_limit(&prober, test)));
        result.map_err(|error| error.to_string())?
    });
    for (test, result) in tests.iter().zip(results) {
        let subject = format!("{}: {}", link.dev, test.peer);
        match result {
            Ok(None) => {}
            Ok(Some(largest)) => report_limit(report, &subject, test, largest),
            // The peer has answered on some path, so it is this one that is broken.
            Err(why) if test.is_one_of_several && is_silence(&why) => {
                let ProbePath { fabric, local, to } = test.route;
                let message = format!(
                    "{subject}: the path from {local} to {to} on {fabric} is silent: {why}"
                );
                report.add_with_fix_at_peer(Status::Fault, "path", message, RUN_DOCTOR, to.ip());
            }
            Err(why) => {
                let message =
                    format!("{subject}: the probe for the path's MTU was inconclusive: {why}");
                report.note("mtu", message);
            }
        }
    }
}

fn is_silence(why: &str) -> bool {
    [Fault::Timeout, Fault::Unreachable].iter().any(|fault| fault.to_string() == why)
}

/// The paths to a peer, except those that are known to be dead. A path that has stalled is
/// included, because a small MTU may be the reason.
pub(super) fn paths_to_test(peer: &PeerStatus) -> impl Iterator<Item = ProbePath> {
    let may_work = peer.paths.iter().filter(|path| {
        path.state != PathState::Failed
            || peer.paths.len() == 1
            || path.held_back
            || matches!(path.cause.as_deref(), Some("stalled" | "send_failed"))
    });
    may_work.map(|path| ProbePath { fabric: path.fabric, local: path.local, to: path.endpoint })
}

/// The size of the largest message that the path carries, or `None` if it carries all sizes. An
/// error says why the test was inconclusive.
fn find_limit(prober: &Prober<'_>, test: &PathTest<'_>) -> Result<Option<u16>, String> {
    let full = prober.probe(test.route, u16::MAX, prober.timeout())?;
    if full.is_answered {
        return Ok(None);
    }
    // A larger message is divided into packets that fit the port's MTU. So if a message of that
    // size gets through, packet size is not the problem.
    let mtu = u16::try_from(test.port.mtu).unwrap_or(u16::MAX);
    if prober.probe(test.route, mtu, prober.timeout())?.is_answered {
        return Err("a message of full size was lost, but one of the port's MTU arrived".into());
    }
    let search_timeout = MIN_SEARCH_TIMEOUT.max(GREETINGS_PER_TIMEOUT * full.greeting_time);
    let passes = |size, is_confirmation| {
        let timeout = if is_confirmation { prober.timeout() } else { search_timeout };
        Ok(prober.probe(test.route, size, timeout)?.is_answered)
    };
    search(mtu, passes).map(Some)
}

/// A binary search for the largest size that `passes`, given a size that `fails`.
///
/// On a path that loses packets at random, the search could end anywhere. So the sizes on both
/// sides of the result are tried once more, with `true` as the second argument of `passes`.
fn search(
    mut fails: u16,
    mut passes: impl FnMut(u16, bool) -> Result<bool, String>,
) -> Result<u16, String> {
    let mut largest = MIN_PROBE_SIZE;
    while largest + 1 < fails {
        let size = largest.midpoint(fails);
        if passes(size, false)? {
            largest = size;
        } else {
            fails = size;
        }
    }
    if largest >= MIN_PLAUSIBLE_LIMIT && passes(largest, true)? && !passes(fails, true)? {
        return Ok(largest);
    }
    Err("the path loses probes of all sizes".into())
}

/// Reports a path that carries no message of more than `largest` bytes. `subject` names its peer.
fn report_limit(report: &mut Report, subject: &str, test: &PathTest<'_>, largest: u16) {
    let ProbePath { fabric, local, to } = test.route;
    let Port { name, mtu: port_mtu, .. } = test.port;
    let ip_header = if local.is_ipv4() { 20 } else { 40 };
    // On tcp: the TCP header with timestamps, and the message's length. On RoCE: the UDP header,
    // and RoCE's header and checksum.
    let other_headers = if fabric == FabricKind::Tcp { 32 + 4 } else { 8 + 12 + 4 };
    let mtu = u32::from(largest) + ip_header + other_headers;
    let message = format!(
        "{subject}: the path from {local} to {} on {fabric} loses every message of more than \
         {largest} bytes, so its MTU is {mtu}, while {name} has mtu {port_mtu}. Raise the MTU of \
         the switches and hosts on the way, or lower it on every host",
        to.ip()
    );
    // With an MTU below IPv6's minimum, the kernel would delete the port's IPv6 addresses.
    let is_harmless = mtu as usize >= IPV6_MIN_MTU;
    let fix = is_harmless.then(|| format!("ip link set dev {} mtu {mtu}", quoted(name)));
    report.add(Status::Fault, "mtu", message, fix);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_that_is_lost_during_the_search_gives_no_wrong_limit() {
        assert_eq!(search(9000, |size, _| Ok(size <= 1444)), Ok(1444));
        assert!(search(9000, |size, _| Ok(size <= 100)).is_err());
        for lost in 0..16 {
            let mut count = 0..;
            let found = search(9000, |size, _| Ok(count.next() != Some(lost) && size <= 1444));
            assert!(matches!(found, Ok(1444) | Err(_)), "{lost}: {found:?}");
        }
    }
}
