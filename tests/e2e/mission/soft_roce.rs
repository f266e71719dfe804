//! The teardown race on a real device, and the removal of that device under load.

use ibtun::rail::verbs::{Verbs, VerbsConnection};
use ibtun::rail::{Completion, Completions, Fabric, FabricEvent, Notify, Queue, SharedBuffer};
use ibtun::ring::{self, Driver, Handled, RingId, Stale, WrId};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::lab::{Lab, Probe, is_helper, until};
use crate::mission::teardown::Stream;
use crate::portable::impostor::End;

impl End<Verbs> {
    pub fn join(&mut self, n: u64, other: &mut Self) -> VerbsConnection {
        let address = other.address;
        let accept = || {
            if let Some(FabricEvent::Request(id, ..)) = other.fabric.event() {
                other.accept(id, &[]);
            }
        };
        self.connect(n, address, accept).0
    }

    /// Sends, and waits until the completion is in the queue. It is left there.
    fn send(&mut self, driver: &mut Driver<VerbsConnection, SharedBuffer>, ring: RingId) -> WrId {
        self.queue.arm().unwrap();
        let mut buffer = self.buffers.pop().unwrap();
        buffer.set_len(8);
        let mut guard = driver.enter();
        let mut ring = guard.ring(ring).unwrap();
        let wr_id = ring.map(SharedBuffer::new(buffer)).unwrap();
        assert!(ring.post_chains(|qp, chain| self.queue.post_send(qp, &chain)).is_ok());
        let patience = Timespec { tv_sec: 60, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(&self.queue, PollFlags::IN)], Some(&patience)), Ok(1));
        self.queue.acknowledge();
        wr_id
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_real_completion_held_until_its_index_is_reused_is_an_old_generation() {
    if !is_helper() {
        let lab = Lab::new();
        lab.site(1);
        return lab.run_helper();
    }
    let (mut sender, mut receiver) = (End::<Verbs>::open(1000), End::open(1001));
    let (keeper, mut driver) = ring::table(4);

    let old = keeper.open(sender.join(0, &mut receiver), 4).ok().unwrap();
    let late = sender.send(&mut driver, old);
    let halted = keeper.kill(old).unwrap().halt().ok().unwrap();
    assert_eq!(halted.destroy().ok().unwrap().unmap().len(), 1);
    let new = keeper.open(sender.join(1, &mut receiver), 4).ok().unwrap();
    assert_eq!(new.index(), old.index());
    let timely = sender.send(&mut driver, new);

    let mut polled = Completions::new();
    sender.queue.poll(&mut polled).unwrap();
    let [Completion::Sent(first, Ok(())), Completion::Sent(second, Ok(()))] = polled[..] else {
        panic!("{polled:?}");
    };
    assert_eq!([first, second], [late, timely]);
    let mut guard = driver.enter();
    let handled = guard.handle_tx_wc(first, true, |_| panic!("the new ring's slot was unmapped"));
    assert!(matches!(handled, Handled::Stale(Stale::OldGeneration)));
    assert_eq!(keeper.ledger().in_flight, 1);
    assert!(matches!(guard.handle_tx_wc(second, true, drop), Handled::Completed(_)));
    let ledger = keeper.ledger();
    assert!(ledger.balances() && (ledger.old_generation, ledger.in_flight) == (1, 0), "{ledger:?}");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn deleting_the_rdma_device_under_load_returns_and_the_links_come_back_with_it() {
    let lab = Lab::new();
    let [a, b] = lab.mesh(["", ""]);
    a.run("ip route add 10.20.0.0/16 via 10.9.0.2");
    let (stream, probe, pid) = (Stream::start(&a, &b), Probe::start(&b, &a), a.pid());
    for _ in 0..2 {
        lab.sh.run(&format!("timeout 60 rdma link delete {}", lab.wire));
        until("the link to wait", || {
            let shown = lab.sh.attempt(&format!("ibtun -n {} link", a.ns)).1;
            shown.contains("NO-CARRIER") && shown.contains("waiting: no RDMA device")
        });
        lab.add_rdma_device();
        probe.flows();
        stream.flows();
    }
    probe.finish();
    stream.end();
    assert_eq!(a.pid(), pid);
    assert!(a.run("ip route").contains("10.20.0.0/16"));
    a.run("ping -c 1 -w 60 fd09::2");
    a.comes_to_rest();
}
