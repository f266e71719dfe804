//! Checks that no other user can read or write a file that holds a secret.
//!
//! The file's mode alone does not show that. systemd gives a service its credentials through an ACL,
//! Kubernetes may give a Secret to the pod's own group, and a directory that others cannot search
//! protects all files below it.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{Gid, Group, User};
use rustix::fs::{StatVfsMountFlags, getxattr, statvfs};
use rustix::process::{getegid, getgroups};

const READ_OR_WRITE: u32 = 0o6;
const SEARCH: u32 = 0o1;

/// Someone other than a file's owner who may be granted a permission on it.
#[derive(Clone, Copy)]
enum Grantee {
    User(u32),
    Group(u32),
    Everyone,
}

/// Refuses a file that a user other than root, its owner and the daemon's `user` can read or
/// write. The error follows the file's name in a message.
pub(super) fn check(path: &Path, metadata: &Metadata, user: u32) -> Result<(), String> {
    let trusted = [0, metadata.uid(), user];
    let is_open = |path: &Path, metadata: &Metadata, permission| {
        !trusted.contains(&metadata.uid())
            || grantees(path, metadata, permission).into_iter().any(|it| is_other(it, &trusted))
    };
    let is_behind_closed_directory = || {
        let is_closed = |it: &Path| fs::metadata(it).is_ok_and(|meta| !is_open(it, &meta, SEARCH));
        // If the file has another hard link, that link might be in a directory which others can search.
        metadata.nlink() == 1
            && fs::canonicalize(path).is_ok_and(|real| real.ancestors().skip(1).any(is_closed))
    };
    if !is_open(path, metadata, READ_OR_WRITE) || is_behind_closed_directory() {
        return Ok(());
    }
    let advice = if statvfs(path).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::RDONLY)) {
        "it is on a read-only file system, so mount it with mode 0400, which is `defaultMode: 0400` \
         for a Kubernetes Secret"
    } else {
        "run `chmod 600` on it"
    };
    Err(format!("is open to other users; {advice}"))
}

/// Lists who has any of these permission bits on a file, according to its mode and its POSIX ACL.
fn grantees(path: &Path, metadata: &Metadata, permission: u32) -> Vec<Grantee> {
    // The tags of an ACL's entries, from linux/posix_acl.h.
    const NAMED_USER: u8 = 0x02;
    const OWNING_GROUP: u8 = 0x04;
    const NAMED_GROUP: u8 = 0x08;
    const VERSION_BYTES: usize = 4;

    if metadata.mode() & permission != 0 {
        return vec![Grantee::Everyone];
    }
    // If the file has an ACL, the group bits of its mode are a mask that limits every entry.
    let permission = permission & (metadata.mode() >> 3);
    if permission == 0 {
        return Vec::new();
    }
    let mut acl = vec![0; 64 << 10];
    let Ok(len) = getxattr(path, "system.posix_acl_access", &mut acl[..]) else {
        return vec![Grantee::Group(metadata.gid())];
    };
    let (entries, _) = acl.get(VERSION_BYTES..len).unwrap_or_default().as_chunks::<8>();
    let grantee = |&[tag, _, bits, _, id @ ..]: &[u8; 8]| match tag {
        _ if u32::from(bits) & permission == 0 => None,
        NAMED_USER => Some(Grantee::User(u32::from_le_bytes(id))),
        OWNING_GROUP => Some(Grantee::Group(metadata.gid())),
        NAMED_GROUP => Some(Grantee::Group(u32::from_le_bytes(id))),
        _ => None,
    };
    entries.iter().filter_map(grantee).collect()
}

/// Whether a grantee includes a user who is not trusted.
fn is_other(grantee: Grantee, trusted: &[u32]) -> bool {
    match grantee {
        Grantee::User(uid) => !trusted.contains(&uid),
        Grantee::Group(gid) => !is_private_group(gid, trusted).unwrap_or(false),
        Grantee::Everyone => true,
    }
}

/// Whether this process is in the group, and all accounts in the group are trusted. Returns `None` if
/// the group cannot be looked up.
fn is_private_group(gid: u32, trusted: &[u32]) -> Option<bool> {
    let is_ours = getgroups().ok()?.into_iter().chain([getegid()]).any(|it| it.as_raw() == gid);
    // The group's own entry does not list the accounts that have it as their primary group.
    let accounts = fs::read_to_string("/etc/passwd").unwrap_or_default();
    let mut members: Vec<u32> = Vec::new();
    for account in accounts.lines() {
        let mut ids = account.split(':').skip(2).map(str::parse::<u32>);
        if let (Some(Ok(uid)), Some(Ok(primary))) = (ids.next(), ids.next()) {
            members.extend((primary == gid).then_some(uid));
        }
    }
    for name in Group::from_gid(Gid::from_raw(gid)).ok()?.map(|it| it.mem).unwrap_or_default() {
        members.push(User::from_name(&name).ok()??.uid.as_raw());
    }
    Some(is_ours && members.iter().all(|uid| trusted.contains(uid)))
}
