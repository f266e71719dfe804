//! The addresses that a link derives: one in each `subnet`, and in Ethernet mode its MAC address.
//!
//! An address is derived once. The link waits until its inputs have settled, checks that no other
//! host has the address, and then records it in the saved state. From then on only a change of `subnet`
//! or of the rows replaces it, or a host that turns out to have taken it earlier.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use ipnet::IpNet;

use super::duplicate_check::{DuplicateCheck, ROUND, Verdict};
use super::interface::Interface;
use super::messages::{ControlThread, Derived};
use crate::api::{MissingAddress, MissingState};
use crate::config::{Choice, Directory, Endpoint, Saved, Settings, with_host_part};
use crate::control::Lladdr;
use crate::netdev::{HostAddress, Local, Netlink};
use crate::packet::Mode;

/// How long a link waits, after its first underlay address has appeared, for ports and lookups that
/// could give it another address. A spare port may never get an address, so this needs a limit.
const SETTLING_TIME: Duration = Duration::from_secs(5);
/// How often a missing address is derived again, when nothing else prompts that.
const RETRY: Duration = Duration::from_secs(1);

pub(super) struct Derivation {
    /// The link's device, if that is in the namespace of the underlay.
    own_device: Option<u32>,
    /// When the link first had an underlay address.
    settling_since: Option<Instant>,
    /// The rows that gave the link its addresses, as they were then.
    own_rows: BTreeMap<IpAddr, Lladdr<Endpoint>>,
    /// Whether the link keeps an address only because it cannot tell yet which row is its own.
    is_provisional: bool,
    checks: BTreeMap<IpAddr, DuplicateCheck>,
    derived: Derived,
    retry: Option<Instant>,
}

impl Derivation {
    /// Gives `saved` and the directory what the last daemon had derived, which is `loaded`, and then
    /// whatever else can be derived at once.
    pub(super) fn start(
        interface: &Interface,
        directory: &mut Directory,
        saved: &mut Saved,
        loaded: Option<&Saved>,
    ) -> Self {
        let mut derivation = Self {
            own_device: interface.index_in_underlay(),
            settling_since: None,
            own_rows: BTreeMap::new(),
            is_provisional: false,
            checks: BTreeMap::new(),
            derived: Derived::default(),
            retry: None,
        };
        if let Some(loaded) = loaded {
            saved.inherit(loaded);
            // An address that was saved without a time is older than any other.
            let since = |address| loaded.taken_at.get(&address).copied().unwrap_or(0);
            let tenures = loaded.taken.iter().map(|net| (net.addr(), since(net.addr())));
            derivation.derived.tenures = tenures.collect();
            derivation.record(loaded, &loaded.taken);
            let source = loaded.mac_source.or_else(|| mac_source_of(interface, &loaded.settings));
            source.into_iter().for_each(|source| directory.set_first(source));
        }
        let now = Instant::now();
        derivation.choose_mac_source(directory, &saved.settings, now);
        let taken = derivation.addresses(directory, saved, &saved.settings, now);
        derivation.record(saved, &taken);
        (saved.taken, saved.mac_source) = (taken, directory.first());
        saved.taken_at.clone_from(&derivation.derived.tenures);
        derivation
    }

    pub(super) fn derived(&self) -> &Derived {
        &self.derived
    }

    /// When the addresses must be derived again, even if nothing happens.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.checks.values().filter_map(DuplicateCheck::deadline).chain(self.retry).min()
    }

    /// Whether a check is under way that ends within a few rounds.
    pub(super) fn is_checking(&self) -> bool {
        self.checks.values().any(|check| *check.verdict() == Verdict::Pending)
    }

    pub(super) fn advance_checks(
        &mut self,
        interface: &Interface,
        control: &ControlThread,
        mode: Mode,
        now: Instant,
    ) {
        for check in self.checks.values_mut() {
            check.advance(interface, control, mode, now);
        }
    }

    /// A member took this address before the link did, so the link must give it up.
    pub(super) fn concede(&mut self, address: IpAddr, member: SocketAddr, mode: Mode) {
        let now = Instant::now();
        let mut check = DuplicateCheck::new(address, now);
        check.set_holder(&member, mode, now);
        self.checks.insert(address, check);
    }

    /// Chooses the underlay address from which the MAC address is made, unless that has been done.
    pub(super) fn choose_mac_source(
        &mut self,
        directory: &mut Directory,
        settings: &Settings,
        now: Instant,
    ) {
        self.derived.awaited_mac = None;
        if settings.mode != Mode::Ethernet || directory.first().is_some() {
            return;
        }
        let is_patient = self.is_patient(directory, now);
        let given = settings.local.first().and_then(Local::address);
        let read = || self.host_address(settings, is_patient).map(|net| net.addr());
        match given.map_or_else(read, Ok) {
            Ok(source) => directory.set_first(source),
            Err(why) if settings.mac.is_none() && !settings.adopt => {
                self.derived.awaited_mac = Some(format!("the link has no MAC address yet: {why}"));
            }
            Err(_) => {}
        }
    }

    /// The addresses that the link may use now under these settings. It has `saved.taken` so far.
    pub(super) fn addresses(
        &mut self,
        directory: &Directory,
        saved: &Saved,
        settings: &Settings,
        now: Instant,
    ) -> Vec<IpNet> {
        let is_patient = self.is_patient(directory, now);
        let mut old_checks = std::mem::take(&mut self.checks);
        let mut taken = Vec::new();
        self.derived.missing.clear();
        self.is_provisional = false;
        for &subnet in &settings.subnet {
            let held = saved.taken.iter().find(|it| it.trunc() == subnet.trunc()).map(IpNet::addr);
            let old_row = held.and_then(|address| self.own_rows.get(&address));
            let choice = directory.choose(subnet, saved, settings, held, old_row, is_patient);
            self.is_provisional |=
                held.is_some() && matches!(choice, Choice::AwaitsNames | Choice::AwaitsPorts);
            let wanted = match choice {
                Choice::Address(address) => Ok(address),
                Choice::HostPart => self.host_part(subnet, saved, settings, is_patient),
                Choice::AwaitsNames => held.ok_or_else(|| {
                    (MissingState::Checking, "the names in its rows are being looked up".into())
                }),
                Choice::AwaitsPorts => held.ok_or_else(|| {
                    (MissingState::Waiting, "a port that a row may name has no address yet".into())
                }),
            };
            let usable = wanted.and_then(|address| {
                let is_new = saved.taken.iter().all(|it| it.addr() != address);
                let check = old_checks.remove(&address);
                let check = check.or_else(|| is_new.then(|| DuplicateCheck::new(address, now)));
                let check = check.filter(|_| DuplicateCheck::is_possible(settings));
                check.map_or(Ok(address), |check| self.judge(address, check))
            });
            match usable {
                Ok(address) => taken.extend(IpNet::new(address, subnet.prefix_len())),
                Err((state, reason)) => self.lack(subnet, state, reason),
            }
        }
        let Derived { missing, awaited_mac, .. } = &self.derived;
        let gap = if is_patient && self.settling_since.is_some() { ROUND } else { RETRY };
        let is_open = awaited_mac.is_some() || !missing.is_empty() || self.is_provisional;
        self.retry = is_open.then_some(now + gap);
        taken
    }

    fn judge(
        &mut self,
        address: IpAddr,
        check: DuplicateCheck,
    ) -> Result<IpAddr, (MissingState, String)> {
        let problem = match check.verdict() {
            Verdict::Free => {
                self.checks.insert(address, check);
                return Ok(address);
            }
            Verdict::Offline => (
                MissingState::Waiting,
                format!("it takes {address} once it is up and can check that no other host has it"),
            ),
            Verdict::Pending => {
                (MissingState::Checking, format!("it is checking that no other host has {address}"))
            }
            Verdict::HeldBy(holder) => (
                MissingState::Duplicate,
                format!(
                    "{address} would be a duplicate, as the host at {holder} has it; give this host \
                     a row under [neigh], or an `address` in place of this `subnet`"
                ),
            ),
        };
        self.checks.insert(address, check);
        Err(problem)
    }

    /// Notes that the link has no address in a subnet.
    pub(super) fn lack(&mut self, subnet: IpNet, state: MissingState, reason: String) {
        self.derived.missing.push(MissingAddress { subnet, state, reason });
        self.retry.get_or_insert_with(|| Instant::now() + RETRY);
    }

    /// Since when the link has had each of these addresses, if it takes the new ones now.
    pub(super) fn tenures(&self, taken: &[IpNet]) -> BTreeMap<IpAddr, u64> {
        let clock = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let clock = u64::try_from(clock.as_nanos()).unwrap_or(u64::MAX);
        let since = |address| self.derived.tenures.get(&address).copied().unwrap_or(clock);
        taken.iter().map(|net| (net.addr(), since(net.addr()))).collect()
    }

    /// Notes that the link has these addresses now.
    pub(super) fn record(&mut self, saved: &Saved, taken: &[IpNet]) {
        self.derived.tenures = self.tenures(taken);
        let row = |net: &IpNet| Some((net.addr(), saved.neighbours.get(&net.addr())?.clone()));
        if !self.is_provisional {
            self.own_rows = taken.iter().filter_map(row).collect();
        }
        self.checks.retain(|address, _| !self.derived.tenures.contains_key(address));
    }

    /// Whether it is still worth waiting for ports and lookups that may never come.
    fn is_patient(&mut self, directory: &Directory, now: Instant) -> bool {
        if directory.has_underlay() {
            self.settling_since.get_or_insert(now);
        }
        self.settling_since.is_none_or(|since| now < since + SETTLING_TIME)
    }

    fn host_part(
        &self,
        subnet: IpNet,
        saved: &Saved,
        settings: &Settings,
        is_patient: bool,
    ) -> Result<IpAddr, (MissingState, String)> {
        let host =
            self.host_address(settings, is_patient).map_err(|why| (MissingState::Waiting, why))?;
        let address = with_host_part(subnet, host).filter(|it| !saved.neighbours.contains_key(it));
        address.ok_or_else(|| {
            let why =
                "no row there names this host, and the host part of `local` is no free address";
            (MissingState::Unavailable, why.into())
        })
    }

    /// The underlay address that stands for this host, or why there is none yet.
    fn host_address(&self, settings: &Settings, is_patient: bool) -> Result<IpNet, String> {
        let local = settings.local.first().ok_or("it has no `local`")?;
        let is_ipv6 = settings.endpoint().is_ipv6();
        match HostAddress::read(local, is_ipv6, &settings.allow, self.own_device) {
            Ok(Some(host)) if host.is_settled || !is_patient => Ok(host.net),
            Ok(Some(_)) => {
                Err(format!("a port may be about to get an address for `local` {local}"))
            }
            Ok(None) => Err(format!("its first `local`, {local}, has no address on a port")),
            Err(error) => Err(format!("cannot list the host's addresses: {error}")),
        }
    }
}

/// The address from which a device's MAC address was made, for saved state that does not record it.
fn mac_source_of(interface: &Interface, settings: &Settings) -> Option<IpAddr> {
    let mac = interface.info().mac.filter(|_| settings.mac.is_none())?;
    let addresses = Netlink::open().and_then(|netlink| netlink.addresses()).ok()?;
    let mut addresses = addresses.iter().map(|address| address.net.addr());
    addresses.find(|&address| settings.mac_address(Some(address)) == Some(mac))
}
