//! Values that follow from a link's settings: its addresses, its number of queues and its memory.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::LazyLock;
use std::time::Duration;

use ipnet::IpNet;

use super::{Encryption, FabricChoice, Settings};
use crate::control::{Config, EncryptionPolicy};
use crate::netdev::Local;
use crate::packet::{IPV6_MIN_MTU, MacAddress, Mode};
use crate::rail::{BufferCounts, FabricParams, MAX_RAILS, RailId, ReceiveChoice, ReceiveMode};
use crate::wire::Credentials;
use crate::worker::SendBuffers;

/// If a path silently drops large packets, TCP needs three seconds or more before it tries smaller
/// ones, provided that `tcp_mtu_probing` is on. A connection that is abandoned sooner never gets
/// through.
const TCP_MTU_PROBING: Duration = Duration::from_secs(15);

impl Settings {
    /// Whether the link has a key or a certificate.
    pub fn has_credentials(&self) -> bool {
        self.key_file.is_some() || self.tls_cert.is_some()
    }

    /// The value of `encrypt` that is in force. By default it is on for a link that has credentials.
    pub fn encryption(&self) -> Encryption {
        let default = if self.has_credentials() { Encryption::On } else { Encryption::Off };
        self.encrypt.unwrap_or(default)
    }

    /// The encryption that the link demands of its peers while it has these credentials. The line
    /// `none` in a key file admits peers that have no key and so cannot encrypt, unless `encrypt on`
    /// was given explicitly.
    pub fn encryption_policy(&self, credentials: &Credentials) -> EncryptionPolicy {
        if self.encryption() == Encryption::Off {
            EncryptionPolicy::Off
        } else if self.encrypt.is_none() && credentials.keys().contains(&None) {
            EncryptionPolicy::WithTls
        } else {
            EncryptionPolicy::Required
        }
    }

    /// The networks inside the link: its `address`es and its `subnet`s.
    pub fn networks(&self) -> impl Iterator<Item = IpNet> {
        self.address.iter().chain(&self.subnet).copied()
    }

    /// Whether the MTU is large enough for the device to have this address. IPv6 has a minimum.
    pub fn can_have(&self, address: IpNet) -> bool {
        address.addr().is_ipv4() || self.mtu as usize >= IPV6_MIN_MTU
    }

    /// The values of `local`, and then those of `standby`.
    pub fn locals(&self) -> impl Iterator<Item = &Local> {
        self.local.iter().chain(&self.standby)
    }

    /// Whether the underlay is IPv6. It is IPv4 if `local` and `standby` name only devices.
    pub(super) fn is_ipv6(&self) -> bool {
        self.locals().find_map(Local::is_ipv6).unwrap_or(false)
    }

    /// The number of workers. If `queues` is not set, a daemon may still choose more, once it knows how
    /// many addresses the `local` values stand for.
    pub fn queue_count(&self) -> u16 {
        self.queues.unwrap_or_else(|| default_queues(self.local.len()))
    }

    /// Sets `queues` to its default unless it was given. `addresses` is the number of addresses that
    /// the `local` values stand for.
    pub fn choose_queues(&mut self, addresses: usize) {
        self.queues.get_or_insert(default_queues(addresses.max(self.local.len())));
    }

    /// The total size of the link's buffers. This assumes that `receive auto` chooses shared queues.
    pub fn buffer_bytes(&self) -> u64 {
        let is_own = self.fabric != FabricChoice::Tcp && self.receive == ReceiveChoice::Own;
        self.bytes(if is_own { ReceiveMode::Own } else { ReceiveMode::Shared }, 1)
    }

    /// How much of the locked-memory limit the link uses with this form of receive queue. The transmit
    /// buffers count once for each rail, because each rail registers them.
    pub fn locked_bytes_with(&self, receive: ReceiveMode) -> u64 {
        self.bytes(receive, self.rail_count())
    }

    fn rail_count(&self) -> u16 {
        u16::try_from(self.locals().count().max(1)).unwrap_or(u16::MAX)
    }

    fn bytes(&self, receive: ReceiveMode, transmit_copies: u16) -> u64 {
        let (rails, queues) = (self.rail_count(), self.queue_count());
        let sizes = BufferCounts::on_one_of(rails, queues, receive, self.rxring);
        let transmit = sizes.bytes(SendBuffers::count(self.txring)) - sizes.bytes(0);
        u64::from(queues)
            * (u64::from(transmit_copies) * transmit + u64::from(rails) * sizes.bytes(0))
    }

    /// A plan that creates no queue. It serves to ask an adapter whether it supports these settings
    /// with at most `max_bytes` of buffers in total.
    pub fn trial_plan(&self, max_bytes: u64) -> FabricParams {
        let Self { txring, rxring, receive, .. } = *self;
        FabricParams {
            rail: RailId::default(),
            rails: 1,
            transmit: Vec::new(),
            sends: SendBuffers::count(txring),
            txring,
            rxring,
            receive,
            max_bytes: max_bytes / u64::from(self.queue_count()),
        }
    }

    /// The link's first endpoint. Its address is a wildcard if the first `local` is a device or a
    /// subnet.
    pub fn endpoint(&self) -> SocketAddr {
        let any = if self.is_ipv6() {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        };
        SocketAddr::new(self.local.first().and_then(Local::address).unwrap_or(any), self.port)
    }

    /// The MAC address to give the device in Ethernet mode. `first` is the address that the first
    /// `local` stands for, if that is known. An adopted device keeps its own MAC address unless `mac`
    /// is set.
    pub fn mac_address(&self, first: Option<IpAddr>) -> Option<MacAddress> {
        if self.mode != Mode::Ethernet {
            return None;
        }
        if self.mac.is_some() || self.adopt {
            return self.mac;
        }
        let first = first.or_else(|| self.local.first()?.address())?;
        Some(MacAddress::derive(&SocketAddr::new(first, self.port).to_string()))
    }

    /// Whether the link listens at this endpoint. Only `local` and `standby` values that are addresses
    /// count.
    pub fn has_endpoint(&self, endpoint: SocketAddr) -> bool {
        endpoint.port() == self.port && self.locals().any(|it| it.address() == Some(endpoint.ip()))
    }

    /// How long `peer ping` may take. It must end before the client of the control socket times out.
    pub fn ping_timeout(&self) -> Duration {
        Duration::from_secs(self.peer_timeout.min(8).into())
    }

    /// The settings that the control state machine needs.
    pub fn config(&self) -> Config {
        let peer_timeout = Duration::from_secs(self.peer_timeout.into());
        Config {
            local: self.endpoint(),
            mode: self.mode,
            queues: self.queue_count(),
            txring: self.txring,
            mtu: self.mtu,
            network_id: self.network_id,
            tos: self.tos,
            peer_timeout,
            timeout_after_stall: TCP_MTU_PROBING,
        }
    }
}

/// One queue for each core, up to four, but at least one for each rail.
fn default_queues(rails: usize) -> u16 {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    u16::try_from(CORES.min(4).max(rails.min(MAX_RAILS))).unwrap_or(1)
}
