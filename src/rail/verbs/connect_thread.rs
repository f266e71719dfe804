//! Runs `rdma_connect` on its own thread on software iWARP, where the call waits for TCP's
//! handshake.
//!
//! Otherwise a peer that does not answer would block the rail's thread for two minutes.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::thread::JoinHandleExt;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::cm::CmId;
use crate::rail::{ConnId, Fault};
use crate::util::mailbox::{EventFd, MailboxSender, mailbox};

/// The signal that interrupts the call. It is ignored by default, so catching it has no other
/// effect.
const INTERRUPT: Signal = Signal::SIGURG;
/// A signal that arrives before the call has begun has no effect, so it is repeated at this
/// interval.
const INTERRUPT_EVERY: Duration = Duration::from_millis(2);
const STACK_BYTES: usize = 64 << 10;

/// Collects the errors of the calls that one fabric makes on other threads. Its descriptor becomes
/// readable when an error arrives.
pub(super) struct CallErrors {
    wakeup: Arc<EventFd>,
    sender: MailboxSender<(ConnId, Fault)>,
    errors: mpsc::Receiver<(ConnId, Fault)>,
}

impl CallErrors {
    pub(super) fn new() -> io::Result<Self> {
        let wakeup = EventFd::new()?;
        let (sender, errors) = mailbox(Arc::clone(&wakeup).into());
        Ok(Self { wakeup, sender, errors })
    }

    pub(super) fn sender(&self) -> MailboxSender<(ConnId, Fault)> {
        self.sender.clone()
    }

    pub(super) fn next(&self) -> Option<(ConnId, Fault)> {
        self.wakeup.clear();
        self.errors.try_recv().ok()
    }
}

impl AsFd for CallErrors {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

/// A thread that is in `rdma_connect`. Dropping this interrupts the call and joins the thread,
/// which releases the thread's reference to the id.
pub(super) struct ConnectThread(Option<JoinHandle<()>>);

extern "C" fn do_nothing(_: c_int) {}

impl ConnectThread {
    /// Sends the connect request on a new thread. An error of that call goes to `failures`.
    pub(super) fn start(
        conn_id: ConnId,
        id: Arc<CmId>,
        qp_num: u32,
        request: Vec<u8>,
        failures: &CallErrors,
    ) -> io::Result<Self> {
        // Without `SA_RESTART`, so that the interrupted call fails and is not resumed.
        let action =
            SigAction::new(SigHandler::Handler(do_nothing), SaFlags::empty(), SigSet::empty());
        // SAFETY: a handler that does nothing is safe at any moment, and the old one is not used.
        unsafe { sigaction(INTERRUPT, &action) }?;
        let failures = failures.sender();
        let connect = move || {
            let unblocked = SigSet::from(INTERRUPT).thread_unblock().map_err(io::Error::from);
            if let Err(error) = unblocked.and_then(|()| id.connect(qp_num, &request)) {
                failures.send((conn_id, Fault::during("connect")(error)));
            }
        };
        let thread = thread::Builder::new().name("ibtun-dialler".into()).stack_size(STACK_BYTES);
        Ok(Self(Some(thread.spawn(connect)?)))
    }

    /// Waits for the call to return, without interrupting it.
    pub(super) fn join(mut self) {
        // If the thread panicked, it has already printed its message.
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Drop for ConnectThread {
    fn drop(&mut self) {
        let Some(connect_thread) = self.0.take() else { return };
        while !connect_thread.is_finished() {
            // SAFETY: a thread's id is valid until it is joined.
            unsafe { libc::pthread_kill(connect_thread.as_pthread_t(), INTERRUPT as c_int) };
            thread::sleep(INTERRUPT_EVERY);
        }
        let _ = connect_thread.join();
    }
}
