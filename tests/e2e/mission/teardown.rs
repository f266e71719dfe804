//! Rings destroyed under load.

use ibtun::api::Request;
use serde_json::{Value, json};

use crate::lab::{Lab, Node, Probe, eventually, fabric, setting, until};

/// One TCP stream that runs until the lab ends.
pub struct Stream<'a> {
    to: &'a Node<'a>,
}

impl<'a> Stream<'a> {
    pub fn start(from: &Node<'_>, to: &'a Node<'a>) -> Self {
        Self::at_rate(from, to, "0")
    }

    /// A stream that leaves most of an emulated CPU to other programs.
    pub fn slow(from: &Node<'_>, to: &'a Node<'a>) -> Self {
        Self::at_rate(from, to, "4M")
    }

    fn at_rate(from: &Node<'_>, to: &'a Node<'a>, rate: &str) -> Self {
        to.spawn("iperf3 --server --one-off --rcv-timeout 600000");
        to.awaits_listener(5201);
        from.spawn(&format!("iperf3 -c {} -t 0 --bitrate {rate}", to.address()));
        let stream = Self { to };
        stream.flows();
        stream
    }

    /// What the busiest socket has received. Nothing reconnects, so it is always the same one.
    fn received(&self) -> u64 {
        let sockets = self.to.run("ss -Htni state established sport = :5201");
        let counts =
            sockets.split_whitespace().filter_map(|word| word.strip_prefix("bytes_received:"));
        counts.map(|count| count.parse().unwrap()).max().unwrap_or(0)
    }

    #[track_caller]
    pub fn flows(&self) {
        let before = self.received();
        until("the stream to flow", || self.received() > before + (1 << 20));
    }

    pub fn end(self) {
        self.flows();
        self.to.lab.sh.run(&format!("ip netns pids {} | xargs -r kill -KILL || true", self.to.ns));
    }
}

fn stale(status: &Value) -> u64 {
    status["stale_completions"].as_object().unwrap().values().filter_map(Value::as_u64).sum()
}

/// How often a test tears a ring down. An emulated CPU needs up to a second for each time.
fn teardowns() -> u64 {
    setting("IBTUN_TEST_TEARDOWNS", if fabric() == "tcp" { 200 } else { 40 })
}

#[test]
#[ignore = "needs root"]
fn many_rounds_of_reset_and_down_leave_daemons_stream_and_books_whole() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    let pids = [a.pid(), b.pid()];
    let (stream, probe) = (Stream::start(&a, &b), Probe::start(&a, &b));
    let (ask, endpoint) = ([a.hotline(), b.hotline()], "198.51.100.2".parse().unwrap());
    let reset = Request::ResetPeer { endpoint };
    for round in 0..teardowns() {
        ask[0](&reset);
        probe.flows();
        for up in [false, true].map(Some) {
            ask[usize::from(round % 2 == 1)](&Request::SetLink { changes: Vec::new(), up });
        }
        probe.flows();
        // Without a rest, TCP would back off until it offered no load.
        if round % 5 == 4 {
            stream.flows();
        }
    }
    stream.end();
    probe.finish();

    assert_eq!([a.pid(), b.pid()], pids);
    a.run("ping -c 1 -w 60 fd09::2");
    close_all(&[&a, &b]);
    let status = a.status();
    println!("{}", json!([status["tx_slots"], status["stale_completions"], status["buffers"]]));
    assert!(a.peer(2)["reconnects"].as_u64() >= Some(2 * teardowns()));
    assert!(status["tx_slots"]["reclaimed"].as_u64() > Some(0) && stale(&status) > 0);
    assert_eq!(status["stale_completions"]["invalid"], 0);
}

/// Closes every connection, and waits until each link is at rest with no buffer missing.
pub fn close_all(nodes: &[&Node<'_>]) {
    for node in nodes {
        node.run("ibtun link set ibt0 down; ibtun link set ibt0 up");
    }
    let closed = json!({"outbound": 0, "inbound": 0, "closing": 0});
    let is_whole = |status: Value| {
        let buffers = &status["buffers"];
        status["connections"] == closed
            && buffers["rx_lost"] == 0
            && buffers["replies_free"] == buffers["replies_total"]
    };
    until("no connections", || nodes.iter().all(|node| is_whole(node.comes_to_rest())));
}

/// What a daemon holds: descriptors, threads and RDMA objects, and then resident KiB.
pub fn holdings(node: &Node<'_>) -> (String, u64) {
    let pid = node.pid();
    let mut census = format!("ls /proc/{pid}/fd | wc -l; ls /proc/{pid}/task | wc -l");
    if fabric() == "verbs" {
        census = format!(
            "{census}; for kind in qp cm_id mr cq srq pd; do rdma resource show $kind pid {pid} | wc -l; done"
        );
    }
    // On tcp the pools become resident as they are first used, so they are left out.
    let pool = if fabric() == "tcp" { "$2 >= 15000" } else { "0" };
    let resident = format!(
        "awk '/^Size:/ {{ pool = {pool} }} /^Anonymous:/ && !pool {{ sum += $2 }} \
         END {{ print sum }}' /proc/{pid}/smaps"
    );
    (node.lab.sh.run(&census), node.lab.sh.run(&resident).trim().parse().unwrap())
}

#[test]
#[ignore = "needs root"]
fn many_teardowns_under_load_harm_no_packet_and_leak_nothing() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    let (hotline, endpoint) = (a.hotline(), "198.51.100.2".parse().unwrap());
    let reset = Request::ResetPeer { endpoint };
    let tear_down = |count| {
        let probe = Probe::start(&a, &b);
        for _ in 0..count {
            probe.flows();
            hotline(&reset);
        }
        probe.finish()
    };
    let fresh = [holdings(&a).0, holdings(&b).0];
    // The allocator and the libraries take their working set.
    tear_down(50);
    close_all(&[&a, &b]);
    let warm = [holdings(&a).1, holdings(&b).1];

    let count = teardowns();
    let arrived = tear_down(count);
    close_all(&[&a, &b]);
    for (index, node) in [&a, &b].into_iter().enumerate() {
        let resident = eventually(|| match holdings(node) {
            (census, resident) if census == fresh[index] => Ok(resident),
            (census, _) => Err(format!("{census:?} to be {:?}", fresh[index])),
        });
        let status = node.status();
        println!("{:?}; resident {} KiB, then {resident} KiB", fresh[index], warm[index]);
        println!("{}", json!([status["tx_slots"], status["stale_completions"], status["buffers"]]));
        // The allocator keeps the pages of the most packets that ever waited for a connection.
        assert!(resident <= warm[index] + 2048);
    }
    println!("{count} teardowns, {arrived} datagrams checked");
    assert!(a.peer(2)["reconnects"].as_u64() >= Some(count));
}

#[test]
#[ignore = "needs root"]
fn a_tiny_ring_that_fills_in_a_burst_drains_and_resumes() {
    let lab = Lab::new();
    let tiny = "queues 1 txring 2 rxring 2";
    let [a, b] = lab.mesh([tiny, tiny]);
    a.pings(&b);
    let receiver = b.within(|| std::net::UdpSocket::bind("0.0.0.0:7"));
    let sender = a.within(|| std::net::UdpSocket::bind("0.0.0.0:0"));
    rustix::net::sockopt::set_socket_send_buffer_size_force(&sender, 8 << 20).unwrap();
    a.freeze();
    for _ in 0..100 {
        sender.send_to(&vec![0; 30_000], "10.9.0.2:7").unwrap();
    }
    a.thaw();
    // A pause ends after 100 ms, so a slow machine may drop some. Each is counted.
    until("the burst", || {
        b.peer(1)["rx_packets"].as_u64().unwrap() + a.count("drops", "ring_full") == 101
    });
    a.comes_to_rest();
    a.pings(&b);
    drop(receiver);
}

#[test]
#[ignore = "needs root"]
fn back_pressure_carries_a_burst_through_a_tiny_ring_without_loss() {
    const BURST: u64 = 6;
    let lab = Lab::new();
    let [a, b] = lab.mesh(["queues 1 txring 2", "queues 1"]);
    a.pings(&b);
    let _receiver = b.within(|| std::net::UdpSocket::bind("0.0.0.0:7"));
    let sender = a.within(|| std::net::UdpSocket::bind("0.0.0.0:0"));
    let arrived = || b.peer(1)["rx_packets"].as_u64().unwrap();
    let dropped = || a.count("drops", "ring_full");
    // The worker finds a whole burst at once, of packets too long to share a slot, so without
    // back-pressure every burst loses some. With it, only one that the machine holds up does.
    until("a burst that loses nothing", || {
        a.comes_to_rest();
        let (arrived_before, dropped_before) = (arrived(), dropped());
        a.freeze();
        for _ in 0..BURST {
            sender.send_to(&[0; 3000], "10.9.0.2:7").unwrap();
        }
        a.thaw();
        until("the burst", || arrived() + dropped() >= arrived_before + dropped_before + BURST);
        dropped() == dropped_before
    });
}
