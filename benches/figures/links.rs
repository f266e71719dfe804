//! A pair of links to measure, made by this build or by a release.

use std::fmt::Display;

use serde_json::Value;

use crate::lab::{fabric, receive};
use crate::load::{Path, Place, Sample, sample, seconds};

/// The devices' own namespaces, if they need any, with their names.
pub type Apart<'a, 'b> = Option<(&'b [Place<'a>; 2], [&'b str; 2])>;

/// They have the default settings, and go with this.
pub struct Links<'a> {
    pub path: Path<'a>,
    program: String,
    name: String,
}

impl<'a> Links<'a> {
    /// Starts pair number `pair`. Its addresses are from the range that is set aside for benchmarks.
    pub fn start(
        program: &str,
        pair: u8,
        settings: &str,
        under: &Path<'a>,
        client: &str,
        apart: Apart<'a, '_>,
    ) -> Self {
        let ends = apart.as_ref().map_or(&under.ends, |&(inside, _)| inside).clone();
        let (name, port, subnet) =
            (format!("ibtbench{pair}"), 4760 + u16::from(pair), format!("198.18.{}", 47 + pair));
        let path = Path { ends, address: format!("{subnet}.2") };
        let (links, locals) =
            (Self { path, program: program.into(), name: name.clone() }, [client, &under.address]);
        let chosen = std::env::var("IBTUN_BENCH_SETTINGS").unwrap_or_default();
        let mut settings = format!("{chosen} {settings}");
        if let Some(form) = receive() {
            settings = format!("receive {form} {settings}");
        }
        for (n, other) in [(0, 1), (1, 0)] {
            let netns =
                apart.as_ref().map(|(_, names)| format!("netns {}", names[n])).unwrap_or_default();
            let (local, own, fabric) = (locals[n], n + 1, fabric());
            under.ends[n].run(&format!(
                "{program} link add {name} fabric {fabric} local {local} port {port} {netns} \
                 address {subnet}.{own}/30 {settings} up"
            ));
            links.path.ends[n].run(&format!(
                "{program} neigh add {subnet}.{} lladdr {} dev {name}",
                other + 1,
                locals[other]
            ));
        }
        links.path.await_ping();
        links
    }

    /// Gives the links IPv6 addresses too, and returns the path between those.
    pub fn add_ipv6(&self, under: [&str; 2]) -> Path<'a> {
        let Self { path, program, name } = self;
        for (own, other) in [(1, 2), (2, 1)] {
            path.ends[own - 1].run(&format!(
                "ip address add fd47::{own}/64 dev {name} nodad
                 {program} neigh add fd47::{other} lladdr {} dev {name}",
                under[other - 1]
            ));
        }
        Path { address: "fd47::2".into(), ..path.clone() }
    }

    /// Measures with one setting changed at these ends, of which 0 is the client's.
    pub fn with(
        &self,
        ends: &[usize],
        name: &str,
        value: impl Display,
        work: impl FnOnce() -> Sample,
    ) -> Sample {
        let Self { path, program, name: link } = self;
        let set = |value: &dyn Display| {
            for &end in ends {
                path.ends[end].run(&format!("{program} link set {link} {name} {value}"));
            }
        };
        let shown = path.ends[0].run(&format!("{program} link showconf {link}"));
        let old =
            shown.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(" = ")).unwrap();
        set(&value);
        let sample = work();
        set(&old.replace("true", "on").replace("false", "off"));
        sample
    }

    pub fn status(&self, end: usize) -> Value {
        let (end, Self { program, name, .. }) = (&self.path.ends[end], self);
        end.sh.json(&end.line(&format!("{program} -j -d link show {name}")))[0].take()
    }

    /// What awk makes of a file in the `/proc` directory of each daemon.
    fn of_daemons(&self, script: &str, file: &str) -> [f64; 2] {
        [0, 1].map(|end| {
            let command = format!("awk '{script}' /proc/{}/{file}", self.status(end)["pid"]);
            self.path.ends[end].run(&command).trim().parse().unwrap()
        })
    }

    /// The resident memory of the larger daemon, after a load both ways.
    pub fn memory(&self) -> Sample {
        self.path.both_ways("-P 4");
        let [client, server] = self.of_daemons("/^Rss/ { print $2 }", "smaps_rollup");
        sample(client.max(server) / 1024.0, "MiB")
    }

    /// The CPU time of both daemons' workers for a ping, at so many a second.
    pub fn cost_of_a_ping(&self, rate: u64) -> Sample {
        let is_worker = "c = FILENAME; sub(/schedstat/, \"comm\", c); getline name <c";
        let script = format!(
            "{{ {is_worker} }} name ~ /queue/ {{ sum += $1 }} END {{ printf \"%.0f\", sum }}"
        );
        let used = || self.of_daemons(&script, "task/*/schedstat").iter().sum::<f64>();
        let (before, count) = (used(), rate * seconds());
        let (gap, address) = (1.0 / rate as f64, &self.path.address);
        self.path.ends[0].run(&format!("ping -q -i {gap} -c {count} {address}"));
        sample((used() - before) / 1e3 / count as f64, "µs")
    }
}

impl Drop for Links<'_> {
    fn drop(&mut self) {
        let Self { path, program, name } = self;
        for end in &path.ends {
            end.sh.attempt(&end.line(&format!("{program} link del {name}")));
        }
    }
}
