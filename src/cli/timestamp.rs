//! Times as the log writes them, so that events can be compared with its lines.

use std::time::Duration;

const DAY: u64 = 24 * 60 * 60;
/// The calendar repeats after 400 years, which have this many days.
const CYCLE: u64 = 146_097;

/// A time in seconds since 1970, in UTC and in the form of RFC 3339.
pub(super) fn text(seconds: f64) -> String {
    let time = Duration::try_from_secs_f64(seconds).unwrap_or_default();
    let ((year, month, day), rest) = (date(time.as_secs() / DAY), time.as_secs() % DAY);
    let (hour, minute, second) = (rest / 3600, rest / 60 % 60, rest % 60);
    let micros = time.subsec_micros();
    format!("{year}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{micros:06}Z")
}

/// The year, month and day that are so many days after 1 January 1970.
fn date(days: u64) -> (u64, usize, u64) {
    let (mut year, mut days) = (1970 + days / CYCLE * 400, days % CYCLE);
    loop {
        let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        let lengths = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
        for (month, length) in (1..).zip(lengths) {
            if days < length {
                return (year, month, days + 1);
            }
            days -= length;
        }
        year += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leap_days_and_fractions_are_right() {
        assert_eq!(text(951_868_799.5), "2000-02-29T23:59:59.500000Z");
        assert_eq!(text(4_107_542_400.0), "2100-03-01T00:00:00.000000Z");
        assert_eq!(text(f64::NAN), "1970-01-01T00:00:00.000000Z");
    }
}
