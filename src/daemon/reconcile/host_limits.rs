//! Refuses settings that this host's CPUs or memory cannot support.

use std::fs;
use std::path::Path;

use crate::config::Settings;
use crate::netdev::{Netlink, Underlay};
use crate::util::error::Failure;

/// Reads the ports that `local` and `standby` match at this moment.
pub(super) fn read_underlay(
    settings: &Settings,
    own_device: Option<u32>,
) -> Result<Underlay, Failure> {
    let locals: Vec<_> = settings.locals().cloned().collect();
    let underlay =
        Netlink::open().and_then(|netlink| Underlay::read(&netlink, &locals, own_device));
    underlay.map_err(Failure::cannot("list the addresses"))
}

/// Chooses the number of queues for a new daemon if the settings leave it open. Then it checks the
/// settings against the host's CPUs and memory.
pub(super) fn fit(settings: &mut Settings) -> Result<(), Failure> {
    let underlay = read_underlay(settings, None)?;
    settings.choose_queues(settings.local.iter().map(|local| underlay.ports(local).len()).sum());
    check_cpus_and_memory(settings)
}

pub(super) fn check_cpus_and_memory(settings: &Settings) -> Result<(), Failure> {
    if settings.cpus.as_ref().is_some_and(|cpus| cpus.usable().is_none()) {
        return Err(Failure::mistake(
            "cannot run on these `cpus`: this process may use none of them; see `nproc`",
        ));
    }
    let limit = memory_limit();
    check_memory(settings, limit.bytes, limit.description)
}

/// The most memory that all buffers together may use. Each rail enforces this too, because only the
/// rail finds out which form of receive queue `receive auto` selects.
pub(crate) fn max_buffer_bytes() -> u64 {
    memory_limit().bytes / 2
}

/// How much memory the daemon can have.
struct MemoryLimit {
    bytes: u64,
    /// What sets the limit, for an error message.
    description: &'static str,
}

fn memory_limit() -> MemoryLimit {
    let machine = rustix::system::sysinfo();
    let total = machine.totalram.saturating_mul(machine.mem_unit.into());
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    match cgroup_limit(&cgroups, Path::new("/sys/fs/cgroup")) {
        Some(bytes) if bytes < total => {
            MemoryLimit { bytes, description: "the memory that its cgroup may use" }
        }
        _ => MemoryLimit { bytes: total, description: "this machine's memory" },
    }
}

/// The OOM killer spares the daemon, so buffers that are too large would get other processes killed.
fn check_memory(settings: &Settings, memory: u64, description: &str) -> Result<(), Failure> {
    if settings.buffer_bytes() <= memory / 2 {
        return Ok(());
    }
    Err(Failure::mistake(format!(
        "the buffers would take {} MiB, over half of {description}; lower `queues`, `txring` or `rxring`",
        settings.buffer_bytes() >> 20
    )))
}

/// The lowest memory limit of the listed cgroups and their ancestors, with cgroup v1 or v2.
/// `cgroups` has the format of `/proc/self/cgroup`.
fn cgroup_limit(cgroups: &str, root: &Path) -> Option<u64> {
    let mut limits = Vec::new();
    for line in cgroups.lines() {
        let (mount, file, cgroup) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", cgroup] => (root.into(), "memory.max", cgroup),
            [_, "memory", cgroup] => (root.join("memory"), "memory.limit_in_bytes", cgroup),
            _ => continue,
        };
        for above in Path::new(cgroup.trim_start_matches('/')).ancestors() {
            let text = fs::read_to_string(mount.join(above).join(file)).unwrap_or_default();
            limits.extend(text.trim().parse::<u64>());
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_may_take_half_of_the_memory() {
        let settings = Settings { queues: Some(4), ..Settings::default() };
        assert_eq!(check_memory(&settings, 256 << 20, "it"), Ok(()));
        let failure = check_memory(&settings, 240 << 20, "it").unwrap_err();
        assert!(failure.message.contains("127 MiB, over half"));
    }

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_those_above_it_counts_in_either_version() {
        let root = tempfile::tempdir().unwrap();
        for (path, limit) in [
            ("a/b:c/memory.max", "max\n"),
            ("a/memory.max", "700\n"),
            ("memory.max", "900\n"),
            ("memory/d/memory.limit_in_bytes", "500\n"),
        ] {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        let lists = ["0::/a/b:c\n", "4:memory:/d/e\n1:cpu:/a\n", "1:cpu:/a\n"];
        assert_eq!(lists.map(|it| cgroup_limit(it, root.path())), [Some(700), Some(500), None]);
    }
}
