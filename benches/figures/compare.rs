//! ibtun beside its peers, in one run and in alternating order.

use std::cell::Cell;

use serde_json::json;

use crate::lab::{Lab, Reach, Shell, fabric};
use crate::links::{Apart, Links};
use crate::load::{Job, Path, Place, Sample, rounds, sample, seconds, streams_on};

const BOTH_ENDS: &[usize] = &[0, 1];
/// How many datagrams may be under way.
const WINDOW: u64 = 256;

pub type Work<'a> = (&'static str, Box<dyn Fn() -> Sample + 'a>);

pub fn run(only: &[&str]) {
    if let Ok(hosts) = std::env::var("IBTUN_BENCH_HOSTS") {
        let hosts: Vec<_> =
            hosts.split(' ').map(|it| it.rsplit_once('=').expect("HOST=ADDRESS")).collect();
        let shells =
            [0, 1].map(|n| Shell::new(Reach::Ssh(hosts[n].0.into()), "/run/ibtun".as_ref()));
        let ends = shells.each_ref().map(|sh| Place { sh, enter: String::new() });
        let under = Path { ends, address: hosts[1].1.into() };
        return measure(
            &under,
            &Links::start("ibtun", 0, "", &under, hosts[0].1, None),
            Vec::new(),
            only,
        );
    }
    let lab = Lab::new();
    let sites = [lab.site(1), lab.site(2)];
    let inside = sites.each_ref().map(|site| Place { sh: &lab.sh, enter: site.inside("") });
    let namespaces = sites.each_ref().map(|site| site.ns.as_str());
    if fabric() == "verbs" {
        let here = Place { sh: &lab.sh, enter: String::new() };
        let under = Path { ends: [here.clone(), here], address: "198.51.100.2".into() };
        let (links, release) = start_links(&under, "198.51.100.1", Some((&inside, namespaces)));
        let mut works = Vec::new();
        add_own_datagrams(&mut works, &links);
        add_release(&mut works, &links, release.as_ref());
        return measure(&under, &links, works, only);
    }

    inside[0].run(&format!("ip link add wire type veth peer name wire netns {}", namespaces[1]));
    crate::relay::start(namespaces);
    crate::ideal::start(namespaces, [1, 2].map(|n| [198, 18, 4, n].into()));
    let raise = |device: &str, network: u8, mtu: u32| {
        for (n, end) in (1..).zip(&inside) {
            end.run(&format!("ip address add 198.18.{network}.{n}/30 dev {device}; ip link set {device} mtu {mtu} up"));
        }
        Path { ends: inside.clone(), address: format!("198.18.{network}.2") }
    };
    let (under, relay) = (raise("wire", 0, 9000), raise("relay", 1, 65520));
    let ideal = raise("ideal", 4, 65520);
    // A worker closes an idle ring, and the ideal fabric has no control thread to open another.
    let _keeps_open = inside[0].spawn(&format!("ping -i 20 {}", ideal.address), 7200);
    for (other, end) in [2, 1].into_iter().zip(&inside) {
        end.run(&format!("ip link add vx type vxlan id 1 remote 198.18.0.{other} dstport 4789"));
    }
    let vxlan = raise("vx", 2, 8950);
    let openvpn = Path { ends: inside.clone(), address: "198.18.3.2".into() };
    let _daemons = best_openvpn(&openvpn);
    let (links, release) = start_links(&under, "198.18.0.1", None);
    let key = format!("key-file {}", lab.write("key", "a secret that is long enough"));
    let [encrypted, one_queue] = [(2, &*key), (3, "queues 1")]
        .map(|(pair, settings)| Links::start("ibtun", pair, settings, &under, "198.18.0.1", None));
    let ipv6 = links.add_ipv6(["198.18.0.1", "198.18.0.2"]);
    for (n, end) in (1..).zip(&inside) {
        end.run(&format!(
            "ip address add fd02::{n}/64 dev vx nodad
             ip link add inner type vxlan id 3 remote 198.18.47.{0} dstport 4789
             ip link add large type vxlan id 4 remote 198.18.47.{0} dstport 4789",
            3 - n
        ));
    }
    let vxlan_ipv6 = Path { address: "fd02::2".into(), ..vxlan.clone() };
    let (tunnel, large_tunnel) = (raise("inner", 5, 1450), raise("large", 6, 65470));
    let [many, vxlan_many] = crate::applications::many_senders(&lab, &inside[1], namespaces[1]);
    let mut works: Vec<Work<'_>> = vec![
        ("tunnel", Box::new(|| tunnel.stream(""))),
        ("large-tunnel", Box::new(|| large_tunnel.stream(""))),
        ("encrypted", Box::new(|| encrypted.path.stream(""))),
        ("one-queue", Box::new(|| one_queue.path.stream(""))),
        ("one-queue-round-trips", Box::new(|| one_queue.path.datagrams(64, 1))),
        ("ipv6", Box::new(|| ipv6.stream(""))),
        ("vxlan-ipv6", Box::new(|| vxlan_ipv6.stream(""))),
        ("64-streams", Box::new(|| links.path.stream("-P 64"))),
        ("vxlan-64-streams", Box::new(|| vxlan.stream("-P 64"))),
        ("8-senders", Box::new(|| streams_on(&many))),
        ("vxlan-8-senders", Box::new(|| streams_on(&vxlan_many))),
        ("openvpn", Box::new(|| openvpn.stream(""))),
        ("vxlan", Box::new(|| vxlan.stream(""))),
        ("relay", Box::new(|| relay.stream(""))),
        ("ideal", Box::new(|| ideal.stream(""))),
        ("openvpn-request", Box::new(|| openvpn.request())),
        ("openvpn-loaded-ping", Box::new(|| openvpn.loaded_ping())),
        ("full-20M", Box::new(|| shaped(&under, 20, &links.path))),
        ("underlay-full-20M", Box::new(|| shaped(&under, 20, &under))),
        ("full-1G", Box::new(|| shaped(&under, 1000, &links.path))),
        ("underlay-full-1G", Box::new(|| shaped(&under, 1000, &under))),
    ];
    works.extend(crate::applications::works(&lab, [&links.path, &vxlan]));
    add_datagrams(&mut works, ["vxlan-udp-64", "vxlan-udp-1400", "vxlan-round-trips"], &vxlan);
    add_own_datagrams(&mut works, &links);
    add_release(&mut works, &links, release.as_ref());
    measure(&under, &links, works, only);
}

/// This build's links, and those of the release if there is one to compare with.
fn start_links<'a>(
    under: &Path<'a>,
    client: &str,
    apart: Apart<'a, '_>,
) -> (Links<'a>, Option<Links<'a>>) {
    let start = |program: &str, pair| Links::start(program, pair, "", under, client, apart);
    (start("ibtun", 0), std::env::var("IBTUN_BENCH_RELEASE").ok().map(|program| start(&program, 1)))
}

fn add_datagrams<'a>(works: &mut Vec<Work<'a>>, names: [&'static str; 3], path: &'a Path<'_>) {
    for (name, (size, window)) in names.into_iter().zip([(64, WINDOW), (1400, WINDOW), (64, 1)]) {
        works.push((name, Box::new(move || path.datagrams(size, window))));
    }
}

/// Adds this build's datagram workloads, with the default settings and with `merge-udp on`.
fn add_own_datagrams<'a>(works: &mut Vec<Work<'a>>, links: &'a Links<'_>) {
    add_datagrams(works, ["unmerged-udp-64", "unmerged-udp-1400", "round-trips"], &links.path);
    for (name, size) in [("udp-64", 64), ("udp-1400", 1400)] {
        let work = move || links.path.datagrams(size, WINDOW);
        works.push((name, Box::new(move || links.with(BOTH_ENDS, "merge-udp", "on", work))));
    }
}

/// Adds the work that is compared with the release's.
fn add_release<'a>(
    works: &mut Vec<Work<'a>>,
    links: &'a Links<'_>,
    release: Option<&'a Links<'_>>,
) {
    let Some(release) = release else { return };
    let names = ["released-udp-64", "released-udp-1400", "released-round-trips"];
    add_datagrams(works, names, &release.path);
    for ([slow, fast, plain], links) in [
        (["cpu-10", "cpu-1000", "offload-off"], links),
        (["released-cpu-10", "released-cpu-1000", "released-offload-off"], release),
    ] {
        let stream = move || links.with(&[0], "offload", "off", || links.path.stream(""));
        works.push((slow, Box::new(move || links.cost_of_a_ping(10))));
        works.push((fast, Box::new(move || links.cost_of_a_ping(1000))));
        works.push((plain, Box::new(move || links.with(BOTH_ENDS, "mtu", 1500, stream))));
    }
    works.push(("released-stream", Box::new(|| release.path.stream(""))));
}

/// Pings beside four streams, while the underlay carries so many Mbit/s each way.
fn shaped(under: &Path<'_>, rate: u32, path: &Path<'_>) -> Sample {
    let tc =
        |words: &str| under.ends.iter().for_each(|end| _ = end.run(&format!("tc qdisc {words}")));
    tc(&format!("add dev wire root tbf rate {rate}mbit burst 128k latency 20ms"));
    let sample = path.ping_beside_streams();
    tc("del dev wire root");
    sample
}

/// Starts the tunnel with no cipher, at the MTU that gives it the fastest stream.
fn best_openvpn<'a>(path: &'a Path<'_>) -> [Job<'a>; 2] {
    let start = |mtu: u32| {
        let daemons = [(1, 2), (2, 1)].map(|(own, other)| {
            let command = format!(
                "openvpn --dev tun --cipher none --auth none --disable-dco --fast-io --tun-mtu {mtu} \
                 --mssfix 0 --sndbuf 4194304 --rcvbuf 4194304 --remote 198.18.0.{other} \
                 --ifconfig 198.18.3.{own} 198.18.3.{other}"
            );
            path.ends[own - 1].spawn(&command, 7200)
        });
        path.await_ping();
        daemons
    };
    let rates = [8900, 24000, 60000]
        .map(|mtu| (mtu, start(mtu).first().map(|_| path.stream("").value).unwrap()));
    let (mtu, _) = rates.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    println!("{}", json!({"fact": "openvpn_mtu", "value": mtu}));
    start(mtu)
}

fn measure(under: &Path<'_>, links: &Links<'_>, others: Vec<Work<'_>>, only: &[&str]) {
    let (ours, rate) = (&links.path, Cell::new(0.5));
    let queues = links.status(1)["settings"]["queues"].as_f64().unwrap();
    let stream = || Some(ours.stream("")).inspect(|sample| rate.set(sample.value)).unwrap();
    let mut works: Vec<Work<'_>> = others;
    works.push(("stream", Box::new(stream)));
    if fabric() == "verbs" {
        works.push(("ib_send_bw", Box::new(|| under.sends(65520))));
        works.push(("rstream", Box::new(|| under.rstream(rate.get()))));
        works.push(("ib_send_lat", Box::new(|| under.send_latency())));
    }
    works.push(("mtu-1500", Box::new(|| links.with(BOTH_ENDS, "mtu", 1500, || ours.stream("")))));
    works.push(("4-streams", Box::new(|| ours.stream("-P 4"))));
    works.push(("both-ways", Box::new(|| ours.both_ways(""))));
    works.push(("loaded-ping", Box::new(|| ours.loaded_ping())));
    works.push(("request", Box::new(|| ours.request())));
    works.push((
        "request-polling",
        Box::new(|| links.with(BOTH_ENDS, "busy-poll", 200, || ours.request())),
    ));
    works.push(("underlay", Box::new(|| under.stream(""))));
    works.push(("memory", Box::new(|| links.memory())));
    let each = if links.status(1)["rails"][0]["receive"] == "own" { 64.0 } else { 32.0 };
    works.push(("memory-allowed", Box::new(move || sample(each * queues + 8.0, "MiB"))));
    for name in only {
        assert!(works.iter().any(|(known, _)| known == name), "there is no work named {name:?}");
    }
    works.retain(|(name, _)| only.is_empty() || only.contains(name));

    let machine = ours.ends[0].run("echo \"Linux $(uname -r), $(nproc) x$(grep -m1 'model name' /proc/cpuinfo | cut -d: -f2)\"");
    println!("{}", json!({"fact": "machine", "value": machine.trim()}));
    println!("{}", json!({"fact": "fabric", "value": fabric()}));
    println!("{}", json!({"fact": "adapter", "value": links.status(1)["adapter"]}));
    println!("{}", json!({"fact": "settings", "value": links.status(1)["settings"]}));
    println!("{}", json!({"fact": "seconds", "value": seconds()}));
    let rounds = rounds();
    for round in 1..=rounds {
        for (name, work) in &works {
            println!(
                "{}",
                json!({"work": name, "round": round, "rounds": rounds, "sample": work()})
            );
        }
        works.reverse();
    }
    println!("{}", json!({"fact": "complete", "value": true}));
}
