//! The checks of `selftest`. Each returns a line that says what it measured, or else describes the
//! fault.

use std::time::{Duration, Instant};

use super::accounting;
use super::link::TestLink;
use super::pair::Pair;
use super::report::SelftestReport;
use super::traffic::datagrams::{Datagrams, Pace};
use super::traffic::stream;
use crate::api::{CounterValues, PeerStatus, Request};

/// How many datagrams are sent in each direction. None may be lost.
const DATAGRAMS: u64 = 1000;
/// How long the TCP stream runs in each direction.
const STREAM_TIME: Duration = Duration::from_secs(2);
/// The check of teardowns stops at this count, or after [`TEARDOWN_TIME`].
const TEARDOWNS: u64 = 400;
const TEARDOWN_TIME: Duration = Duration::from_secs(10);

/// Runs the checks in order. Each relies on those before it, so the first fault ends the test.
pub(super) fn run(pair: &Pair<'_>, report: &mut SelftestReport) {
    type Check = fn(&Pair<'_>, &mut SelftestReport) -> Result<String, String>;
    // The names are part of the JSON output.
    let checks: [(&str, Check); 4] = [
        ("datagrams", check_datagrams),
        ("stream", check_streams),
        ("teardowns", check_teardowns),
        ("books", check_accounting),
    ];
    for (name, check) in checks {
        let outcome = check(pair, report);
        report.add(name, outcome);
        if report.has_fault() {
            break;
        }
    }
}

fn start_both_directions(
    pair: &Pair<'_>,
    pace: Pace,
    limit: u64,
) -> Result<[Datagrams; 2], String> {
    let [there, back] = pair.directions().map(|(from, to)| Datagrams::start(from, to, pace, limit));
    Ok([there?, back?])
}

fn check_datagrams(pair: &Pair<'_>, report: &mut SelftestReport) -> Result<String, String> {
    let mut directions = start_both_directions(pair, Pace::Lossless, DATAGRAMS)?;
    let ended =
        pair.wait("the remaining datagrams", || directions.iter().all(Datagrams::has_ended));
    directions.iter_mut().try_for_each(Datagrams::stop)?;
    if let Err(why) = ended {
        let arrived: u64 = directions.iter().map(Datagrams::arrived).sum();
        let sent: u64 = directions.iter().map(Datagrams::sent).sum();
        return Err(format!("only {arrived} of {sent} datagrams arrived; {why}"));
    }
    check_connections(pair, report)?;
    Ok(format!(
        "sent {DATAGRAMS} in each direction; none was lost, corrupted, duplicated or reordered"
    ))
}

fn check_streams(pair: &Pair<'_>, report: &mut SelftestReport) -> Result<String, String> {
    let mut rates = Vec::new();
    for (from, to) in pair.directions() {
        rates.push(stream::measure(pair, from, to, STREAM_TIME)?);
    }
    // TCP hides a broken connection by retransmitting, so ask the daemons.
    check_connections(pair, report)?;
    let [first, _] = pair.links();
    report.set_huge_pages(first.daemon().huge_page_bytes());
    let words: Vec<_> = rates.iter().map(|rate| format!("{:.0}", rate / 1e6)).collect();
    report.set_rates(rates);
    Ok(format!(
        "{} Mbit/s over TCP, one direction at a time; every byte was correct",
        words.join(" and ")
    ))
}

/// Records the protocol version and the path MTU, and fails if a connection between the links has
/// ever failed.
fn check_connections(pair: &Pair<'_>, report: &mut SelftestReport) -> Result<(), String> {
    for link in pair.links() {
        for peer in link.ask::<Vec<PeerStatus>>(&Request::ShowPeers)? {
            report.set_peer(&peer);
            if let Some(error) = peer.last_error {
                return Err(format!("a connection of {} failed: {}", link.name(), error.message));
            }
        }
    }
    Ok(())
}

fn check_teardowns(pair: &Pair<'_>, _: &mut SelftestReport) -> Result<String, String> {
    let mut directions = start_both_directions(pair, Pace::Flood, u64::MAX)?;
    let (start, mut count) = (Instant::now(), 0);
    await_traffic(pair, &mut directions)?;
    while count == 0 || (count < TEARDOWNS && start.elapsed() < TEARDOWN_TIME) {
        for (link, other) in pair.directions() {
            // A reset destroys the link's transmit rings. Going down destroys its inbound
            // connections too.
            link.change(&Request::ResetPeer { endpoint: other.endpoint().into() })?;
            await_traffic(pair, &mut directions)?;
            link.set_up(false)?;
            link.set_up(true)?;
            await_traffic(pair, &mut directions)?;
            count += 2;
        }
    }
    directions.iter_mut().try_for_each(Datagrams::stop)?;
    let arrived: u64 = directions.iter().map(Datagrams::arrived).sum();
    Ok(format!(
        "{count} teardowns under load; none of the {arrived} datagrams that arrived was corrupted, \
         duplicated or reordered"
    ))
}

/// Waits until each flow has delivered a datagram that was sent after this call began.
fn await_traffic(pair: &Pair<'_>, directions: &mut [Datagrams]) -> Result<(), String> {
    for direction in directions {
        let sent = direction.sent();
        pair.wait("traffic to resume", || direction.has_passed(sent) || direction.has_ended())?;
        if direction.has_ended() {
            direction.stop()?;
        }
    }
    Ok(())
}

fn check_accounting(pair: &Pair<'_>, _: &mut SelftestReport) -> Result<String, String> {
    pair.links().iter().try_for_each(|link| link.set_up(false))?;
    let mut totals = [("posted", 0), ("completed", 0), ("failed", 0), ("reclaimed", 0)];
    let mut late_drains = 0;
    for link in pair.links() {
        let counters =
            await_balance(pair, link).map_err(|why| format!("on {}, {why}", link.name()))?;
        // A drain that times out is not a fault. Some providers lose completions, and teardown is
        // designed to tolerate that.
        late_drains += accounting::count(&counters, "drains", "timed_out")?;
        for (name, total) in &mut totals {
            *total += accounting::count(&counters, "tx_slots", name)?;
        }
    }
    let totals = totals.map(|(name, total)| format!("{total} {name}"));
    let totals = totals.join(", ");
    Ok(format!(
        "every slot is accounted for ({totals}), every buffer is back in its pool, and \
         {late_drains} drains timed out"
    ))
}

/// Waits until a link's counters balance, and returns them.
fn await_balance(pair: &Pair<'_>, link: &TestLink) -> Result<Vec<(String, CounterValues)>, String> {
    let mut imbalance = None;
    let outcome = pair.wait_for("all slots and buffers to be returned", || {
        let counters = link.status()?.counters;
        imbalance = accounting::check_balance(&counters).err();
        accounting::check_no_errors(&counters)?;
        Ok(imbalance.is_none().then_some(counters))
    });
    outcome.map_err(|why| match imbalance {
        Some(imbalance) => format!("{why}; {imbalance}"),
        None => why,
    })
}
