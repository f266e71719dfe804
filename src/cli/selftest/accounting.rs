//! Slot and buffer accounting: what a link's counters must show once it is down and idle.

use crate::api::CounterValues;

/// The counters, by group and name, of resources that are in use. All must be zero.
const IN_USE: [(&str, &str); 6] = [
    ("connections", "outbound"),
    ("connections", "inbound"),
    ("connections", "closing"),
    ("tx_slots", "in_flight"),
    ("buffers", "waiting_bytes"),
    ("buffers", "rx_lost"),
];

/// The counters of errors that never occur between two healthy links.
const ERRORS: [(&str, &str); 5] = [
    ("stale_completions", "invalid"),
    ("drops", "bad_frame"),
    ("drops", "bad_offload"),
    ("drops", "malformed"),
    ("drops", "too_big"),
];

/// Each entry has a group, a total in that group, and the counters that must add up to the total.
const SUMS: [(&str, &str, &[&str]); 4] = [
    ("tx_slots", "posted", &["completed", "failed", "reclaimed"]),
    ("buffers", "tx_total", &["tx_free"]),
    ("buffers", "rx_total", &["rx_posted", "rx_spare"]),
    ("buffers", "replies_total", &["replies_free"]),
];

/// One of a link's counters.
pub(super) fn count(
    counters: &[(String, CounterValues)],
    group: &str,
    name: &str,
) -> Result<u64, String> {
    let numbers = counters.iter().find(|(it, _)| it == group);
    let count = numbers.and_then(|(_, numbers)| numbers.get(name)?.as_u64());
    count.ok_or_else(|| format!("the daemon does not report the counter {group}.{name}"))
}

fn check_zeros(counters: &[(String, CounterValues)], zeros: &[(&str, &str)]) -> Result<(), String> {
    for (group, name) in zeros {
        let count = count(counters, group, name)?;
        if count != 0 {
            return Err(format!("{group}.{name} is {count}, but should be 0"));
        }
    }
    Ok(())
}

/// Fails if a message or a completion was invalid. Unlike an imbalance, this does not go away with
/// time.
pub(super) fn check_no_errors(counters: &[(String, CounterValues)]) -> Result<(), String> {
    check_zeros(counters, &ERRORS)
}

/// Fails unless every connection is closed, and every slot and buffer has been returned.
pub(super) fn check_balance(counters: &[(String, CounterValues)]) -> Result<(), String> {
    check_zeros(counters, &IN_USE)?;
    for (group, name, parts) in SUMS {
        let total = count(counters, group, name)?;
        let sum = parts.iter().map(|part| count(counters, group, part)).sum::<Result<u64, _>>()?;
        if sum != total {
            return Err(format!(
                "{group}.{name} is {total}, but should equal {}, which is {sum}",
                parts.join(" + ")
            ));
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
        let balanced: Vec<(String, CounterValues)> = serde_json::from_value(json!([
            ["connections", {"outbound": 0, "inbound": 0, "closing": 0}],
            ["tx_slots", {"posted": 9, "completed": 5, "failed": 1, "reclaimed": 3, "in_flight": 0}],
            ["buffers", {"tx_total": 7, "tx_free": 7, "rx_total": 8, "rx_posted": 2, "rx_spare": 6,
                "rx_lost": 0, "replies_total": 4, "replies_free": 4, "waiting_bytes": 0}],
            ["stale_completions", {"invalid": 0}],
            ["drops", {"bad_frame": 0, "bad_offload": 0, "malformed": 0, "too_big": 0}],
        ]))
        .unwrap();
        let audit = |counters: &[_]| check_no_errors(counters).and(check_balance(counters));
        assert_eq!(audit(&balanced), Ok(()));
        for (position, (_, numbers)) in balanced.iter().enumerate() {
            for (name, value) in numbers {
                let mut wrong = balanced.clone();
                wrong[position].1[name] = json!(value.as_u64().unwrap() + 1);
                assert!(audit(&wrong).unwrap_err().contains(name), "{name}");
                wrong[position].1.remove(name);
                assert!(audit(&wrong).unwrap_err().contains(name), "{name}");
            }
        }
    }
}
