//! From samples to a table, a JSON file and a chart.

use std::fmt::Write;

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::load::Sample;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

/// The least ratios that depend on the fabric or the provider.
const LEAST_ON: [(&str, &str, f64); 4] = [
    ("stream / released-stream", "tcp", 1.05),
    ("stream / released-stream", "rxe", 1.1),
    ("stream / ib_send_bw", "rxe", 1.2),
    ("stream / ib_send_bw", "siw", 0.85),
];

/// The ratios that the chart shows, with their labels. More is better in each.
const CHARTED: [(&str, &str); 14] = [
    ("stream / ib_send_bw", "One stream / ib_send_bw"),
    ("stream / rstream", "One stream / rsockets"),
    ("stream / openvpn", "One stream / OpenVPN without a cipher"),
    ("stream / vxlan", "One stream / VXLAN"),
    ("64-streams / vxlan-64-streams", "64 streams / VXLAN"),
    ("8-senders / vxlan-8-senders", "8 senders to one host / VXLAN"),
    ("unmerged-udp-1400 / vxlan-udp-1400", "UDP datagrams / VXLAN"),
    ("udp-1400 / vxlan-udp-1400", "The same with merge-udp on / VXLAN"),
    ("round-trips / vxlan-round-trips", "Round trips / VXLAN"),
    ("redis / vxlan-redis", "Redis requests / VXLAN"),
    ("rsync / vxlan-rsync", "rsync / VXLAN"),
    ("tunnel / stream", "A stream in a tunnel / a plain stream"),
    ("encrypted / stream", "An encrypted stream / a plain stream"),
    ("mtu-1500 / stream", "MTU 1500 / the default MTU"),
];

/// What of a sample is compared, with the words that the ratio's name gets for it.
type Measure = (&'static str, fn(&Sample) -> Option<f64>);

const VALUE: Measure = ("", |it| Some(it.value));
const CPU: Measure = (", CPU", |it| it.cpu_ns_per_byte);
const LOAD: Measure = (", Gb/s", |it| it.load);

/// The first work of each, divided by the second in the same round.
const RATIOS: &[(&str, &str, Measure, Target)] = &[
    ("tunnel", "stream", VALUE, Target::AtLeast(0.8)),
    ("large-tunnel", "stream", VALUE, Target::AtLeast(0.8)),
    ("encrypted", "stream", VALUE, Target::AtLeast(0.85)),
    ("stream", "one-queue", VALUE, Target::None),
    ("round-trips", "one-queue-round-trips", VALUE, Target::None),
    ("rsync", "vxlan-rsync", VALUE, Target::None),
    ("redis", "vxlan-redis", VALUE, Target::None),
    ("short-connections", "vxlan-short-connections", VALUE, Target::None),
    ("ipv6", "vxlan-ipv6", VALUE, Target::None),
    ("64-streams", "vxlan-64-streams", VALUE, Target::None),
    ("8-senders", "vxlan-8-senders", VALUE, Target::None),
    ("udp-64", "vxlan-udp-64", VALUE, Target::AtLeast(1.5)),
    ("udp-1400", "vxlan-udp-1400", VALUE, Target::AtLeast(1.5)),
    ("unmerged-udp-64", "vxlan-udp-64", VALUE, Target::AtLeast(1.2)),
    ("unmerged-udp-1400", "vxlan-udp-1400", VALUE, Target::AtLeast(1.2)),
    ("udp-64", "released-udp-64", VALUE, Target::None),
    ("udp-1400", "released-udp-1400", VALUE, Target::None),
    ("round-trips", "vxlan-round-trips", VALUE, Target::AtLeast(1.5)),
    ("round-trips", "released-round-trips", VALUE, Target::None),
    ("cpu-10", "released-cpu-10", VALUE, Target::AtMost(1.5)),
    ("cpu-1000", "released-cpu-1000", VALUE, Target::AtMost(1.5)),
    ("full-20M", "underlay-full-20M", VALUE, Target::AtMost(2.0)),
    ("full-20M", "underlay-full-20M", LOAD, Target::AtLeast(0.9)),
    ("full-1G", "underlay-full-1G", VALUE, Target::AtMost(3.0)),
    ("full-1G", "underlay-full-1G", LOAD, Target::AtLeast(0.9)),
    ("ideal", "relay", VALUE, Target::AtLeast(1.0)),
    ("ideal", "relay", CPU, Target::AtMost(1.0)),
    ("offload-off", "released-offload-off", VALUE, Target::AtLeast(1.5)),
    ("stream", "released-stream", VALUE, Target::AtLeast(1.0)),
    ("stream", "ib_send_bw", VALUE, Target::AtLeast(1.0)),
    ("stream", "rstream", VALUE, Target::AtLeast(0.85)),
    ("mtu-1500", "stream", VALUE, Target::AtLeast(0.85)),
    ("4-streams", "stream", VALUE, Target::AtLeast(0.9)),
    ("both-ways", "stream", VALUE, Target::AtLeast(0.9)),
    ("request-polling", "openvpn-request", VALUE, Target::AtMost(0.7)),
    ("loaded-ping", "openvpn-loaded-ping", VALUE, Target::AtMost(1.0)),
    ("memory", "memory-allowed", VALUE, Target::AtMost(1.0)),
    ("request", "openvpn-request", VALUE, Target::None),
    ("request", "ib_send_lat", VALUE, Target::None),
    ("stream", "openvpn", VALUE, Target::None),
    ("stream", "vxlan", VALUE, Target::None),
    ("stream", "relay", VALUE, Target::None),
    ("stream", "underlay", VALUE, Target::None),
];

/// The median of some values, and their range.
#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    median: f64,
    least: f64,
    most: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (least, most, len) = (*values.first()?, *values.last()?, values.len());
        Some(Self { median: f64::midpoint(values[(len - 1) / 2], values[len / 2]), least, most })
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self { median, least, most }, digits) =
            (self, if self.median < 100.0 { 2 } else { 0 });
        out.pad(&format!("{median:.digits$} [{least:.digits$} to {most:.digits$}]"))
    }
}

#[derive(Serialize)]
struct Ratio {
    name: String,
    #[serde(flatten)]
    spread: Spread,
    target: Target,
    met: Option<bool>,
}

impl Ratio {
    fn verdict(&self) -> String {
        let word = if self.met == Some(true) { "met" } else { "MISSED" };
        match self.target {
            Target::AtLeast(limit) => format!("at least {limit}: {word}"),
            Target::AtMost(limit) => format!("at most {limit}: {word}"),
            Target::None => String::new(),
        }
    }
}

/// Reads lines until they end, and writes `stem.json` and `stem.svg`.
pub fn run(stem: &str) {
    let (mut facts, mut works) = (Map::new(), Vec::<(String, Vec<Sample>)>::new());
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let mut entry: Value = serde_json::from_str(&line).unwrap_or_default();
        if let Some(fact) = entry["fact"].as_str() {
            facts.insert(fact.into(), entry["value"].clone());
        } else if let Ok(sample) = serde_json::from_value::<Sample>(entry["sample"].take()) {
            let name = entry["work"].as_str().unwrap();
            eprintln!(
                "round {} of {}: {name} {:.2} {}",
                entry["round"], entry["rounds"], sample.value, sample.unit
            );
            match works.iter_mut().find(|(known, _)| known == name) {
                Some((_, samples)) => samples.push(sample),
                None => works.push((name.into(), vec![sample])),
            }
        } else {
            eprintln!("{line}");
        }
    }
    if facts.remove("complete").is_none() {
        eprintln!("The run did not finish, so there is no report.");
        std::process::exit(1);
    }

    println!(
        "\n{:<24} {:<32} {:>11} {:>16}",
        "work", "median [range]", "CPU ns/byte", "retransmissions"
    );
    for (name, samples) in &works {
        let spread = |of: fn(&Sample) -> Option<f64>| Spread::of(samples.iter().filter_map(of));
        let median =
            |of, digits| spread(of).map_or("-".into(), |it| format!("{:.digits$}", it.median));
        let value = format!("{} {}", spread(|it| Some(it.value)).unwrap(), samples[0].unit);
        println!(
            "{name:<24} {value:<32} {:>11} {:>16}",
            median(|it| it.cpu_ns_per_byte, 2),
            median(|it| it.retransmissions, 0)
        );
    }
    let samples = |name| works.iter().find(|(known, _)| known == name).map(|(_, it)| it);
    let under = facts["adapter"]["provider"].as_str().or(facts["fabric"].as_str()).unwrap();
    let ratios = RATIOS.iter().filter_map(|&(ours, theirs, (words, measure), target)| {
        let rounds = samples(ours)?.iter().zip(samples(theirs)?);
        let spread = Spread::of(rounds.filter_map(|(a, b)| Some(measure(a)? / measure(b)?)))?;
        let name = format!("{ours} / {theirs}{words}");
        let least = LEAST_ON.iter().find(|it| (it.0, it.1) == (&name, under));
        let target = least.map_or(target, |it| Target::AtLeast(it.2));
        let met = match target {
            Target::AtLeast(limit) => Some(spread.median >= limit),
            Target::AtMost(limit) => Some(spread.median <= limit),
            Target::None => None,
        };
        Some(Ratio { name, spread, target, met })
    });
    let ratios: Vec<_> = ratios.collect();
    println!("\n{:<44} {:<24} target", "ratio", "median [range]");
    for it in &ratios {
        println!("{:<44} {:<24} {}", it.name, it.spread, it.verdict());
    }

    let title = format!("ibtun on {under}: rates as ratios within one run");
    std::fs::write(format!("{stem}.svg"), chart(&title, &ratios).unwrap()).unwrap();
    let works: Map<_, _> =
        works.into_iter().map(|(name, samples)| (name, json!(samples))).collect();
    facts.extend([("ratios".into(), json!(ratios)), ("samples".into(), works.into())]);
    std::fs::write(format!("{stem}.json"), format!("{:#}\n", Value::Object(facts))).unwrap();
    println!("\nWrote {stem}.json and {stem}.svg");
}

/// A bar for each median, and a line for its range.
fn chart(title: &str, ratios: &[Ratio]) -> Result<String, std::fmt::Error> {
    const LEFT: f64 = 290.0;
    const WIDEST: f64 = 3.0;
    let spread_of = |name| Some(ratios.iter().find(|ratio| ratio.name == name)?.spread);
    let rows: Vec<_> =
        CHARTED.iter().filter_map(|&(name, label)| Some((label, spread_of(name)?))).collect();
    let (x, height) = (|value: f64| LEFT + 140.0 * value.min(WIDEST), 70 + 26 * rows.len());
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='770' height='{height}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n<text x='10' y='22' font-weight='bold'>{title}</text>\n"
    );
    for tick in 0..=3 {
        let (at, foot, colour) =
            (x(tick.into()), height - 28, if tick == 1 { "#555" } else { "#ddd" });
        writeln!(svg, "<path d='M{at} 36V{foot}' stroke='{colour}'/>")?;
        writeln!(svg, "<text x='{at}' y='{}' text-anchor='middle'>{tick}</text>", foot + 16)?;
    }
    for (top, (label, Spread { median, least, most })) in (40..).step_by(26).zip(rows) {
        let (baseline, width) = (top + 14, x(median) - LEFT);
        writeln!(svg, "<text x='{}' y='{baseline}' text-anchor='end'>{label}</text>", LEFT - 8.0)?;
        writeln!(
            svg,
            "<rect x='{LEFT}' y='{top}' width='{width:.1}' height='18' fill='#4a90c2'/>"
        )?;
        writeln!(svg, "<path d='M{:.1} {}H{:.1}' stroke='black'/>", x(least), top + 9, x(most))?;
        writeln!(svg, "<text x='{}' y='{baseline}'>{median:.2}</text>", x(WIDEST) + 12.0)?;
    }
    Ok(svg + "</svg>\n")
}
