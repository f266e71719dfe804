//! Chooses the addresses that a link derives: one in each `subnet`, and in Ethernet mode its MAC
//! address. A row is an entry of the `[neigh]` table, which may name this host.
//!
//! An address is derived once. The link waits until its ports and name lookups have settled, checks
//! that no other host has the address, and then records it in the saved state. After that the
//! address changes only if `subnet` or the rows change, or if another host turns out to have taken
//! it earlier.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use ipnet::IpNet;

use super::duplicate_check::{CheckState, DuplicateCheck, ROUND};
use crate::api::{MissingAddress, MissingState};
use crate::config::{Endpoint, HostTable, Saved, Settings, SubnetAddress, with_host_part};
use crate::control::Lladdr;
use crate::daemon::reconcile::interface::Interface;
use crate::daemon::thread_messages::{DerivedStatus, UpdateSender};
use crate::netdev::{HostAddress, Local, Netlink};
use crate::packet::Mode;

/// How long a link waits, after its first underlay address has appeared, for ports and lookups that
/// could give it another address. A spare port may never get an address, so this needs a limit.
const SETTLING_TIME: Duration = Duration::from_secs(5);
/// How often the link tries again to derive a missing address, if no event prompts it sooner.
const RETRY: Duration = Duration::from_secs(1);

pub(crate) struct AddressSelector {
    /// The index of the link's device, if the device is in the same namespace as the underlay.
    own_device: Option<u32>,
    /// When the link first had an underlay address.
    settling_since: Option<Instant>,
    /// The rows that gave the link its addresses, as they were then.
    own_rows: BTreeMap<IpAddr, Lladdr<Endpoint>>,
    /// Whether the link keeps an address only because it cannot tell yet which row is its own.
    is_provisional: bool,
    checks: BTreeMap<IpAddr, DuplicateCheck>,
    status: DerivedStatus,
    retry: Option<Instant>,
}

impl AddressSelector {
    /// Copies what the `previous` daemon derived into `saved` and the directory. Then it adds
    /// whatever else can be derived without waiting.
    pub(crate) fn start(
        interface: &Interface,
        directory: &mut HostTable,
        saved: &mut Saved,
        previous: Option<&Saved>,
    ) -> Self {
        let mut selector = Self {
            own_device: interface.index_in_underlay(),
            settling_since: None,
            own_rows: BTreeMap::new(),
            is_provisional: false,
            checks: BTreeMap::new(),
            status: DerivedStatus::default(),
            retry: None,
        };
        if let Some(previous) = previous {
            saved.inherit(previous);
            // An address that was saved without a time counts as older than any other host's claim.
            let since = |address| previous.taken_at.get(&address).copied().unwrap_or(0);
            let times = previous.taken.iter().map(|net| (net.addr(), since(net.addr())));
            selector.status.taken_at = times.collect();
            selector.record(previous, &previous.taken);
            let source =
                previous.mac_source.or_else(|| mac_source_of(interface, &previous.settings));
            if let Some(source) = source {
                directory.set_mac_source(source);
            }
        }
        let now = Instant::now();
        selector.choose_mac_source(directory, &saved.settings, now);
        let taken = selector.select(directory, saved, now);
        selector.record(saved, &taken);
        (saved.taken, saved.mac_source) = (taken, directory.mac_source());
        saved.taken_at.clone_from(&selector.status.taken_at);
        selector
    }

    pub(crate) fn status(&self) -> &DerivedStatus {
        &self.status
    }

    /// When the addresses must be derived again, even if nothing happens.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.checks.values().filter_map(DuplicateCheck::deadline).chain(self.retry).min()
    }

    /// Whether a duplicate check is running that will end within a few rounds.
    pub(super) fn is_checking(&self) -> bool {
        self.checks.values().any(|check| *check.state() == CheckState::Pending)
    }

    pub(super) fn advance_checks(
        &mut self,
        interface: &Interface,
        control: &UpdateSender,
        mode: Mode,
        now: Instant,
    ) {
        for check in self.checks.values_mut() {
            check.advance(interface, control, mode, now);
        }
    }

    /// Records that a member took this address first, so that the next selection drops it.
    pub(super) fn mark_duplicate(&mut self, address: IpAddr, member: SocketAddr, mode: Mode) {
        let now = Instant::now();
        let mut check = DuplicateCheck::new(address, now);
        check.set_holder(&member, mode, now);
        self.checks.insert(address, check);
    }

    /// Chooses the underlay address from which the MAC address is made, unless that has been done.
    pub(super) fn choose_mac_source(
        &mut self,
        directory: &mut HostTable,
        settings: &Settings,
        now: Instant,
    ) {
        self.status.awaited_mac = None;
        if settings.mode != Mode::Ethernet || directory.mac_source().is_some() {
            return;
        }
        let is_settling = self.is_settling(directory, now);
        let given = settings.local.first().and_then(Local::address);
        let read = || self.host_address(settings, is_settling).map(|net| net.addr());
        match given.map_or_else(read, Ok) {
            Ok(source) => directory.set_mac_source(source),
            Err(why) if settings.mac.is_none() && !settings.adopt => {
                self.status.awaited_mac = Some(format!("the link has no MAC address yet: {why}"));
            }
            Err(_) => {}
        }
    }

    /// Returns the addresses that the link may use now. `saved.taken` holds the addresses that it
    /// has so far. A new address is returned only after its duplicate check, which this function
    /// starts.
    pub(super) fn select(
        &mut self,
        directory: &HostTable,
        saved: &Saved,
        now: Instant,
    ) -> Vec<IpNet> {
        let settings = &saved.settings;
        let is_settling = self.is_settling(directory, now);
        let mut old_checks = std::mem::take(&mut self.checks);
        let mut taken = Vec::new();
        self.status.missing.clear();
        self.is_provisional = false;
        for &subnet in &settings.subnet {
            let held = saved.taken.iter().find(|it| it.trunc() == subnet.trunc()).map(IpNet::addr);
            let old_row = held.and_then(|address| self.own_rows.get(&address));
            let choice = directory.choose_subnet_address(
                subnet,
                saved,
                settings,
                held,
                old_row,
                is_settling,
            );
            self.is_provisional |= held.is_some()
                && matches!(choice, SubnetAddress::AwaitsNames | SubnetAddress::AwaitsPorts);
            let wanted = match choice {
                SubnetAddress::Address(address) => Ok(address),
                SubnetAddress::HostPart => self.address_from_host_part(subnet, saved, is_settling),
                SubnetAddress::AwaitsNames => held.ok_or_else(|| {
                    missing(
                        subnet,
                        MissingState::Checking,
                        "the host names in its [neigh] rows are being looked up",
                    )
                }),
                SubnetAddress::AwaitsPorts => held.ok_or_else(|| {
                    missing(
                        subnet,
                        MissingState::Waiting,
                        "a port that a [neigh] row may name has no address yet",
                    )
                }),
            };
            let usable = wanted.and_then(|address| {
                let is_new = saved.taken.iter().all(|it| it.addr() != address);
                let check = old_checks.remove(&address);
                let check = check.or_else(|| is_new.then(|| DuplicateCheck::new(address, now)));
                if let Some(check) = check.filter(|_| DuplicateCheck::is_possible(settings)) {
                    let result = require_free(subnet, address, check.state());
                    self.checks.insert(address, check);
                    result?;
                }
                Ok(address)
            });
            match usable {
                Ok(address) => taken.extend(IpNet::new(address, subnet.prefix_len())),
                Err(missing) => self.status.missing.push(missing),
            }
        }
        let DerivedStatus { missing, awaited_mac, .. } = &self.status;
        let delay = if is_settling && self.settling_since.is_some() { ROUND } else { RETRY };
        let is_incomplete = awaited_mac.is_some() || !missing.is_empty() || self.is_provisional;
        self.retry = is_incomplete.then_some(now + delay);
        taken
    }

    /// Records that the link has no address in a subnet, and schedules a retry.
    pub(super) fn report_missing(&mut self, subnet: IpNet, state: MissingState, reason: String) {
        self.status.missing.push(MissingAddress { subnet, state, reason });
        self.retry.get_or_insert_with(|| Instant::now() + RETRY);
    }

    /// The time at which the link took each of these addresses. A new address gets the present
    /// time.
    pub(super) fn ownership_times(&self, taken: &[IpNet]) -> BTreeMap<IpAddr, u64> {
        let clock = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let clock = u64::try_from(clock.as_nanos()).unwrap_or(u64::MAX);
        let since = |address| self.status.taken_at.get(&address).copied().unwrap_or(clock);
        taken.iter().map(|net| (net.addr(), since(net.addr()))).collect()
    }

    /// Records that these addresses are now assigned to the link.
    pub(super) fn record(&mut self, saved: &Saved, taken: &[IpNet]) {
        self.status.taken_at = self.ownership_times(taken);
        let row = |net: &IpNet| Some((net.addr(), saved.neighbours.get(&net.addr())?.clone()));
        if !self.is_provisional {
            self.own_rows = taken.iter().filter_map(row).collect();
        }
        self.checks.retain(|address, _| !self.status.taken_at.contains_key(address));
    }

    /// Whether it is still worth waiting for ports and lookups that may never come.
    fn is_settling(&mut self, directory: &HostTable, now: Instant) -> bool {
        if directory.has_underlay() {
            self.settling_since.get_or_insert(now);
        }
        self.settling_since.is_none_or(|since| now < since + SETTLING_TIME)
    }

    /// The address in the subnet that ends in the host part of this host's underlay address.
    fn address_from_host_part(
        &self,
        subnet: IpNet,
        saved: &Saved,
        is_settling: bool,
    ) -> Result<IpAddr, MissingAddress> {
        let host = self.host_address(&saved.settings, is_settling);
        let host = host.map_err(|why| missing(subnet, MissingState::Waiting, why))?;
        let address = with_host_part(subnet, host).filter(|it| !saved.neighbours.contains_key(it));
        address.ok_or_else(|| {
            let why = "no [neigh] row in that subnet names this host, and the host part of `local` \
                 does not give a free address";
            missing(subnet, MissingState::Unavailable, why)
        })
    }

    /// The underlay address that identifies this host, or why there is none yet.
    fn host_address(&self, settings: &Settings, is_settling: bool) -> Result<IpNet, String> {
        let local = settings.local.first().ok_or("it has no `local`")?;
        let is_ipv6 = settings.endpoint().is_ipv6();
        match HostAddress::read(local, is_ipv6, &settings.allow, self.own_device) {
            Ok(Some(host)) if host.is_settled || !is_settling => Ok(host.net),
            Ok(Some(_)) => {
                Err(format!("a port may be about to get an address for `local` {local}"))
            }
            Ok(None) => Err(format!("its first `local`, {local}, has no address on a port")),
            Err(error) => Err(format!("cannot list the host's addresses: {error}")),
        }
    }
}

/// Fails, with the reason, unless the duplicate check has found the address free.
fn require_free(subnet: IpNet, address: IpAddr, check: &CheckState) -> Result<(), MissingAddress> {
    Err(match check {
        CheckState::Free => return Ok(()),
        CheckState::Offline => missing(
            subnet,
            MissingState::Waiting,
            format!("it takes {address} once it is up and can check that no other host has it"),
        ),
        CheckState::Pending => missing(
            subnet,
            MissingState::Checking,
            format!("it is checking that no other host has {address}"),
        ),
        CheckState::HeldBy(holder) => missing(
            subnet,
            MissingState::Duplicate,
            format!(
                "{address} would be a duplicate, as the host at {holder} has it; give this host \
                 a row under [neigh], or an `address` in place of this `subnet`"
            ),
        ),
    })
}

fn missing(subnet: IpNet, state: MissingState, reason: impl Into<String>) -> MissingAddress {
    MissingAddress { subnet, state, reason: reason.into() }
}

/// Finds the underlay address from which the device's MAC address was made. Saved state from an
/// earlier release does not record it.
fn mac_source_of(interface: &Interface, settings: &Settings) -> Option<IpAddr> {
    let mac = interface.info().mac.filter(|_| settings.mac.is_none())?;
    let addresses = Netlink::open().and_then(|netlink| netlink.addresses()).ok()?;
    let mut addresses = addresses.iter().map(|address| address.net.addr());
    addresses.find(|&address| settings.mac_address(Some(address)) == Some(mac))
}
