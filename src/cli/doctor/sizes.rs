//! Whether a path takes messages of full size, and if not, the largest that it does.

use std::time::Duration;

use super::report::{Report, Status};
use crate::cli::probe::{Prober, Route, SMALLEST};
use crate::netdev::Port;
use crate::packet::IPV6_MIN_MTU;
use crate::rail::FabricKind;
use crate::util::shell_quote::quoted;

/// During the search a probe is given this long, or so many times as long as a greeting has taken.
const LEAST_PATIENCE: Duration = Duration::from_millis(400);
const GREETINGS: u32 = 8;
/// Every network takes a message of this size.
const LEAST_LIMIT: u16 = 512;

/// The size of the largest message that is answered, unless any is. An error says why a probe could not
/// be sent.
pub(super) fn limit(prober: &Prober<'_>, route: Route, port: &Port) -> Result<Option<u16>, String> {
    let full = prober.probe(route, u16::MAX, prober.timeout())?;
    if full.is_answered {
        return Ok(None);
    }
    let patience = LEAST_PATIENCE.max(GREETINGS * full.greeting_time);
    // A message that is larger than the port's MTU is cut into packets that are not.
    let mtu = u16::try_from(port.mtu).unwrap_or(u16::MAX);
    if prober.probe(route, mtu, prober.timeout())?.is_answered {
        return Err("the first was lost, and a second of the port's MTU was not".into());
    }
    let passes = |size, is_final| {
        Ok(prober
            .probe(route, size, if is_final { prober.timeout() } else { patience })?
            .is_answered)
    };
    search(mtu, passes).map(Some)
}

/// The largest size that `passes`, given one that `fails`. Both sides of the result are tried once more,
/// since on a lossy path the search would end anywhere.
fn search(
    mut fails: u16,
    mut passes: impl FnMut(u16, bool) -> Result<bool, String>,
) -> Result<u16, String> {
    let mut largest = SMALLEST;
    while largest + 1 < fails {
        let size = largest.midpoint(fails);
        *(if passes(size, false)? { &mut largest } else { &mut fails }) = size;
    }
    if largest >= LEAST_LIMIT && passes(largest, true)? && !passes(fails, true)? {
        return Ok(largest);
    }
    Err("the path loses probes whatever their size".into())
}

/// Reports a path that takes no message of more than `largest` bytes. `subject` names its peer.
pub(super) fn report(report: &mut Report, subject: &str, route: Route, port: &Port, largest: u16) {
    let Route { fabric, local, to } = route;
    let ip = if local.is_ipv4() { 20 } else { 40 };
    // TCP with timestamps, and the message's length; or UDP, and RoCE's header and checksum.
    let headers = ip + if fabric == FabricKind::Tcp { 32 + 4 } else { 8 + 12 + 4 };
    let (mtu, name) = (u32::from(largest) + headers, &port.name);
    // A smaller MTU would take the IPv6 addresses from the port.
    let is_harmless = mtu as usize >= IPV6_MIN_MTU;
    report.add(
        Status::Fault,
        "mtu",
        format!(
            "{subject}: the path from {local} to {} on {fabric} loses every message of more than \
             {largest} bytes, so it takes packets of {mtu}, while {name} has mtu {}. Raise the MTU of the \
             switches and hosts on the way, or lower it on every host",
            to.ip(),
            port.mtu
        ),
        is_harmless.then(|| format!("ip link set dev {} mtu {mtu}", quoted(name))),
        None,
    );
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
