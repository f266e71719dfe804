//! A worker whose peers never answer.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::{Attachment, Device, Mail, Order, PeerId, SendBuffers, Worker};
use crate::fabric::{Completions, Queue};
use crate::packet::VIRTIO_HEADER;
use crate::pool::Buffer;
use crate::ring::{self, Request};
use crate::wire::Tag;

const PEERS: u8 = 17;

/// Both the device and the queue: whom the packets to be read are for, and how many were posted.
#[derive(Clone, Default)]
struct Void {
    unread: Rc<RefCell<VecDeque<u8>>>,
    posted: Rc<Cell<usize>>,
}

impl Device for Void {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let peer = self.unread.borrow_mut().pop_front().ok_or(io::ErrorKind::WouldBlock)?;
        let mut packet = vec![0; VIRTIO_HEADER];
        let headers = etherparse::PacketBuilder::ipv4([10, 1, 0, 1], [10, 0, 0, peer], 64);
        headers.udp(1, 2).write(&mut packet, &[0; 8000]).unwrap();
        buffer[..packet.len()].copy_from_slice(&packet);
        Ok(packet.len())
    }

    fn write(&mut self, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

impl Queue for Void {
    type Connection = ();

    fn post_send(&mut self, (): &mut (), chain: &[Request<'_, Buffer>]) -> io::Result<usize> {
        self.posted.set(self.posted.get() + chain.len());
        Ok(chain.len())
    }

    fn post_receive(&mut self, buffers: &mut Vec<Buffer>) -> io::Result<()> {
        buffers.clear();
        Ok(())
    }

    fn poll(&mut self, _: &mut Completions) -> io::Result<bool> {
        Ok(true)
    }

    fn posted(&self) -> usize {
        0
    }
}

/// Gives a function that lets so many milliseconds pass, has the worker read a packet for each of
/// these peers, and says how many sends came of that.
fn worker() -> impl FnMut(u64, &[u8]) -> usize {
    let ((keeper, driver), (orders, mail)) = (ring::table(PEERS.into()), mpsc::channel());
    let give = |order| orders.send(Mail::Order(order)).unwrap();
    for n in 0..PEERS {
        let (peer, address) = (PeerId(n.into()), [10, 0, 0, n].into());
        give(Order::AddPeer(peer, [192, 0, 2, n].into(), Arc::default()));
        give(Order::Neighbour(address, Some(peer)));
        give(Order::Connected(peer, keeper.open((), 128).unwrap(), Tag(0)));
    }
    let (void, reports) = (Void::default(), crate::mail::mailbox(Waker::noop().clone()).0);
    let attachment = Attachment { queue: void.clone(), receive: Vec::new() };
    orders.send(Mail::Attach(Box::new(attachment))).unwrap();
    let buffers = SendBuffers::new(128).unwrap();
    let (mut worker, mut now) =
        (Worker::new(0, void.clone(), buffers, driver, mail, reports), Instant::now());
    move |milliseconds, peers| {
        now += Duration::from_millis(milliseconds);
        void.unread.borrow_mut().extend(peers);
        while !void.unread.borrow().is_empty() {
            now += Duration::from_millis(1);
            worker.step(now);
        }
        void.posted.take()
    }
}

#[test]
fn a_ring_that_has_heard_nothing_for_a_while_posts_nothing() {
    let mut send = worker();
    assert_eq!([send(0, &[1]), send(90, &[1]), send(20, &[1]), send(0, &[2])], [1, 1, 0, 1]);
}

#[test]
fn sixteen_stalled_rings_count_as_one_when_the_pool_is_shared_out() {
    let (mut send, flood) = (worker(), (1..PEERS).collect::<Vec<_>>());
    let held = send(0, &flood.repeat(20));
    assert_eq!(send(200, &flood.repeat(20)), 0);
    // Of 240 buffers, half of those that are free beyond the reserve of 60.
    assert_eq!((held, send(0, &[0; 128])), (128, 26));
}
