//! A worker's completion queue and receive queues on the simulated network.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ibtun::pool::Buffer;
use ibtun::rail::{
    BufferCounts, BufferRole, Completion, Completions, Notify, Origin, Queue, SharedBuffer,
    Transfer, WorkRequestTable,
};
use ibtun::ring::{Chain, RingId};
use ibtun::wire::Tag;

use crate::net::{Net, Notification, Qp, QpId, QpState, QueueState, Send, net, perform_next_task};
use crate::provider::{Connection, Inlet, injected_error};

pub struct SimQueue {
    port: usize,
    index: usize,
    requests: WorkRequestTable,
    /// Whether the queue has been armed since its last notification was acknowledged.
    is_armed: bool,
}

impl SimQueue {
    pub fn new(port: usize, index: usize, sizes: BufferCounts) -> Self {
        let queue = Self { port, index, requests: WorkRequestTable::new(sizes), is_armed: false };
        net(|net| {
            let state = queue.state(net);
            state.cq.clear();
            state.notification = Notification::Unarmed;
            state.is_broken = false;
            state.is_abandoned = false;
        });
        queue
    }

    fn state<'a>(&self, net: &'a mut Net) -> &'a mut QueueState {
        &mut net.ports[self.port].queues[self.index]
    }

    fn owns(&self, qp: &Qp) -> bool {
        (qp.port, qp.queue) == (self.port, self.index)
    }

    fn lend(&mut self, id: QpId, purpose: BufferRole, buffer: Buffer) -> io::Result<()> {
        net(|net| {
            let (address, bytes) = (buffer.address(), buffer.to_vec());
            net.assert_unused(address);
            net.assert_unposted(address);
            let loans = &net.qps.get(&id).expect("a post to a destroyed QP").loans;
            let wr_id = self.requests.lend(purpose, buffer, loans).expect("room for every buffer");
            // A post that fails may still have queued its request.
            let fails = net.fault("lending fails", 0.005);
            if fails && net.random.bool() {
                return Err(injected_error());
            }
            let qp = net.qps.get_mut(&id).unwrap();
            match purpose {
                BufferRole::SentReply(_) => {
                    assert!(qp.sends.is_empty(), "a send queue has overrun");
                    qp.sends.push_back(Send { wr_id, address, bytes, signalled: true });
                }
                _ => qp.receives.as_mut().expect("its own queue").push_back((wr_id, address)),
            }
            net.start(id);
            if fails { Err(injected_error()) } else { Ok(()) }
        })
    }

    /// Fails if the queue is already broken, or if this fault breaks it.
    fn maybe_break(&self, net: &mut Net, fault: &'static str, rate: f64) -> io::Result<()> {
        let breaks = net.fault(fault, rate);
        let state = self.state(net);
        state.is_broken |= breaks;
        state.is_abandoned |= state.is_broken;
        if state.is_broken { Err(injected_error()) } else { Ok(()) }
    }
}

impl Queue for SimQueue {
    type Connection = Connection;
    type InboundHandle = Inlet;

    fn origin(inlet: &Inlet) -> Origin {
        net(|net| net.qps[&**inlet].origin)
    }

    fn post_send(
        &mut self,
        qp: &mut Connection,
        chain: &Chain<'_, SharedBuffer>,
    ) -> io::Result<usize> {
        net(|net| {
            let (fails, partial) =
                (net.fault("post fails", 0.01), net.fault("post is partial", 0.05));
            // A post that fails may have queued some of its requests.
            let taken =
                if fails || partial { net.random.usize(..chain.len()) } else { chain.len() };
            for (place, request) in chain[..taken].iter().enumerate() {
                let (address, bytes) = (request.buffer.as_ptr() as u64, request.buffer.to_vec());
                net.assert_unused(address);
                net.assert_sealed(qp.0, &bytes);
                net.assert_new_on(qp.0, &bytes);
                let signalled = request.signalled || (partial && place + 1 == taken);
                let send = Send { wr_id: request.wr_id, address, bytes, signalled };
                net.qps.get_mut(&qp.0).expect("a post to a destroyed QP").sends.push_back(send);
                net.count_event("wrapped", (request.wr_id.generation() == 0).into());
            }
            net.start(qp.0);
            let state = &mut net.ports[self.port].queues[self.index];
            state.untaken.extend(chain.get(taken).map(|request| request.wr_id));
            if fails { Err(injected_error()) } else { Ok(taken) }
        })
    }

    fn await_reply(&mut self, qp: &mut Connection, ring: RingId, buffer: Buffer) -> io::Result<()> {
        self.lend(qp.0, BufferRole::AwaitedReply(ring), buffer)
    }

    fn post_reply(&mut self, inlet: &Inlet, tag: Tag, reply: Buffer) -> io::Result<()> {
        self.lend(**inlet, BufferRole::SentReply(tag), reply)
    }

    fn post_own(&mut self, inlet: &Inlet, tag: Tag, buffer: Buffer) -> io::Result<()> {
        self.lend(**inlet, BufferRole::Message(tag), buffer)
    }

    fn reclaim(&mut self) -> Vec<(BufferRole, Buffer)> {
        let reclaimed = self.requests.reclaim_lent();
        net(|net| net.count_event("loans reclaimed", reclaimed.len() as u64));
        reclaimed
    }

    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        net(|net| {
            while !buffers.is_empty() {
                if net.fault("receive post fails", 0.01) {
                    return Err(injected_error());
                }
                let address = buffers.last().unwrap().address();
                net.assert_unposted(address);
                let wr_id = self.requests.shared_mut().map(buffers.pop().unwrap());
                let srq = &mut net.ports[self.port].queues[self.index].srq;
                srq.push_back((wr_id.expect("room for every buffer"), address));
            }
            Ok(())
        })
    }

    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        net(|net| {
            self.maybe_break(net, "poll fails", 0.0001)?;
            let untaken = net.ports[self.port].queues[self.index].untaken.drain(..);
            out.extend(untaken.map(Completion::Writable));
            let most = if net.fault("short poll", 0.2) { 1 } else { out.remaining_capacity() };
            let state = &mut net.ports[self.port].queues[self.index];
            for cqe in state.cq.drain(..most.min(state.cq.len())) {
                state.spurious_polled += u64::from(cqe.qp.is_none());
                let outcome = cqe.outcome.map(|len| Transfer { len, origin: cqe.origin });
                out.push(self.requests.complete(cqe.wr_id, outcome));
            }
            Ok(state.cq.is_empty())
        })
    }

    fn posted(&self) -> usize {
        self.requests.shared().mapped()
    }

    fn overtaken(&self) -> Option<usize> {
        Some(self.requests.shared().overtaken())
    }

    fn rebuild(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        net(|net| {
            let uses_it = |qp: &Qp| {
                self.owns(qp)
                    && qp.id.is_inbound()
                    && (qp.state == QpState::Ready || qp.filling.is_some())
            };
            assert!(!net.qps.values().any(uses_it), "a receive queue was destroyed while in use");
            self.maybe_break(net, "rebuild fails", 0.1)?;
            self.state(net).srq.clear();
            self.state(net).unrevealed.clear();
            io::Result::Ok(())
        })?;
        self.requests.shared_mut().reclaim(|buffer| buffers.push(buffer));
        Ok(())
    }
}

impl Notify for SimQueue {
    fn arm(&mut self) -> io::Result<bool> {
        if std::mem::replace(&mut self.is_armed, true) {
            return Ok(false);
        }
        // The worker may be preempted between its last poll and this call.
        if net(|net| net.fault("arming is late", 0.2)) {
            let end = net(|net| net.now + Duration::from_micros(net.random.u64(..300)));
            while let Some(at) = net(|net| net.next_task_at()).filter(|&at| at <= end) {
                net(|net| net.now = net.now.max(at));
                perform_next_task();
            }
        }
        net(|net| {
            self.maybe_break(net, "arming fails", 0.0005)?;
            let unnoticed = self.state(net).genuine().count();
            net.count_event("completion before arming", unnoticed as u64);
            self.state(net).notification = Notification::Armed;
            Ok(true)
        })
    }

    fn acknowledge(&mut self) {
        self.is_armed = false;
        net(|net| self.state(net).notification = Notification::Unarmed);
    }
}

impl AsFd for SimQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        unreachable!("the simulator does the sleeping")
    }
}

impl Drop for SimQueue {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        net(|net| {
            let is_in_use = net.qps.values().any(|qp| self.owns(qp) && qp.state != QpState::New);
            assert!(!is_in_use, "invariant 5: a queue was destroyed before its QPs");
            let state = self.state(net);
            let unseen: u64 = state.genuine().map(|cqe| cqe.packets).sum();
            assert!(state.is_broken || unseen == 0, "a working queue was destroyed undrained");
            state.cq.clear();
            state.srq.clear();
            state.unrevealed.clear();
            state.untaken.clear();
            state.is_abandoned = true;
            net.swallowed += unseen;
        });
    }
}
