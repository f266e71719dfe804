//! The simulated network behind the traits that ibtun uses.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ibtun::datapath::Attachment;
use ibtun::engine::{Job, Opened, Opener, Reaper};
use ibtun::fabric::{
    Completion, Completions, ConnId, Event, Fabric, Fault, OpenError, Queue, Terms,
};
use ibtun::pool::{Buffer, Region};
use ibtun::ring::{QueuePair, ReceiveSlots, Request};
use ibtun::wire::BUFFER_SIZE;

use crate::net::{HOSTS, Qp, QpId, QpState, Send, Task, endpoint, net};

fn refused() -> io::Error {
    io::ErrorKind::OutOfMemory.into()
}

/// Dropping one without destroying it leaves its QP behind, which the end of a run finds.
pub struct Connection(QpId);

impl QueuePair for Connection {
    fn halt(&mut self) {
        net(|net| net.halt(self.0));
    }

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        if net(|net| net.fault("destroy fails", 0.1)) {
            return Err((self, refused()));
        }
        net(|net| net.destroy(self.0));
        Ok(())
    }
}

/// A host's fabric, and its reaper.
pub struct Port(pub usize);

impl Reaper for Port {
    fn submit(&mut self, job: Job) {
        net(|net| {
            let task = Task::Reap { host: self.0, life: net.hosts[self.0].life, job };
            if net.fault("destroy is slow", 0.1) {
                net.after(Duration::from_secs(3), task);
            } else {
                net.soon(task);
            }
        });
    }
}

pub struct SimOpener {
    pub host: usize,
    pub queues: usize,
    pub rxring: u16,
}

impl Opener for SimOpener {
    type Fabric = Port;
    type Queue = SimQueue;

    fn open(&mut self) -> Result<Opened<Port, SimQueue>, OpenError> {
        let attachment = |index| Attachment {
            queue: SimQueue { host: self.host, index, slots: ReceiveSlots::new(self.rxring) },
            receive: Region::carve(self.rxring.into(), BUFFER_SIZE).unwrap().1,
        };
        let queues = (0..self.queues).map(attachment).collect();
        Ok(Opened { fabric: Port(self.host), device: None, port_is_up: true, queues })
    }
}

impl Fabric for Port {
    type Connection = Connection;

    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        bytes: Vec<u8>,
        terms: Terms,
    ) -> Result<(), Fault> {
        net(|net| {
            if net.fault("connect fails", 0.05) {
                return Err(Fault::System("make an id", refused()));
            }
            let from = net.add(Qp::new(self.0, id, terms.queue, None));
            if net.fault("later step fails", 0.05) {
                net.tell(from, |id| Event::Failed(id, Fault::System("modify a QP", refused())));
            } else {
                let to = (0..HOSTS).find(|&host| endpoint(host) == to).unwrap();
                net.soon(Task::Request { from, to, bytes });
            }
            Ok(())
        })
    }

    fn accept(&mut self, id: ConnId, reply: &[u8], terms: Terms) -> Result<(), Fault> {
        net(|net| {
            let from = *net.hosts[self.0].held.get(&id).ok_or(Fault::Closed)?;
            if net.fault("accept fails", 0.05) {
                return Err(Fault::System("modify a QP", refused()));
            }
            let qp = net.qps.get_mut(&from).unwrap();
            let to = qp.peer.filter(|_| qp.state == QpState::New).ok_or(Fault::Closed)?;
            (qp.state, qp.queue) = (QpState::Ready, terms.queue);
            net.soon(Task::Reply { from, to, bytes: reply.to_vec() });
            Ok(())
        })
    }

    fn reject(&mut self, id: ConnId, reply: &[u8]) {
        net(|net| {
            let Some(qp) = net.hosts[self.0].held.remove(&id) else { return };
            assert!(id.is_inbound() && net.qps[&qp].state == QpState::New, "rejected one in use");
            if let Some(far) = net.reachable_peer(qp) {
                let reply = reply.to_vec();
                net.tell(far, |id| Event::Refused(id, reply));
            }
            net.qps.remove(&qp);
        });
    }

    fn halt(&mut self, id: ConnId) {
        net(|net| net.hosts[self.0].held.get(&id).copied().map(|qp| net.halt(qp)));
    }

    fn take(&mut self, id: ConnId) -> Option<Connection> {
        net(|net| net.hosts[self.0].held.remove(&id).map(Connection))
    }

    fn event(&mut self) -> Option<Event> {
        net(|net| net.hosts[self.0].events.pop_front())
    }
}

pub struct SimQueue {
    pub host: usize,
    pub index: usize,
    pub slots: ReceiveSlots<Buffer>,
}

impl Queue for SimQueue {
    type Connection = Connection;

    fn post_send(
        &mut self,
        qp: &mut Connection,
        chain: &[Request<'_, Buffer>],
    ) -> io::Result<usize> {
        net(|net| {
            let (fails, partial) =
                (net.fault("post fails", 0.01), net.fault("post is partial", 0.05));
            // A post that fails may have queued some of its requests.
            let taken =
                if fails || partial { net.random.usize(..chain.len()) } else { chain.len() };
            for (place, request) in chain[..taken].iter().enumerate() {
                let (address, bytes) = (request.buffer.address(), request.buffer.to_vec());
                net.assert_unused(address);
                let signalled = request.signalled || (partial && place + 1 == taken);
                let send = Send { wr_id: request.wr_id, address, bytes, signalled };
                net.qps.get_mut(&qp.0).expect("a post to a destroyed QP").sends.push_back(send);
                net.meet("wrapped", (request.wr_id.generation() == 0).into());
            }
            if net.qps[&qp.0].state == QpState::Ready {
                net.kick(qp.0);
            } else {
                net.soon(Task::Flush(qp.0));
            }
            let state = &mut net.hosts[self.host].queues[self.index];
            state.untaken.extend(chain.get(taken).map(|request| request.wr_id));
            if fails { Err(refused()) } else { Ok(taken) }
        })
    }

    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        net(|net| {
            while !buffers.is_empty() {
                if net.fault("receive post fails", 0.01) {
                    return Err(refused());
                }
                let address = buffers.last().unwrap().address();
                let wr_id = self.slots.map(buffers.pop().unwrap()).expect("room for every buffer");
                let filling = net.qps.values().filter_map(|qp| qp.filling.as_ref());
                let srq = &mut net.hosts[self.host].queues[self.index].srq;
                let twice = srq.iter().chain(filling).any(|&(_, posted)| posted == address);
                assert!(!twice, "a buffer was posted while the device could write it");
                srq.push_back((wr_id, address));
            }
            Ok(())
        })
    }

    fn poll(&mut self, out: &mut Completions) -> io::Result<bool> {
        net(|net| {
            let untaken = net.hosts[self.host].queues[self.index].untaken.drain(..);
            out.extend(untaken.map(Completion::Writable));
            let most = if net.fault("short poll", 0.2) { 1 } else { out.remaining_capacity() };
            let state = &mut net.hosts[self.host].queues[self.index];
            for cqe in state.cq.drain(..most.min(state.cq.len())) {
                state.ghosts_polled += u64::from(cqe.qp.is_none());
                out.push(Completion::new(cqe.wr_id, cqe.outcome, &mut self.slots));
            }
            Ok(state.cq.is_empty())
        })
    }

    fn posted(&self) -> usize {
        self.slots.mapped()
    }

    fn overtaken(&self) -> Option<usize> {
        Some(self.slots.overtaken())
    }

    fn rebuild(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        net(|net| {
            let uses_it = |qp: &Qp| {
                (qp.host, qp.queue) == (self.host, self.index)
                    && qp.id.is_inbound()
                    && (qp.state == QpState::Ready || qp.filling.is_some())
            };
            assert!(!net.qps.values().any(uses_it), "a receive queue was destroyed while in use");
            net.hosts[self.host].queues[self.index].srq.clear();
        });
        self.slots.reclaim(|buffer| buffers.push(buffer));
        Ok(())
    }
}
