//! Formats times as RFC 3339 in UTC. The log uses the same format, so they can be compared with its
//! lines.

use std::time::Duration;

use time::OffsetDateTime;

/// Formats seconds since 1970. A time after the year 9999 is shown as the end of that year.
pub(in crate::cli) fn date(seconds: u64) -> String {
    let since_1970 = time::Duration::seconds(seconds.try_into().unwrap_or(i64::MAX));
    let time = OffsetDateTime::UNIX_EPOCH.saturating_add(since_1970);
    let (hour, minute, second) = time.to_hms();
    format!("{}T{hour:02}:{minute:02}:{second:02}Z", time.date())
}

/// Like [`date`], but with microseconds.
pub(super) fn timestamp(seconds: f64) -> String {
    let time = Duration::try_from_secs_f64(seconds).unwrap_or_default();
    date(time.as_secs()).replace('Z', &format!(".{:06}Z", time.subsec_micros()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_handle_leap_years_fractions_and_invalid_times() {
        assert_eq!(timestamp(951_868_799.5), "2000-02-29T23:59:59.500000Z");
        assert_eq!(timestamp(4_107_542_400.0), "2100-03-01T00:00:00.000000Z");
        assert_eq!(timestamp(f64::NAN), "1970-01-01T00:00:00.000000Z");
        assert_eq!(date(u64::MAX), "9999-12-31T23:59:59Z");
    }
}
