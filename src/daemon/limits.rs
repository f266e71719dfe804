//! Refusing the settings that this machine cannot run.

use std::fs;
use std::path::Path;

use crate::config::{FabricChoice, Settings};
use crate::netdev::{Netlink, Underlay};
use crate::rail::try_adapter;
use crate::util::failure::Failure;

/// The ports that these settings stand for just now.
pub(super) fn underlay(settings: &Settings, own_device: Option<u32>) -> Result<Underlay, Failure> {
    let locals: Vec<_> = settings.locals().cloned().collect();
    let underlay =
        Netlink::open().and_then(|netlink| Underlay::read(&netlink, &locals, own_device));
    underlay.map_err(Failure::cannot("list the addresses"))
}

/// Chooses how many queues a new daemon has, unless that was given, and checks its settings.
pub(super) fn fit(settings: &mut Settings) -> Result<Underlay, Failure> {
    let underlay = underlay(settings, None)?;
    settings.choose_queues(settings.local.iter().map(|local| underlay.ports(local).len()).sum());
    check(settings).map(|()| underlay)
}

pub(super) fn check(settings: &Settings) -> Result<(), Failure> {
    if settings.cpus.as_ref().is_some_and(|cpus| cpus.usable().is_none()) {
        return Err(Failure::mistake(
            "cannot run on these `cpus`: this process may use none of them; see `nproc`",
        ));
    }
    let (memory, what) = memory();
    check_memory(settings, memory, what)
}

/// Refuses the settings that an adapter could not serve, while the link still runs with the old.
pub(super) fn check_adapters(settings: &Settings, underlay: &Underlay) -> Result<(), Failure> {
    for port in underlay.all_ports().filter(|_| settings.fabric != FabricChoice::Tcp) {
        if let Err(error) =
            try_adapter(port.address.addr(), &settings.trial_plan(max_buffer_bytes()))
            && error.is_of_settings()
        {
            return Err(Failure::mistake(error));
        }
    }
    Ok(())
}

/// The most that the buffers may take. The rail holds to it too, as only that learns what
/// `receive auto` comes to.
pub(super) fn max_buffer_bytes() -> u64 {
    memory().0 / 2
}

/// How much memory the daemon can have, and the words for what limits it.
fn memory() -> (u64, &'static str) {
    let machine = rustix::system::sysinfo();
    let memory = machine.totalram.saturating_mul(machine.mem_unit.into());
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    match cgroup_limit(&cgroups, Path::new("/sys/fs/cgroup")) {
        Some(limit) if limit < memory => (limit, "the memory that its cgroup may use"),
        _ => (memory, "this machine's memory"),
    }
}

/// The OOM killer spares the daemon, so a lack of memory would end everything else.
fn check_memory(settings: &Settings, memory: u64, what: &str) -> Result<(), Failure> {
    if settings.buffer_bytes() <= memory / 2 {
        return Ok(());
    }
    Err(Failure::mistake(format!(
        "the buffers would take {} MiB, over half of {what}; lower `queues`, `txring` or `rxring`",
        settings.buffer_bytes() >> 20
    )))
}

/// The lowest memory limit of the cgroups in this list and those above them, in either version.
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
        assert!(failure.message.contains("126 MiB, over half"));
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
