//! What the declaration of a counter consists of, and the macros that expand the two tables.

use serde_json::Value;

/// The Prometheus type of a metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricKind {
    /// The value only grows while the daemon runs. The metric's name must end in `_total`.
    Counter,
    /// The value can rise and fall.
    Gauge,
}

/// A Prometheus metric.
#[derive(Clone, Copy, Debug)]
pub struct Metric {
    /// The name, without the prefix `ibtun_`.
    pub name: &'static str,
    /// The Prometheus type.
    pub kind: MetricKind,
    /// What the value means.
    pub help: &'static str,
}

/// A metric that several counters share.
#[derive(Clone, Copy, Debug)]
pub struct SharedMetric {
    /// The metric.
    pub metric: Metric,
    /// The label that holds the name of each counter.
    pub label: &'static str,
}

/// Counters of a link that are shown together: as one paragraph of text, or as one JSON object.
#[derive(Debug)]
pub struct CounterGroup {
    /// The JSON key, which is also the heading in the text.
    pub name: &'static str,
    /// What the group counts.
    pub help: &'static str,
    /// The metric for those counters of the group that have no metric of their own.
    pub shared_metric: Option<SharedMetric>,
    /// The counters, in the order in which they are shown.
    pub counters: &'static [LinkCounter],
}

/// One counter of a link.
#[derive(Debug)]
pub struct LinkCounter {
    /// The name in the text and in JSON.
    pub name: &'static str,
    /// What it counts.
    pub help: &'static str,
    /// A counter needs its own metric if its kind or its unit differs from that of its group.
    pub own_metric: Option<Metric>,
    /// Reads the current value.
    pub read: fn(&super::LinkSources<'_>) -> Value,
}

/// One counter of a peer.
#[derive(Debug)]
pub struct PeerCounter {
    /// The name in the text and in JSON.
    pub name: &'static str,
    /// The metric, which also has the counter's help text.
    pub metric: Metric,
    /// Reads the current value.
    pub read: fn(&super::PeerSources<'_>) -> u64,
}

/// Expands to `Some` of its argument, or to `None` if it has no argument.
macro_rules! optional {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}

/// Expands the table of a link's counters. The parent module describes the syntax.
///
/// A row names exactly one source. Each `$(...)?` below therefore selects the rows of one source.
macro_rules! link_counters {
    ($(
        group $group:literal $(as $group_kind:ident($group_metric:literal) by $label:literal)?:
            $group_help:literal
        {$(
            $name:literal =
                $(worker($worker:ident))?
                $(rail($rail:ident))?
                $(loss($loss:ident))?
                $(refusal($refusal:ident))?
                $(ledger($ledger:ident))?
                $(daemon($daemon:ident: $daemon_type:ty))?
                $(as $kind:ident($metric:literal))?:
                $help:literal,
        )*}
    )*) => {
        /// One worker's counters. Only that worker writes them, and the control thread reads them.
        ///
        /// The alignment keeps the counters of two workers out of each other's cache lines.
        #[derive(Debug, Default)]
        #[repr(align(128))]
        pub struct Counters {
            drops: [Counter; Loss::ALL.len()],
            rails: [RailCounters; MAX_RAILS],
            $($($(#[doc = $help] pub $worker: Counter,)?)*)*
        }

        /// The counters that one worker keeps for one rail.
        #[derive(Debug, Default)]
        pub struct RailCounters {
            $($($(#[doc = $help] pub $rail: Counter,)?)*)*
        }

        /// Why a packet was dropped.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Loss {
            $($($(#[doc = $help] $loss,)?)*)*
        }

        impl Loss {
            /// Every reason, with its name in the output.
            pub const ALL: &[(Self, &str)] = &[$($($((Self::$loss, $name),)?)*)*];
        }

        /// How many handshakes, datagrams and addresses the control thread has refused, by reason.
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Refusals {
            $($($(#[doc = $help] pub $refusal: u64,)?)*)*
        }

        /// Everything that the counters of a link are read from.
        #[derive(Debug, Default)]
        pub struct LinkSources<'a> {
            /// Each worker's counters.
            pub workers: Vec<&'a Counters>,
            /// Each worker's slot accounting.
            pub ledgers: Vec<Ledger>,
            /// The control thread's counts of refusals.
            pub refusals: Refusals,
            $($($(#[doc = $help] pub $daemon: $daemon_type,)?)*)*
        }

        /// Every counter of a link, in the order in which they are shown.
        pub const LINK_COUNTERS: &[CounterGroup] = &[$(CounterGroup {
            name: $group,
            help: $group_help,
            shared_metric: optional!($(SharedMetric {
                metric: Metric {
                    name: $group_metric,
                    kind: MetricKind::$group_kind,
                    help: $group_help,
                },
                label: $label,
            })?),
            counters: &[$(LinkCounter {
                name: $name,
                help: $help,
                own_metric: optional!($(
                    Metric { name: $metric, kind: MetricKind::$kind, help: $help }
                )?),
                read: |sources| serde_json::Value::from(
                    $(sources.sum_workers(|counters| counters.$worker.get()))?
                    $(sources.sum_rails(|counters| counters.$rail.get()))?
                    $(sources.sum_workers(|counters| counters.dropped(Loss::$loss)))?
                    $(sources.refusals.$refusal)?
                    $(sources.ledgers.iter().map(|ledger| ledger.$ledger).sum::<u64>())?
                    $(sources.$daemon)?
                ),
            },)*],
        },)*];
    };
}

/// Expands the table of a peer's counters, in the same way as `link_counters!`.
macro_rules! peer_counters {
    ($(
        $name:literal = $(worker($worker:ident))? $(daemon($daemon:ident))?
            as $kind:ident($metric:literal): $help:literal,
    )*) => {
        /// What one worker has exchanged with one peer. A super-packet counts as one packet.
        #[derive(Debug, Default)]
        #[repr(C)]
        pub struct Traffic {
            $($(#[doc = $help] pub $worker: Counter,)?)*
            /// Keeps the next allocation, which may be another worker's counters, out of these
            /// cache lines. Padding wastes less memory than alignment would.
            _padding: [u64; 6],
        }

        /// Everything that the counters of a peer are read from.
        #[derive(Debug)]
        pub struct PeerSources<'a> {
            /// Each worker's counters for the peer.
            pub workers: &'a [Arc<Traffic>],
            $($(#[doc = $help] pub $daemon: u64,)?)*
        }

        /// Every counter of a peer, in the order in which they are shown.
        pub const PEER_COUNTERS: &[PeerCounter] = &[$(PeerCounter {
            name: $name,
            metric: Metric { name: $metric, kind: MetricKind::$kind, help: $help },
            read: |sources| {
                $(sources.workers.iter().map(|traffic| traffic.$worker.get()).sum())?
                $(sources.$daemon)?
            },
        },)*];
    };
}

pub(super) use {link_counters, optional, peer_counters};
