//! What a link's counters must say once it is down and at rest.

use crate::api::Numbers;

/// Each of these is zero at rest.
const IN_USE: [(&str, &str); 6] = [
    ("connections", "outbound"),
    ("connections", "inbound"),
    ("connections", "closing"),
    ("tx_slots", "in_flight"),
    ("buffers", "waiting_bytes"),
    ("buffers", "rx_lost"),
];

/// Each of these counts what two sound links never meet.
const NONSENSE: [(&str, &str); 5] = [
    ("stale_completions", "invalid"),
    ("drops", "bad_frame"),
    ("drops", "bad_offload"),
    ("drops", "malformed"),
    ("drops", "too_big"),
];

/// In each group, a total and the counters that add up to it.
const SUMS: [(&str, &str, &[&str]); 4] = [
    ("tx_slots", "posted", &["completed", "failed", "reclaimed"]),
    ("buffers", "tx_total", &["tx_free"]),
    ("buffers", "rx_total", &["rx_posted", "rx_spare"]),
    ("buffers", "replies_total", &["replies_free"]),
];

/// One of a link's counters.
pub(super) fn count(
    counters: &[(String, Numbers)],
    group: &str,
    name: &str,
) -> Result<u64, String> {
    let numbers = counters.iter().find(|(it, _)| it == group);
    let count = numbers.and_then(|(_, numbers)| numbers.get(name)?.as_u64());
    count.ok_or_else(|| format!("there is no counter {group}.{name}"))
}

fn check_zeros(counters: &[(String, Numbers)], zeros: &[(&str, &str)]) -> Result<(), String> {
    for (group, name) in zeros {
        let count = count(counters, group, name)?;
        if count != 0 {
            return Err(format!("{group}.{name} is {count}"));
        }
    }
    Ok(())
}

/// Fails if a message or a completion was malformed. Waiting does not mend that.
pub(super) fn check_sense(counters: &[(String, Numbers)]) -> Result<(), String> {
    check_zeros(counters, &NONSENSE)
}

/// Fails unless all has been given back, and is accounted for.
pub(super) fn check_balance(counters: &[(String, Numbers)]) -> Result<(), String> {
    check_zeros(counters, &IN_USE)?;
    for (group, name, parts) in SUMS {
        let total = count(counters, group, name)?;
        let sum = parts.iter().map(|part| count(counters, group, part)).sum::<Result<u64, _>>()?;
        if sum != total {
            return Err(format!("{group}.{name} is {total}, and {} is {sum}", parts.join(" + ")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_counter_that_is_off_by_one_or_missing_is_named() {
        let sound: Vec<(String, Numbers)> = serde_json::from_value(json!([
            ["connections", {"outbound": 0, "inbound": 0, "closing": 0}],
            ["tx_slots", {"posted": 9, "completed": 5, "failed": 1, "reclaimed": 3, "in_flight": 0}],
            ["buffers", {"tx_total": 7, "tx_free": 7, "rx_total": 8, "rx_posted": 2, "rx_spare": 6,
                "rx_lost": 0, "replies_total": 4, "replies_free": 4, "waiting_bytes": 0}],
            ["stale_completions", {"invalid": 0}],
            ["drops", {"bad_frame": 0, "bad_offload": 0, "malformed": 0, "too_big": 0}],
        ]))
        .unwrap();
        let audit = |counters: &[_]| check_sense(counters).and(check_balance(counters));
        assert_eq!(audit(&sound), Ok(()));
        for (place, (_, numbers)) in sound.iter().enumerate() {
            for (name, value) in numbers {
                let mut wrong = sound.clone();
                wrong[place].1[name] = json!(value.as_u64().unwrap() + 1);
                assert!(audit(&wrong).unwrap_err().contains(name), "{name}");
                wrong[place].1.remove(name);
                assert!(audit(&wrong).unwrap_err().contains(name), "{name}");
            }
        }
    }
}
