//! Every setting of a link. To add a setting, declare it here and use its field.
//!
//! The command line, the config file, saved state and `ibtun help` all read this table. The man page,
//! the bash completion, the example config file and `docs/settings.md` are generated from it:
//!
//! ```sh
//! IBTUN_REGENERATE=1 cargo test --lib generated_files
//! ```
//!
//! A declaration has these parts:
//!
//! - The doc comment is the help text that users see.
//! - The next line has the setting's name, and its field with the type and the default.
//! - `parse` names a method of [`Input`], which says how a word becomes the field's value.
//! - The other keys are fields of [`Setting`]. Only `syntax` and `mutability` are required.
//!
//! The order of the declarations is the order of the keys in JSON and in `link showconf`. A rule that
//! involves several settings belongs in `Settings::check`.

use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::declaration::Mutability::{Fixed, Live, Restart};
use super::declaration::{Setting, settings};
use super::values::{self, Input};
use super::{DEFAULT_MTU, Encryption, FabricChoice, LogLevel};
use crate::config::Endpoint;
use crate::netdev::Local;
use crate::packet::{MacAddress, Mode};
use crate::rail::ReceiveChoice;
use crate::worker::{BusyPoll, Cpus};

settings! {
    /// An underlay address of this host, on which the link listens and sends.
    "local" => local: Vec<Local> = Vec::new(), {
        parse: list(str::parse),
        syntax: "ADDR|DEVICE|CIDR",
        mutability: Live,
        default_text: "none, but a link needs one",
        example: "192.0.2.1",
        details: "A device stands for its primary address, and a subnet for the address of each device \
            in that subnet. Wildcard and link-local addresses are not allowed. Give several values, all \
            of one IP version, to use up to 16 rails. Flows then spread over the rails, and leave a rail \
            that fails. A value that is added to a running link must stand for an address that exists.",
        see: "rails.md",
    }

    /// Like `local`, but used only for peers that cannot be reached from any `local` address.
    "standby" => standby: Vec<Local> = Vec::new(), {
        parse: list(str::parse),
        syntax: "ADDR|DEVICE|CIDR",
        mutability: Live,
        example: "eth0",
        see: "rails.md#standby-ports",
    }

    /// The port number on which the link listens.
    "port" => port: u16 = 4755, {
        parse: number(1..=u16::MAX),
        syntax: "N",
        mutability: Restart,
        details: "When it changes, each neighbour keeps the port number that it was added with.",
    }

    /// What carries the packets: RDMA (`verbs`), TCP, or with `auto` RDMA for each peer that can use it
    /// and TCP for the others.
    "fabric" => fabric: FabricChoice = FabricChoice::Verbs, {
        parse: keyword(),
        syntax: "verbs|tcp|auto",
        mutability: Restart,
        details: "Two links need a fabric in common. Only `auto` has both.",
        see: "rails.md#falling-back-to-tcp",
    }

    /// The kind of device: `ip` makes a TUN device, and `ethernet` a TAP device for bridges, containers
    /// and VMs.
    "mode" => mode: Mode = Mode::Ip, {
        parse: keyword(),
        syntax: "ip|ethernet",
        mutability: Fixed,
        details: "Both ends need the same mode.",
        see: "ethernet.md",
    }

    /// Use an existing device, made with `ip tuntap add`, and leave it in place when the link is deleted.
    "adopt" => adopt: bool = false, {
        parse: switch(),
        syntax: "on|off",
        mutability: Fixed,
        details: "The user who owns the device then needs no capability to run the link.",
        see: "systemd.md#run-without-root",
    }

    /// The MAC address of the device, in Ethernet mode.
    "mac" => mac: Option<MacAddress> = None, {
        parse: optional(str::parse),
        syntax: "ADDRESS",
        mutability: Live,
        default_text: "derived from the first `local` address and `port`",
        example: "02:00:00:00:00:01",
    }

    /// An IP address for the device, with its prefix length.
    "address" => address: Vec<IpNet> = Vec::new(), {
        parse: list(values::address),
        syntax: "CIDR",
        mutability: Live,
        example: "10.9.0.1/24",
        details: "Addresses that were added with `ip` are left alone.",
    }

    /// A subnet in which the link chooses its own address, so that all hosts can share one config file.
    "subnet" => subnet: Vec<IpNet> = Vec::new(), {
        parse: list(values::subnet),
        syntax: "CIDR",
        mutability: Live,
        example: "10.9.0.0/24",
        details: "The link takes the address of the neighbour entry that names this host. Without such \
            an entry, it takes the address that has the same host part as its first `local` address. It \
            does not take an address that another host has.",
        see: "fleet.md#which-address-a-host-takes",
    }

    /// The MTU of the device.
    "mtu" => mtu: u32 = DEFAULT_MTU, {
        parse: number(68..=65535),
        syntax: "N",
        mutability: Live,
        default_text: "65520, or 1500 in Ethernet mode",
        details: "The range is 68 to 65535, or 68 to 65521 in Ethernet mode. Peers may have different MTUs.",
        see: "networking.md#path-mtu",
    }

    /// The number of queues of the device, each with its own worker thread.
    // `None` until a daemon has chosen the number.
    "queues" => queues: Option<u16> = None, {
        parse: single(|word| values::number(word, 1..=64).map(Some)),
        syntax: "N",
        mutability: Restart,
        default_text: "one for each core, up to 4, but at least one for each `local` address",
        example: "4",
        details: "The range is 1 to 64.",
    }

    /// The number of slots in each transmit ring.
    "txring" => txring: u16 = 128, {
        parse: single(values::ring_size),
        syntax: "N",
        mutability: Restart,
        details: "It must be a power of two from 2 to 8192.",
        see: "limits.md#memory",
    }

    /// The number of receive buffers for each queue.
    "rxring" => rxring: u16 = 256, {
        parse: single(values::ring_size),
        syntax: "N",
        mutability: Restart,
        details: "It must be a power of two from 2 to 8192.",
        see: "limits.md#memory",
    }

    /// On verbs, whether connections share a receive queue, or each has its own, which locks twice the
    /// memory.
    "receive" => receive: ReceiveChoice = ReceiveChoice::Auto, {
        parse: keyword(),
        syntax: "auto|shared|own",
        mutability: Restart,
        details: "`auto` chooses what suits the adapter. The two ends may differ.",
        see: "limits.md#receive-queues",
    }

    /// Checksum and segmentation offload, and the merging of received packets.
    "offload" => offload: bool = true, {
        parse: switch(),
        syntax: "on|off",
        mutability: Live,
        details: "The two ends may differ.",
        see: "networking.md#merging",
    }

    /// Merge consecutive received UDP datagrams of one flow into one super-packet.
    "merge-udp" => merge_udp: bool = false, {
        parse: switch(),
        syntax: "on|off",
        mutability: Live,
        details: "This makes UDP faster, but firewall rules and raw sockets then see many datagrams as \
            one packet. It has no effect with `offload off`.",
        see: "networking.md#merging",
    }

    /// How many microseconds an idle worker polls before it sleeps. With `auto` it polls only while that
    /// helps.
    "busy-poll" => busy_poll: BusyPoll = BusyPoll::Auto, {
        parse: single(values::busy_poll),
        syntax: "auto|USEC",
        mutability: Live,
        details: "The range is 0, for no polling, to 1000000. In JSON, `busy-poll` is always a number: \
            `auto` appears as 0, with `busy-poll-auto` set to true.",
        see: "performance.md#polling",
    }

    /// The CPUs on which the workers run, such as `0-3,8`.
    "cpus" => cpus: Option<Cpus> = None, {
        parse: optional(|word| Ok(word.parse::<Cpus>()?)),
        syntax: "LIST",
        mutability: Restart,
        default_text: "the CPUs near the RDMA device",
        example: "0-3",
    }

    /// The traffic class of new connections, for lossless RoCE.
    "tos" => tos: u8 = 0, {
        parse: number(0..=u8::MAX),
        syntax: "N",
        mutability: Live,
        details: "A hexadecimal number such as `0x68` is accepted too. With 0, the host's \
            `default_roce_tos` applies.",
    }

    /// How long an attempt to connect may take, and how long a ring may make no progress.
    "peer-timeout" => peer_timeout: u32 = 3, {
        parse: number(1..=3600),
        syntax: "SECONDS",
        mutability: Live,
        details: "The range is 1 to 3600. The fabric's own retry timers follow a change only on new \
            connections.",
    }

    /// A number that keeps networks apart: only links with the same one talk to each other.
    "network-id" => network_id: u32 = 0, {
        parse: number(0..=u32::MAX),
        syntax: "N",
        mutability: Live,
        details: "It is a label, not a secret and not a P_Key. With 0, multicast discovery finds only \
            links that have the same `port`.",
        see: "networking.md#discovery",
    }

    /// Find neighbours automatically. This needs `allow`, `key-file` or `tls-cert`.
    "discover" => discover: bool = false, {
        parse: switch(),
        syntax: "on|off",
        mutability: Live,
        see: "networking.md#discovery",
    }

    /// A link to ask for the other members, where the underlay has no multicast.
    "seed" => seed: Vec<Endpoint> = Vec::new(), {
        parse: list(values::endpoint),
        syntax: "ENDPOINT",
        mutability: Live,
        example: "192.0.2.2",
    }

    /// Another link that may connect and is sent broadcasts, even without a neighbour entry.
    "peer" => peer: Vec<Endpoint> = Vec::new(), {
        parse: list(values::endpoint),
        syntax: "ENDPOINT",
        mutability: Live,
        example: "node2",
    }

    /// Underlay addresses that may join, besides the listed neighbours, peers and seeds.
    "allow" => allow: Vec<IpNet> = Vec::new(), {
        parse: list(values::prefix),
        syntax: "CIDR",
        mutability: Live,
        example: "192.0.2.0/24",
        see: "security.md",
    }

    /// A file of shared secrets, one on each line. A peer must prove that it has one of them.
    "key-file" => key_file: Option<PathBuf> = None, {
        parse: optional(values::file),
        syntax: "FILE",
        mutability: Live,
        example: "/etc/ibtun/ibt0.key",
        details: "This link proves the first secret. No other user may be able to read the file. Setting \
            `key-file` again makes the daemon read the file again.",
        see: "security.md#keys",
    }

    /// The certificate authorities, one of which must have signed a peer's certificate.
    "tls-ca" => tls_ca: Option<PathBuf> = None, {
        parse: optional(values::file),
        syntax: "FILE",
        mutability: Live,
        example: "/etc/ibtun/ca.crt",
        details: "It needs `tls-cert` or `key-file`. A link that also has `key-file` accepts either a \
            certificate or a key. All `tls-` files are PEM. The daemon notices within a few seconds \
            when one of them is replaced, and ignores a replacement that it cannot use.",
        see: "security.md#certificates",
    }

    /// This host's certificate, followed by any intermediate certificates.
    "tls-cert" => tls_cert: Option<PathBuf> = None, {
        parse: optional(values::file),
        syntax: "FILE",
        mutability: Live,
        example: "/etc/ibtun/host.crt",
        details: "It needs `tls-key` and `tls-ca`. The certificate must name the link's IP addresses.",
        see: "security.md#certificates",
    }

    /// The private key of `tls-cert`.
    "tls-key" => tls_key: Option<PathBuf> = None, {
        parse: optional(values::file),
        syntax: "FILE",
        mutability: Live,
        example: "/etc/ibtun/host.key",
        details: "No other user may be able to read the file.",
        see: "security.md#certificates",
    }

    /// Certificate revocation lists. A peer whose certificate is on one of them is disconnected.
    "tls-crl" => tls_crl: Option<PathBuf> = None, {
        parse: optional(values::file),
        syntax: "FILE",
        mutability: Live,
        example: "/etc/ibtun/ca.crl",
        details: "It needs `tls-ca`. The file may have up to 4 MiB.",
        see: "security.md#revocation",
    }

    /// Drop a packet from a peer with a certificate, unless its source address belongs to that peer or
    /// is routed to it.
    "source-check" => source_check: bool = true, {
        parse: switch(),
        syntax: "on|off",
        mutability: Live,
        details: "This applies only in IP mode. Turn it off for asymmetric routing.",
        see: "security.md#the-source-check",
    }

    /// Whether to encrypt the traffic. This needs `key-file` or `tls-cert`.
    // `None` unless it was given. `Settings::encryption` fills in the default.
    "encrypt" => encrypt: Option<Encryption> = None, {
        parse: single(|word| values::encryption(word).map(Some)),
        syntax: "on|off",
        mutability: Live,
        default_text: "`on` if the link has a key or a certificate",
        example: "on",
        details: "A connection is encrypted if either end has `on`. If both have `off`, it is only \
            authenticated. In a config file, the former value `prefer` means `on`. In JSON, \
            `encrypt-default` is true if no value was given.",
        see: "security.md#encryption",
    }

    /// How much the daemon logs.
    "log" => log: LogLevel = LogLevel::Info, {
        parse: keyword(),
        syntax: "error|warn|info|debug|trace",
        mutability: Live,
    }
}

/// Users see `netns` as a setting. It is no field of [`Settings`], because it says where to find the
/// device, and so is needed before the link's saved settings can be read.
pub(super) static NETNS: Setting = Setting {
    name: "netns",
    help: "The network namespace of the device.",
    syntax: "NAME|PID|PATH",
    mutability: Fixed,
    default_text: "the caller's namespace",
    example: "c1",
    details: "The daemon and its RDMA objects stay in the caller's namespace. Under systemd, add \
        `CAP_SYS_ADMIN` to the unit's `CapabilityBoundingSet`.",
    ..Setting::BLANK
};
