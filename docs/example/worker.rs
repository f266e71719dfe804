//! The one thread that posts sends and handles their completions.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use ibtun::pool::{Buffer, Pool};
use ibtun::ring::{Driver, Handled, RingId};

use crate::verbs::{CompletionQueue, Qp};
use crate::{Result, peer};

pub struct Worker {
    driver: Driver<Qp, Buffer>,
    completions: Arc<CompletionQueue>,
    pool: Pool,
    /// Delivers the buffers of a ring that another thread has destroyed.
    reclaimed: Receiver<Vec<Buffer>>,
}

impl Worker {
    pub fn new(
        driver: Driver<Qp, Buffer>,
        completions: Arc<CompletionQueue>,
        pool: Pool,
        reclaimed: Receiver<Vec<Buffer>>,
    ) -> Self {
        Self { driver, completions, pool, reclaimed }
    }

    /// Keeps the rings full until one is destroyed, and then sends `afterwards` more messages. Once
    /// every buffer is back in the pool, it returns how many messages it mapped on each ring.
    pub fn run(mut self, rings: [RingId; 2], afterwards: u64) -> Result<[u64; 2]> {
        let all_buffers = self.pool.free();
        let mut sent = [0; 2];

        let reclaimed = loop {
            self.send(rings, &mut sent)?;
            self.handle_completions()?;
            if let Ok(buffers) = self.reclaimed.try_recv() {
                break buffers;
            }
        };
        // Each of these buffers may still have a stale completion that takes up an entry in the
        // completion queue. So drain the queue before using them again.
        self.handle_completions()?;
        for buffer in reclaimed {
            self.pool.put(buffer);
        }

        let goal = sent.iter().sum::<u64>() + afterwards;
        while sent.iter().sum::<u64>() < goal {
            self.send(rings, &mut sent)?;
            self.handle_completions()?;
        }
        while self.pool.free() < all_buffers {
            self.handle_completions()?;
        }
        Ok(sent)
    }

    /// Fills each ring that is alive, and posts its new slots.
    fn send(&mut self, rings: [RingId; 2], sent: &mut [u64; 2]) -> Result<()> {
        // A ring that this guard sees alive stays valid until the guard is dropped, even if it is
        // killed meanwhile.
        let mut guard = self.driver.enter();
        for (id, sent) in rings.into_iter().zip(sent) {
            let Some(mut ring) = guard.ring(id) else { continue };
            while let Some(mut buffer) = self.pool.take() {
                peer::write_message(&mut buffer, *sent);
                if let Err(buffer) = ring.map(buffer) {
                    // The ring is full.
                    self.pool.put(buffer);
                    break;
                }
                *sent += 1;
            }
            // An error kills the ring. A server would tear `_killed` down and continue.
            ring.post_chains(|qp, chain| qp.post_sends(&chain))
                .map_err(|(error, _killed)| error)?;
        }
        Ok(())
    }

    /// Drains the completion queue, and returns the buffers of completed sends to the pool.
    fn handle_completions(&mut self) -> Result<()> {
        while let Some(completion) = self.completions.poll()? {
            let mut guard = self.driver.enter();
            let unmap = |buffer| self.pool.put(buffer);
            match guard.handle_tx_wc(completion.wr_id, completion.succeeded, unmap) {
                // The destroyed ring's sends are flushed with errors. Those completions find its
                // token dead, so they are counted as stale and touch nothing.
                Handled::Completed(_) | Handled::Stale(_) => {}
                Handled::Failed(_buffer, _killed) => return Err("a send failed".into()),
            }
        }
        // Soft-RoCE needs the CPU to make progress. A server would sleep here, outside the guard.
        std::thread::yield_now();
        Ok(())
    }
}
