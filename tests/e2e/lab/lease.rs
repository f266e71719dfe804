//! A file that hangs whoever opens it, as one on a dead NFS server would.

use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command};

use super::until;

/// A write lease on a file. The kernel takes it away 45 s after someone has begun to wait.
pub struct Lease {
    holder: Child,
    inode: u64,
}

impl Lease {
    pub fn take(path: &str) -> Self {
        // 1024 is F_SETLEASE, and 1 is F_WRLCK. The signal asks for the lease back.
        let script = "$SIG{IO} = 'IGNORE'; open(F, '+<', $ARGV[0]) or die $!;
                      select(undef, undef, undef, 0.01) until fcntl(F, 1024, 1); sleep 600";
        let holder = Command::new("perl").args(["-e", script, path]).spawn().unwrap();
        let lease = Self { holder, inode: std::fs::metadata(path).unwrap().ino() };
        until("the lease", || lease.is_held());
        lease
    }

    fn state(&self) -> Option<String> {
        let locks = std::fs::read_to_string("/proc/locks").unwrap();
        let marks = [format!(" {} ", self.holder.id()), format!(":{} ", self.inode)];
        locks.lines().find(|line| marks.iter().all(|mark| line.contains(mark))).map(String::from)
    }

    /// Whether it still blocks readers. When its time is up, the kernel makes it a lease for reading.
    pub fn is_held(&self) -> bool {
        self.state().is_some_and(|state| state.contains("WRITE") || state.contains("BREAKING"))
    }

    /// Waits until someone hangs on the file.
    pub fn awaits_reader(&self) {
        until("a reader", || self.state().is_some_and(|state| state.contains("BREAKING")));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
