//! Programs that people run over a link, and many senders to one host. Each workload also runs over the
//! kernel's VXLAN.

use crate::compare::Work;
use crate::lab::Lab;
use crate::load::{PORT, Path, Place, Sample, field, sample};

const SENDERS: u8 = 8;
const FILE_MEBIBYTES: u32 = 512;

/// The workloads on `paths`, which has the link and then VXLAN.
pub fn works<'a>(lab: &'a Lab, paths: [&'a Path<'_>; 2]) -> Vec<Work<'a>> {
    let mut works: Vec<Work<'a>> = Vec::new();
    for (path, [rsync, redis, short]) in paths.into_iter().zip([
        ["rsync", "redis", "short-connections"],
        ["vxlan-rsync", "vxlan-redis", "vxlan-short-connections"],
    ]) {
        works.push((rsync, Box::new(move || copy_a_file(lab, path))));
        works.push((redis, Box::new(move || ask_redis(path, "-n 200000"))));
        works.push((short, Box::new(move || ask_redis(path, "-n 20000 -k 0"))));
    }
    works
}

/// Copies a sparse file from an rsync daemon into memory, so that no disk is involved.
fn copy_a_file(lab: &Lab, path: &Path<'_>) -> Sample {
    let (source, address) = (lab.file("sparse"), &path.address);
    let config = lab.write("rsyncd.conf", &format!("[files]\npath = {}\nuid = 0\n", lab.file("")));
    lab.sh.run(&format!("truncate -s {FILE_MEBIBYTES}M {source}"));
    let server =
        format!("rsync --daemon --no-detach --config {config} --address {address} --port {PORT}");
    let client = format!(
        "copy=$(mktemp -p /dev/shm); trap 'rm $copy' EXIT; start=$(date +%s%N)
         rsync --whole-file rsync://{address}:{PORT}/files/sparse $copy; echo $(($(date +%s%N) - start))"
    );
    let (nanoseconds, _) = path.run(&server, "ss -Hltn", &client);
    let bits = f64::from(FILE_MEBIBYTES) * f64::from(8 << 20);
    sample(bits / nanoseconds.trim().parse::<f64>().unwrap(), "Gb/s")
}

/// GET requests from 50 clients. With `-k 0`, each request has a connection of its own.
fn ask_redis(path: &Path<'_>, options: &str) -> Sample {
    let address = &path.address;
    let server =
        format!("redis-server --bind {address} --port {PORT} --protected-mode no --save ''");
    let client = format!(
        "sysctl -qw net.ipv4.tcp_max_tw_buckets=0
         redis-benchmark -h {address} -p {PORT} -t get -q {options} 2>/dev/null | tr '\\r' '\\n' | grep second"
    );
    sample(field::<f64>(&path.run(&server, "ss -Hltn", &client).0, "GET:", 0) / 1e3, "k/s")
}

/// Gives the server a cable to each of several new hosts, and joins them by a link and by VXLAN. Returns the
/// paths from each host through the link, and then those through VXLAN.
pub fn many_senders<'a>(lab: &'a Lab, server: &Place<'a>, server_ns: &str) -> [Vec<Path<'a>>; 2] {
    let link = |n: u8, local: &str| {
        format!(
            "ibtun link add ibtmany fabric tcp local {local} port 4770 address 198.18.10.{n}/24 up"
        )
    };
    let vxlan = |n: u8, remote: &str| {
        format!(
            "ip link add vxmany up mtu 8950 type vxlan id 2 dstport 4789 {remote}
             ip address add 198.18.11.{n}/24 dev vxmany"
        )
    };
    server.run(&format!("{}; {}", link(100, "198.18.0.2"), vxlan(100, "")));
    let senders = (11..11 + SENDERS).map(|n| {
        let sender = Place { sh: &lab.sh, enter: lab.site(n).inside("") };
        sender.run(&format!(
            "ip link add wire up mtu 9000 type veth peer name wire{n} mtu 9000 netns {server_ns}
             ip address add 198.19.{n}.1/30 dev wire"
        ));
        server.run(&format!(
            "ip address add 198.19.{n}.2/30 dev wire{n}; ip link set wire{n} up
             ibtun neigh add 198.18.10.{n} lladdr 198.19.{n}.1 dev ibtmany"
        ));
        sender.run(&format!(
            "ip route add 198.18.0.2 via 198.19.{n}.2; {}; {}
             ibtun neigh add 198.18.10.100 lladdr 198.18.0.2 dev ibtmany",
            link(n, &format!("198.19.{n}.1")),
            vxlan(n, "remote 198.18.0.2")
        ));
        sender
    });
    let senders: Vec<_> = senders.collect();
    ["198.18.10.100", "198.18.11.100"].map(|address| {
        let path = |sender: &Place<'a>| Path {
            ends: [sender.clone(), server.clone()],
            address: address.into(),
        };
        senders.iter().map(path).inspect(Path::await_ping).collect()
    })
}
