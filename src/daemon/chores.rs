//! A thread for small calls that may wait, such as those that take the kernel's RTNL lock.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

type Chore = Box<dyn FnOnce() + Send>;

/// Does chores in order. Dropping this waits for the last.
pub(super) struct Chores {
    sender: Option<mpsc::Sender<Chore>>,
    thread: Option<JoinHandle<()>>,
}

impl Chores {
    pub(super) fn start() -> io::Result<Self> {
        let (sender, chores) = mpsc::channel::<Chore>();
        let work = move || {
            for chore in chores {
                chore();
            }
        };
        let thread = thread::Builder::new().name("ibtun-chores".into()).spawn(work)?;
        Ok(Self { sender: Some(sender), thread: Some(thread) })
    }

    pub(super) fn add(&self, chore: impl FnOnce() + Send + 'static) {
        if let Some(sender) = &self.sender {
            // The thread ends only after the sender.
            let _ = sender.send(Box::new(chore));
        }
    }

    /// Waits until those so far are done. This is for the start, and not for the loop.
    pub(super) fn wait(&self) {
        let (done, is_done) = mpsc::channel::<()>();
        self.add(move || drop(done));
        let _ = is_done.recv();
    }
}

impl Drop for Chores {
    fn drop(&mut self) {
        self.sender = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
