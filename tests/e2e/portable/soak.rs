//! Random faults under verified traffic. `tools/soak` sets the time and the seed.

use std::time::{Duration, Instant};

use crate::lab::{Lab, Node, Probe, fabric, setting};

/// Does harm, lets it last, mends it, and checks that every probe flows again.
pub fn soak(nodes: &[&Node<'_>], probes: Vec<Probe>, cable: bool) {
    let seed = setting("IBTUN_TEST_SEED", 1);
    let end = Instant::now() + Duration::from_secs(setting("IBTUN_TEST_SECONDS", 15));
    let mut random = fastrand::Rng::with_seed(seed);
    let mut faults = vec!["reset", "down", "kill", "stop", "offload", "neighbour"];
    if fabric() == "verbs" {
        faults.push("device");
    }
    if cable {
        faults.extend(["loss", "delay", "partition"]);
    }
    let (mut deck, mut count) = (Vec::new(), 0);
    while Instant::now() < end {
        if deck.is_empty() {
            deck.clone_from(&faults);
            random.shuffle(&mut deck);
        }
        let (fault, at) = (deck.pop().unwrap(), random.usize(..nodes.len()));
        let (node, other) = (nodes[at], nodes[(at + random.usize(1..nodes.len())) % nodes.len()]);
        // Mostly short, and sometimes long enough for every timeout.
        let length =
            Duration::from_millis(if random.u8(..5) == 0 { 5000 } else { random.u64(..800) });
        let last = || std::thread::sleep(length);
        println!("seed {seed}: {fault} at link {} for {length:?}", node.n);
        let (lab, n) = (node.lab, other.n);
        match fault {
            "reset" => drop(node.ibtun(&format!("peer reset 198.51.100.{n} dev ibt0"))),
            "down" => {
                node.ibtun("link set ibt0 down");
                last();
                node.ibtun("link set ibt0 up");
            }
            "kill" => {
                node.kill("KILL");
                last();
                node.take_over();
            }
            "stop" => {
                node.freeze();
                last();
                node.thaw();
            }
            "offload" => {
                node.ibtun(&format!("link set ibt0 offload {}", ["on", "off"][random.usize(..2)]));
            }
            "neighbour" => {
                node.run(&format!(
                    "for a in 10.9.0.{n} fd09::{n}; do ibtun n del $a dev ibt0; done"
                ));
                last();
                node.list(other);
            }
            "device" => {
                lab.sh.run(&format!("timeout 60 rdma link delete {}", lab.wire));
                last();
                lab.add_rdma_device();
            }
            _ => {
                lab.impair(match fault {
                    "loss" => "loss 3%",
                    "delay" => "delay 20ms 10ms duplicate 1%",
                    _ => "loss 100%",
                });
                last();
                lab.impair("");
            }
        }
        probes.iter().for_each(Probe::flows);
        count += 1;
    }
    let arrived: u64 = probes.into_iter().map(Probe::finish).sum();
    for node in nodes {
        let status = node.comes_to_rest();
        println!("link {}: {} {}", node.n, status["tx_slots"], status["buffers"]);
        assert_eq!(status["stale_completions"]["invalid"], 0);
        assert_eq!(status["drops"]["bad_frame"], 0);
    }
    println!("seed {seed}: {count} faults, {arrived} datagrams checked");
}

#[test]
#[ignore = "needs root"]
fn random_faults_harm_no_packet() {
    let lab = Lab::new();
    let [a, b, c] = lab.mesh(["", "txring 8 rxring 8", "queues 1"]);
    let probes = [(&a, &b), (&b, &c), (&c, &a)].map(|(from, to)| Probe::start(from, to));
    soak(&[&a, &b, &c], probes.into(), false);
}
