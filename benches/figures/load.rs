//! The programs that load a path between two hosts, and what they measure.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::lab::{Shell, quote, setting, until};

/// Where commands run: a machine, and what puts them in a namespace of it.
#[derive(Clone)]
pub struct Place<'a> {
    pub sh: &'a Shell,
    pub enter: String,
}

impl Place<'_> {
    pub fn line(&self, command: &str) -> String {
        format!("{} bash -eo pipefail -c {}", self.enter, quote(command))
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.sh.run(&self.line(command))
    }

    /// Starts a program that ends with the result, or else by itself.
    pub fn spawn(&self, command: &str, seconds: u64) -> Job<'_> {
        let line =
            format!("setsid {} timeout {seconds} {command} &>/dev/null & echo $!", self.enter);
        Job(self.sh, self.sh.run(&line).trim().parse().unwrap())
    }

    /// The machine's busy time so far, in nanoseconds.
    fn busy(&self) -> f64 {
        let ticks =
            self.sh.run("read -r _ a b c _ _ d e _ </proc/stat; echo $((a + b + c + d + e))");
        ticks.trim().parse::<f64>().unwrap() * 1e7
    }
}

pub struct Job<'a>(&'a Shell, u64);

impl Drop for Job<'_> {
    fn drop(&mut self) {
        self.0.attempt(&format!("kill {}", self.1));
        until("a program to end", || !self.0.is_running(self.1));
    }
}

/// One measurement.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sample {
    pub value: f64,
    pub unit: String,
    /// Of both ends, and of all else on their machines.
    pub cpu_ns_per_byte: Option<f64>,
    pub retransmissions: Option<f64>,
    /// The Gb/s of the streams that it was measured beside.
    pub load: Option<f64>,
}

pub fn sample(value: f64, unit: &str) -> Sample {
    assert!(value > 0.0, "nothing was measured");
    Sample { value, unit: unit.into(), ..Sample::default() }
}

pub fn rounds() -> usize {
    setting("IBTUN_BENCH_ROUNDS", 5).try_into().unwrap()
}

pub fn seconds() -> u64 {
    setting("IBTUN_BENCH_SECONDS", 3)
}

/// A way from a client to a server at an address.
#[derive(Clone)]
pub struct Path<'a> {
    pub ends: [Place<'a>; 2],
    pub address: String,
}

/// Not iperf3's usual one, which a real host may be using.
pub const PORT: u16 = 4757;

impl Path<'_> {
    pub fn await_ping(&self) {
        let client = &self.ends[0];
        client.sh.insist(&client.line(&format!("ping -c 1 -W 1 {}", self.address)));
    }

    fn busy(&self) -> f64 {
        let [client, server] = &self.ends;
        client.busy() + if std::ptr::eq(client.sh, server.sh) { 0.0 } else { server.busy() }
    }

    /// Starts a server, and waits until `listing` shows its port.
    fn serve(&self, server: &str, listing: &str, port: u16) -> Job<'_> {
        let job = self.ends[1].spawn(server, seconds() + 240);
        until(server, || self.ends[1].run(listing).contains(&format!(":{port} ")));
        job
    }

    /// Runs a client against its server. Also gives the CPU time.
    pub fn run(&self, server: &str, listing: &str, client: &str) -> (String, f64) {
        let _server = self.serve(server, listing, PORT);
        let before = self.busy();
        (self.ends[0].run(client), self.busy() - before)
    }

    fn iperf_server(&self, port: u16) -> String {
        format!("iperf3 -s -1 -B {} -p {port}", self.address)
    }

    fn iperf_client(&self, port: u16, options: &str) -> String {
        format!("iperf3 -J -p {port} -c {} -t {} {options}", self.address, seconds())
    }

    /// iperf3, with a command beside it whose output comes first.
    fn iperf(&self, options: &str, beside: &str) -> (String, Value, f64) {
        let client = self.iperf_client(PORT, options);
        let client = format!("{beside} & report=$({client}); wait; echo; echo; echo \"$report\"");
        let (said, busy) = self.run(&self.iperf_server(PORT), "ss -Hltn", &client);
        let (first, report) = said.rsplit_once("\n\n").expect(&said);
        (first.into(), totals(report), busy)
    }

    pub fn stream(&self, options: &str) -> Sample {
        let (_, totals, busy) = self.iperf(options, "true");
        throughput(&[totals], busy)
    }

    /// Two iperf3s. With `--bidir`, both ends send on one connection if the two arrive out of order.
    pub fn both_ways(&self, options: &str) -> Sample {
        let _server = self.serve(&self.iperf_server(PORT + 1), "ss -Hltn", PORT + 1);
        let back = self.iperf_client(PORT + 1, &format!("-R {options}"));
        let (back, forth, busy) = self.iperf(options, &back);
        throughput(&[forth, totals(&back)], busy)
    }

    /// How many datagrams reach the server, with this program at both ends.
    pub fn datagrams(&self, size: usize, window: u64) -> Sample {
        let program = quote(std::env::current_exe().unwrap().to_str().unwrap());
        let [server, client] = ["serve", "send"].map(|role| {
            format!(
                "{program} datagrams {role} {}:{PORT} {size} {window} {}",
                self.address,
                seconds()
            )
        });
        let (said, _) = self.run(&server, "ss -Hlun", &client);
        sample(said.trim().parse::<f64>().unwrap() / 1e3, "k/s")
    }

    /// The 99th percentile of pings beside a stream.
    pub fn loaded_ping(&self) -> Sample {
        let (times, _) = self.pings_beside("", 0.3, seconds().max(2) - 1);
        sample(times[times.len() * 99 / 100], "µs")
    }

    /// The median of pings beside four streams, once those have had time to fill every queue.
    pub fn ping_beside_streams(&self) -> Sample {
        let (times, load) =
            self.pings_beside(&format!("-P 4 -t {}", seconds() + 4), 3.0, seconds());
        Sample { load: Some(load), ..sample(times[times.len() / 2], "µs") }
    }

    /// Their times in order, and the Gb/s of iperf3.
    fn pings_beside(&self, options: &str, after: f64, seconds: u64) -> (Vec<f64>, f64) {
        let ping = format!("(sleep {after}; ping -n -i 0.003 -w {seconds} {})", self.address);
        let (said, totals, busy) = self.iperf(options, &ping);
        let time = |rest: &str| rest.split(' ').next()?.parse().ok().map(|ms: f64| ms * 1e3);
        let mut times: Vec<f64> = said.split("time=").skip(1).filter_map(time).collect();
        // One that was lost took at least as long as the longest that came back.
        let longest = times.iter().copied().fold(0.0, f64::max);
        times.resize(field(&said, "ping statistics ---", 0), longest);
        times.sort_by(f64::total_cmp);
        (times, throughput(&[totals], busy).value)
    }

    /// The median time from a 64-byte TCP request to its response.
    pub fn request(&self) -> Sample {
        let options = format!("--tcp -i {} -p {PORT}", self.address);
        let client = format!(
            "sockperf ping-pong {options} -m 64 --full-rtt --no-rdtsc -t {}",
            seconds().max(2)
        );
        let (said, _) =
            self.run(&format!("sockperf server {options} --uc-reuseaddr"), "ss -Hltn", &client);
        sample(field(&said, "percentile 50.000 =", 0), "µs")
    }

    fn rdma(&self, program: &str, server: &str) -> (String, f64) {
        let client = format!("timeout 200 {program} {server} {}", self.address);
        self.run(program, "rdma resource show cm_id state LISTEN", &client)
    }

    /// `ib_send_bw`'s rate, from its count of messages. Its own figure is zero whenever it fails
    /// to calibrate its clock.
    pub fn sends(&self, size: u32) -> Sample {
        let (counted, all) = (seconds() as f64, seconds() + 2);
        let (said, busy) =
            self.rdma(&format!("ib_send_bw -R -F -p {PORT} -s {size} -D {all} -f 1"), "");
        let rate = field::<f64>(&said, &format!("\n {size} "), 0) / counted;
        let bytes = rate * f64::from(size);
        Sample {
            cpu_ns_per_byte: Some(busy / (bytes * all as f64)),
            ..sample(bytes * 8e-9, "Gb/s")
        }
    }

    /// `ib_send_lat`'s mean round trip, from its count likewise.
    pub fn send_latency(&self) -> Sample {
        let (said, _) =
            self.rdma(&format!("ib_send_lat -R -F -p {PORT} -s 64 -D {} -f 1", seconds() + 2), "");
        sample(seconds() as f64 * 1e6 / field::<f64>(&said, "\n 64 ", 0), "µs")
    }

    /// rsockets, for a number of bytes that takes about as long at this rate.
    pub fn rstream(&self, gigabits: f64) -> Sample {
        let count = (gigabits * 1e9 / 8.0 * seconds() as f64 / 2.0 / 65536.0).ceil();
        let (said, busy) = self.rdma(&format!("rstream -p {PORT} -S 65536 -C {count} -I 1"), "-s");
        let bytes = 2.0 * count * 65536.0;
        Sample {
            cpu_ns_per_byte: Some(busy / bytes),
            ..sample(bytes * 8e-9 / field::<f64>(&said, "\ncustom ", 4), "Gb/s")
        }
    }
}

/// A stream on each of these paths at once. All of them are on one machine.
pub fn streams_on(paths: &[Path<'_>]) -> Sample {
    let on_ports = || paths.iter().zip(PORT + 100..);
    let _servers: Vec<_> = on_ports()
        .map(|(path, port)| path.serve(&path.iperf_server(port), "ss -Hltn", port))
        .collect();
    let mut clients = String::new();
    for (path, port) in on_ports() {
        clients += &path.ends[0].line(&path.iperf_client(port, ""));
        clients += " | jq -c 'del(.intervals, .start, .end.streams)' & ";
    }
    let (first, before) = (&paths[0], paths[0].busy());
    let reports = first.ends[0].sh.run(&format!("({clients} wait)"));
    throughput(&reports.lines().map(totals).collect::<Vec<_>>(), first.busy() - before)
}

fn totals(report: &str) -> Value {
    let mut report: Value = serde_json::from_str(report).expect(report);
    assert!(report["error"].is_null(), "iperf3: {}", report["error"]);
    report["end"].take()
}

/// Of iperf3s that ran at once.
fn throughput(totals: &[Value], busy: f64) -> Sample {
    let all = |sum, key| totals.iter().map(|it| it[sum][key].as_f64().unwrap()).sum::<f64>();
    Sample {
        cpu_ns_per_byte: Some(busy / all("sum_received", "bytes")),
        retransmissions: Some(all("sum_sent", "retransmits")),
        ..sample(all("sum_received", "bits_per_second") / 1e9, "Gb/s")
    }
}

/// The number in the `n`th word after `marker`.
pub fn field<T: std::str::FromStr>(said: &str, marker: &str, n: usize) -> T {
    let word = said.split_once(marker).and_then(|(_, rest)| rest.split_whitespace().nth(n));
    word.and_then(|word| word.trim_end_matches('s').parse().ok()).expect(said)
}
