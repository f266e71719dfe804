//! What this machine can run.

use crate::config::Settings;
use crate::failure::Failure;

/// Refuses the settings that this machine cannot run.
pub(super) fn check(settings: &Settings) -> Result<(), Failure> {
    let machine = rustix::system::sysinfo();
    fits(settings, machine.totalram.saturating_mul(machine.mem_unit.into()))
}

fn fits(settings: &Settings, memory: u64) -> Result<(), Failure> {
    if settings.cpus.as_ref().is_some_and(|cpus| cpus.usable().is_none()) {
        return Err(Failure::mistake(
            "cannot run on these `cpus`: this process may use none of them; see `nproc`",
        ));
    }
    // The OOM killer spares the daemon, so it would end everything else.
    if settings.buffer_bytes() > memory / 2 {
        return Err(Failure::mistake(format!(
            "the buffers would take {} MiB, over half of this machine's memory; \
             lower `queues`, `txring` or `rxring`",
            settings.buffer_bytes() >> 20
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_may_take_half_of_the_memory() {
        let settings = Settings { queues: 4, ..Settings::default() };
        assert_eq!(fits(&settings, 256 << 20), Ok(()));
        assert!(fits(&settings, 240 << 20).unwrap_err().message.contains("124 MiB, over half"));
    }
}
