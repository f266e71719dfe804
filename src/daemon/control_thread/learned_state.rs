//! Saves the members and neighbours that the link has learned, so that they survive even `kill -9`.
//!
//! After the tables have changed, the control thread copies them a slice at a time, and a separate
//! thread writes the copy. The file only speeds up the next start: a link works without it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::running_link::RunningLink;
use crate::api::FdbEntry;
use crate::config::RuntimeFiles;
use crate::control::LearnedRevision;
use crate::control::{LearnedState, Link, Snapshot};
use crate::daemon::status;
use crate::worker::FdbKey;

/// The pause after a snapshot. It grows with the tables, which bounds the share of CPU time.
const PAUSE: Duration = Duration::from_millis(20);
const PAUSE_PER_ENTRY: Duration = Duration::from_micros(50);
/// While the tables keep changing, as when a whole cluster starts, each snapshot is outdated at once.
/// So the pause then doubles, up to this limit.
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// The back-off ends when the tables have not changed for this long after a pause.
const QUIET: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub(crate) struct LearnedFile {
    link: LearnedState,
    /// The FDB entries. They are saved only for a restart. During a longer absence a MAC address
    /// may move to another peer unnoticed, and flooding finds it wherever it is.
    stations: Vec<FdbEntry>,
}

impl LearnedFile {
    /// Reads the previous daemon's file. Returns `None` if the file is missing or cannot be parsed.
    pub(crate) fn read(files: &RuntimeFiles) -> Option<Self> {
        serde_json::from_slice(&fs::read(files.learnt_state()).ok()?).ok()
    }

    /// Loads the contents into a link that is starting.
    pub(crate) fn restore(self, link: &mut RunningLink, is_restart: bool, now: Instant) {
        link.link_mut().restore(self.link, now);
        let Some(fdb) = link.fdb().filter(|_| is_restart) else { return };
        for FdbEntry { mac, vlan, endpoint, age } in self.stations {
            let heard = now.checked_sub(Duration::from_secs(age.into()));
            if let Some((peer, heard)) = link.link().peer_known_as(endpoint).zip(heard) {
                fdb.learn(FdbKey { vlan, mac }, peer, heard);
            }
        }
    }
}

/// Keeps the file up to date.
pub(crate) struct LearnedStateWriter {
    writer: SyncSender<LearnedFile>,
    thread: JoinHandle<()>,
    /// The revision at which the newest snapshot began.
    revision: Option<LearnedRevision>,
    snapshot: Option<Snapshot>,
    /// The pause after the last snapshot, without the part for each entry.
    pause: Duration,
    not_before: Instant,
}

impl LearnedStateWriter {
    pub(crate) fn start(files: RuntimeFiles) -> io::Result<Self> {
        let (writer, snapshots) = mpsc::sync_channel::<LearnedFile>(1);
        let work = move || {
            let mut written = Vec::new();
            for contents in snapshots {
                // On a full disk the older file stays, and the next change tries again.
                if write(&files, &contents, &mut written).is_err() {
                    let _ = fs::remove_file(files.learnt_draft());
                }
            }
        };
        let thread = thread::Builder::new().name("ibtun-learned".into()).spawn(work)?;
        let not_before = Instant::now();
        Ok(Self { writer, thread, revision: None, snapshot: None, pause: PAUSE, not_before })
    }

    /// Copies the next slice of the tables, if a snapshot is due or in progress.
    pub(super) fn follow(&mut self, link: &mut Link, now: Instant) {
        let revision = link.learned_revision();
        if revision.is_none() {
            (self.revision, self.snapshot) = (None, None);
        } else if self.snapshot.is_none() && revision != self.revision && self.not_before <= now {
            (self.revision, self.snapshot) = (revision, Some(link.begin_snapshot(now)));
            let was_quiet = now - self.not_before > QUIET;
            self.pause = if was_quiet { PAUSE } else { LONGEST_BACKOFF.min(2 * self.pause) };
        }
        let Some(Snapshot { state, .. }) = self.snapshot.take_if(|it| link.continue_snapshot(it))
        else {
            return;
        };
        let entries = u32::try_from(state.peers.len() + state.neighbours.len()).unwrap_or(u32::MAX);
        self.not_before = now + self.pause + PAUSE_PER_ENTRY * entries;
        if self.writer.try_send(LearnedFile { link: state, stations: Vec::new() }).is_err() {
            // The disk is slow, so another snapshot follows after the pause.
            self.revision = None;
        }
    }

    /// When [`Self::follow`] is due.
    pub(super) fn deadline(&self, link: &Link) -> Option<Instant> {
        let revision = link.learned_revision();
        let has_changed = revision.is_some() && revision != self.revision;
        (has_changed || self.snapshot.is_some()).then_some(self.not_before)
    }

    /// Saves the link's final state, and waits until that is written. Call it after the loop has
    /// ended, while the workers still carry packets.
    pub(super) fn close(self, link: &mut RunningLink, is_restart: bool) {
        let now = Instant::now();
        if link.link().learned_revision().is_some() {
            let mut snapshot = link.link().begin_snapshot(now);
            while !link.link_mut().continue_snapshot(&mut snapshot) {}
            let stations = if is_restart { status::fdb(link, now).collect() } else { Vec::new() };
            let _ = self.writer.send(LearnedFile { link: snapshot.state, stations });
        }
        drop(self.writer);
        let _ = self.thread.join();
    }
}

/// Replaces the file atomically. `written` holds the bytes of the last write, so that an identical
/// write is skipped.
fn write(files: &RuntimeFiles, contents: &LearnedFile, written: &mut Vec<u8>) -> io::Result<()> {
    let bytes = serde_json::to_vec(contents)?;
    if bytes == *written {
        return Ok(());
    }
    if contents.link.peers.is_empty() {
        // Most often there is no such file.
        let _ = fs::remove_file(files.learnt_state());
    } else {
        // The file holds a key's fingerprint, against which other users must not be able to test
        // guesses.
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        options.open(files.learnt_draft())?.write_all(&bytes)?;
        fs::rename(files.learnt_draft(), files.learnt_state())?;
    }
    *written = bytes;
    Ok(())
}
