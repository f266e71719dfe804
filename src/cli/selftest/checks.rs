//! Which checks `selftest` makes. Each gives a line that says what it saw, or else the fault.

use std::time::{Duration, Instant};

use rustix::thread::{CapabilitySet, capabilities};

use super::datagrams::{Datagrams, Pace};
use super::interrupt::Interrupt;
use super::link::TestLink;
use super::pair::Pair;
use super::report::Report;
use super::{address, books, stream};
use crate::api::{Numbers, PeerStatus, Request};
use crate::cli::options::Options;
use crate::config::{Changes, Settings};
use crate::netdev::Local;
use crate::util::failure::Failure;

/// How many datagrams go each way with no loss allowed.
const DATAGRAMS: u64 = 1000;
/// How long the stream is sent each way.
const STREAM_TIME: Duration = Duration::from_secs(2);
/// The teardowns end at this count or after this time.
const TEARDOWNS: u64 = 400;
const TEARDOWN_TIME: Duration = Duration::from_secs(10);

type Check = fn(&Pair<'_>, &mut Report) -> Result<String, String>;

/// Each needs the one before it to have passed.
const CHECKS: [(&str, Check); 4] =
    [("datagrams", datagrams), ("stream", streams), ("teardowns", teardowns), ("books", books)];

/// The report, and a failure if the verdict is one. What keeps the links from starting is an error.
pub(in crate::cli) fn run(
    changes: &Changes,
    options: &Options,
) -> Result<(String, Option<Failure>), Failure> {
    let settings = Settings::default().with(changes)?;
    let needed = CapabilitySet::NET_ADMIN | CapabilitySet::SYS_ADMIN;
    if !capabilities(None).is_ok_and(|sets| sets.effective.contains(needed)) {
        return Err(Failure::refused(
            "the test needs CAP_NET_ADMIN and CAP_SYS_ADMIN; run as root, for example with sudo",
        ));
    }
    let is_chosen = settings.local.is_empty();
    let local = match settings.local[..] {
        [] => address::choose(settings.fabric, options)?,
        [Local::Address(address)] => address,
        _ => {
            return Err(Failure::mistake("`selftest` tries one adapter; give `local` one address"));
        }
    };
    let mut changes = changes.clone();
    changes.retain(|(name, _)| name != "local");

    // First, so that it is dropped after the links.
    let interrupt = Interrupt::defer().map_err(Failure::cannot("catch signals"))?;
    let pair = Pair::start(local, &changes, &interrupt)?;
    let [first, _] = pair.links();
    let mut report = Report::new(first.status().map_err(Failure::refused)?, is_chosen);
    for (name, check) in CHECKS {
        let outcome = check(&pair, &mut report);
        report.add(name, outcome);
        if report.has_fault() {
            break;
        }
    }
    report.add("daemons", pair.end().map(|()| "both ended in order when told to".into()));
    if report.has_fault() {
        pair.links().iter().for_each(|link| report.add_log(link.name(), &link.daemon().log()));
    }
    Ok(report.finish(options))
}

fn both_ways(pair: &Pair<'_>, pace: Pace, limit: u64) -> Result<[Datagrams; 2], String> {
    let [there, back] = pair.directions().map(|(from, to)| Datagrams::start(from, to, pace, limit));
    Ok([there?, back?])
}

fn datagrams(pair: &Pair<'_>, report: &mut Report) -> Result<String, String> {
    let mut ways = both_ways(pair, Pace::Gentle, DATAGRAMS)?;
    let ended = pair.wait("the rest", || ways.iter().all(Datagrams::has_ended));
    ways.iter_mut().try_for_each(Datagrams::stop)?;
    if let Err(why) = ended {
        let arrived: u64 = ways.iter().map(Datagrams::arrived).sum();
        let sent: u64 = ways.iter().map(Datagrams::sent).sum();
        return Err(format!("{arrived} of {sent} arrived; {why}"));
    }
    check_connections(pair, report)?;
    Ok(format!("{DATAGRAMS} each way, and none lost, changed, repeated or out of order"))
}

fn streams(pair: &Pair<'_>, report: &mut Report) -> Result<String, String> {
    let mut rates = Vec::new();
    for (from, to) in pair.directions() {
        rates.push(stream::measure(pair, from, to, STREAM_TIME)?);
    }
    // TCP would have made up for a connection that broke.
    check_connections(pair, report)?;
    let [first, _] = pair.links();
    report.set_huge_pages(first.daemon().huge_page_bytes());
    let words: Vec<_> = rates.iter().map(|rate| format!("{:.0}", rate / 1e6)).collect();
    report.set_rates(rates);
    Ok(format!("{} Mbit/s, one way at a time, with every byte checked", words.join(" and ")))
}

/// Notes what the links have agreed on, and fails if a connection between them has ever failed.
fn check_connections(pair: &Pair<'_>, report: &mut Report) -> Result<(), String> {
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

fn teardowns(pair: &Pair<'_>, _: &mut Report) -> Result<String, String> {
    let mut ways = both_ways(pair, Pace::Flood, u64::MAX)?;
    let (start, mut count) = (Instant::now(), 0);
    await_traffic(pair, &mut ways)?;
    while count == 0 || (count < TEARDOWNS && start.elapsed() < TEARDOWN_TIME) {
        for (link, other) in pair.directions() {
            // This destroys the link's rings, and going down destroys its receiving side too.
            link.change(&Request::ResetPeer { endpoint: other.endpoint().into() })?;
            await_traffic(pair, &mut ways)?;
            link.set_up(false)?;
            link.set_up(true)?;
            await_traffic(pair, &mut ways)?;
            count += 2;
        }
    }
    ways.iter_mut().try_for_each(Datagrams::stop)?;
    let arrived: u64 = ways.iter().map(Datagrams::arrived).sum();
    Ok(format!("{count} under load; of {arrived} datagrams none changed, repeated or out of order"))
}

/// Waits until each flow has delivered a datagram that has yet to be sent.
fn await_traffic(pair: &Pair<'_>, ways: &mut [Datagrams]) -> Result<(), String> {
    for way in ways {
        let sent = way.sent();
        pair.wait("traffic to come back", || way.has_passed(sent) || way.has_ended())?;
        if way.has_ended() {
            way.stop()?;
        }
    }
    Ok(())
}

fn books(pair: &Pair<'_>, _: &mut Report) -> Result<String, String> {
    pair.links().iter().try_for_each(|link| link.set_up(false))?;
    let mut totals = [("posted", 0), ("completed", 0), ("failed", 0), ("reclaimed", 0)];
    let mut late_drains = 0;
    for link in pair.links() {
        let counters =
            await_rest(pair, link).map_err(|why| format!("on {}, {why}", link.name()))?;
        // Some providers swallow completions, which teardown is made to bear.
        late_drains += books::count(&counters, "drains", "timed_out")?;
        for (name, total) in &mut totals {
            *total += books::count(&counters, "tx_slots", name)?;
        }
    }
    let totals = totals.map(|(name, total)| format!("{total} {name}"));
    let totals = totals.join(", ");
    Ok(format!("slots balance ({totals}), pools are full, and {late_drains} drains timed out"))
}

/// Waits until a link's counters balance, and gives them.
fn await_rest(pair: &Pair<'_>, link: &TestLink) -> Result<Vec<(String, Numbers)>, String> {
    let mut imbalance = None;
    let outcome = pair.wait_for("the books to balance", || {
        let counters = link.status()?.counters;
        imbalance = books::check_balance(&counters).err();
        books::check_sense(&counters)?;
        Ok(imbalance.is_none().then_some(counters))
    });
    outcome.map_err(|why| match imbalance {
        Some(imbalance) => format!("{why}; {imbalance}"),
        None => why,
    })
}
