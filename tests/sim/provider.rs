//! Implements the traits that a rail's thread uses, on the simulated network.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ibtun::rail::{
    Attachment, BufferCounts, ConnId, ConnectionParams, Fabric, FabricEvent, Fault, OpenError,
    RailBuffers,
};
use ibtun::rail::{FabricOpener, OpenedFabric, RailConfig, Reaper, ReaperJob};
use ibtun::ring::QueuePair;

use crate::net::{Adapter, Qp, QpId, QpState, Task, net};
use crate::queue::SimQueue;
use crate::topology::port_at;

/// The reaper of the rail on this port.
pub struct SimReaper(pub usize);

impl Reaper for SimReaper {
    fn submit(&mut self, job: ReaperJob) {
        net(|net| {
            let task = Task::Reap { port: self.0, job };
            if net.fault("destroy is slow", 0.1) {
                net.after(Duration::from_secs(3), task);
            } else {
                net.soon(task);
            }
        });
    }
}

pub struct SimOpener {
    pub port: usize,
    pub queues: usize,
    pub sizes: BufferCounts,
}

impl FabricOpener for SimOpener {
    type Fabric = SimFabric;
    type Queue = SimQueue;

    fn open(&mut self, site: &RailConfig) -> Result<OpenedFabric<SimFabric, SimQueue>, OpenError> {
        let port_is_up = net(|net| {
            let state = &net.ports[self.port];
            assert!(!state.is_listening, "a rail started before it had stopped");
            assert!(!state.has_receive_buffers(), "a receive buffer has outlived its rail");
            if state.adapter == Adapter::Missing {
                net.count_event("start finds no device", 1);
                return Err(OpenError::NoDevice(site.endpoint.ip()));
            }
            if net.fault("start fails", 0.1) {
                return Err(OpenError::System("register memory", injected_error()));
            }
            let state = &mut net.ports[self.port];
            state.incarnation += 1;
            state.is_listening = true;
            state.arrivals = 0;
            state.has_own_queues = self.sizes.own.is_some();
            state.receive_memory.clear();
            Ok(state.adapter == Adapter::Up)
        })?;
        let mut queues = Vec::new();
        for index in 0..self.queues {
            let (rail_buffers, regions) = RailBuffers::map(self.sizes).unwrap();
            net(|net| {
                net.ports[self.port].receive_memory.extend(regions.iter().map(Arc::downgrade));
            });
            queues.push(Attachment {
                queue: SimQueue::new(self.port, index, self.sizes),
                rail_buffers,
            });
        }
        Ok(OpenedFabric { fabric: SimFabric(self.port), adapter: None, port_is_up, queues })
    }
}

/// The fabric of the rail on this port.
pub struct SimFabric(usize);

/// Closes the connections whose requests have not been answered. No other connection may be left.
impl Drop for SimFabric {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        for id in net(|net| net.ports[self.0].held.keys().copied().collect::<Vec<_>>()) {
            self.reject(id, &[]);
        }
        net(|net| {
            let is_left = net.qps.values().any(|qp| qp.port == self.0);
            assert!(!is_left, "invariant 5: a QP has outlived its fabric");
            net.ports[self.0].is_listening = false;
            net.ports[self.0].events.clear();
        });
    }
}

impl Fabric for SimFabric {
    type Connection = Connection;
    type InboundHandle = Inlet;

    fn connect(
        &mut self,
        id: ConnId,
        to: SocketAddr,
        bytes: Vec<u8>,
        terms: ConnectionParams,
    ) -> Result<(), Fault> {
        net(|net| {
            if net.fault("connect fails", 0.05) {
                return Err(Fault::System("make an id", injected_error()));
            }
            let from = net.add(Qp::new(self.0, id, terms.queue, None));
            if net.fault("later step fails", 0.05) {
                net.schedule_event(from, |id| {
                    FabricEvent::Failed(id, Fault::System("modify a QP", injected_error()))
                });
            } else {
                let to = port_at(to).unwrap();
                net.soon(Task::Request { from, to, bytes });
            }
            Ok(())
        })
    }

    fn prepare(
        &mut self,
        id: ConnId,
        reply: Vec<u8>,
        terms: ConnectionParams,
    ) -> Result<Inlet, Fault> {
        net(|net| {
            let inlet = Rc::new(*net.ports[self.0].held.get(&id).ok_or(Fault::Closed)?);
            if net.fault("prepare fails", 0.03) {
                return Err(Fault::System("modify a QP", injected_error()));
            }
            let qp = net.qps.get_mut(&inlet).filter(|qp| qp.state == QpState::New);
            let qp = qp.ok_or(Fault::Closed)?;
            (qp.state, qp.queue, qp.reply) = (QpState::Ready, terms.queue, Some(reply));
            qp.inlet = Rc::downgrade(&inlet);
            qp.receives = net.ports[self.0].has_own_queues.then(VecDeque::new);
            Ok(inlet)
        })
    }

    fn accept(&mut self, id: ConnId) -> Result<(), Fault> {
        net(|net| {
            let from = *net.ports[self.0].held.get(&id).ok_or(Fault::Closed)?;
            if net.fault("accept fails", 0.03) {
                return Err(Fault::System("accept", injected_error()));
            }
            let qp = net.qps.get_mut(&from).unwrap();
            let to = qp.peer.filter(|_| qp.state == QpState::Ready).ok_or(Fault::Closed)?;
            let bytes = qp.reply.take().ok_or(Fault::Closed)?;
            net.soon(Task::Reply { from, to, bytes });
            Ok(())
        })
    }

    fn reject(&mut self, id: ConnId, reply: &[u8]) {
        net(|net| {
            let Some(qp) = net.ports[self.0].held.remove(&id) else { return };
            assert!(id.is_inbound() && net.qps[&qp].state == QpState::New, "rejected one in use");
            if let Some(far) = net.reachable_peer(qp) {
                let reply = reply.to_vec();
                net.schedule_event(far, |id| FabricEvent::Refused(id, reply));
            }
            net.qps.remove(&qp);
        });
    }

    fn halt(&mut self, id: ConnId) {
        net(|net| {
            let Some(&qp) = net.ports[self.0].held.get(&id) else { return };
            net.halt(qp);
            if net.ports[self.0].has_own_queues {
                net.ports[self.0].announce(FabricEvent::Flushed(id));
            }
        });
    }

    fn take(&mut self, id: ConnId) -> Option<Connection> {
        net(|net| net.ports[self.0].held.remove(&id).map(Connection))
    }

    fn event(&mut self) -> Option<FabricEvent> {
        net(|net| net.ports[self.0].events.pop_front())
    }
}

/// The error that every injected failure of a call returns.
pub fn injected_error() -> io::Error {
    io::ErrorKind::OutOfMemory.into()
}

/// A worker's reference to an inbound QP.
pub type Inlet = Rc<QpId>;

/// A QP, as a ring or a reaper holds it.
///
/// Dropping a connection without destroying it leaks its QP, which the end of a run detects.
pub struct Connection(pub QpId);

impl QueuePair for Connection {
    fn halt(&mut self) {
        net(|net| net.halt(self.0));
    }

    fn destroy(self) -> Result<(), (Self, io::Error)> {
        if net(|net| net.fault("destroy fails", 0.1)) {
            return Err((self, injected_error()));
        }
        if net(|net| net.qps.get(&self.0).is_some_and(|qp| qp.inlet.strong_count() > 0)) {
            return Err((self, io::ErrorKind::ResourceBusy.into()));
        }
        net(|net| net.destroy(self.0));
        Ok(())
    }

    fn is_drained(&self, sends_are_polled: bool) -> bool {
        sends_are_polled && net(|net| net.qps[&self.0].loans.all_completed())
    }
}
