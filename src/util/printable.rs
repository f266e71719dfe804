//! Making text safe to show in a terminal or a log.
//!
//! Names, files, peers and the kernel can put any text into a message. The code that builds a
//! message does not need to escape it, because standard error, the log and all listings pass their
//! lines through this module. JSON output does not, so it stays exact.

/// A word with more bytes than this is shortened. Every host name fits, with its port.
const LONGEST_WORD: usize = 280;
/// How many bytes are kept at each end of a shortened word.
const WORD_END: usize = 48;
/// The same two limits for a whole line. The end of a line is kept because it holds the advice.
const LONGEST_LINE: usize = 800;
const LINE_END: usize = 200;

/// The text as one line of bounded length, without control characters.
pub fn line(text: &str) -> String {
    let mut line = String::new();
    for word in escape(text).split_inclusive(' ') {
        push_shortened(&mut line, word, LONGEST_WORD, WORD_END);
    }
    let mut shortened = String::new();
    push_shortened(&mut shortened, &line, LONGEST_LINE, LINE_END);
    shortened
}

/// The whole text, with an escape such as `\n` for each control character or invisible character.
/// Quotes and backslashes are left alone, so text that has been escaped already does not change.
pub fn escape(text: &str) -> String {
    const KEPT: [char; 3] = ['"', '\'', '\\'];
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.into();
    }
    let mut escaped = String::new();
    for piece in text.split_inclusive(KEPT) {
        let (body, kept) = piece.split_at(piece.trim_end_matches(KEPT).len());
        escaped.extend(body.escape_debug());
        escaped.push_str(kept);
    }
    escaped
}

fn push_shortened(out: &mut String, text: &str, longest: usize, end: usize) {
    if text.len() <= longest {
        return out.push_str(text);
    }
    let (head, _) = text.split_at(text.floor_char_boundary(end));
    let (_, tail) = text.split_at(text.ceil_char_boundary(text.len() - end));
    out.extend([head, "[...]", tail]);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ordinary_text_stays_and_other_characters_are_escaped() {
        let ordinary = r#""nœud\n" isn't `valid`; see 日本語"#;
        assert_eq!(line(ordinary), ordinary);
        assert_eq!(line("a\x1b[2J\n\u{9b}\u{202e}"), r"a\u{1b}[2J\n\u{9b}\u{202e}");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_value_gives_a_short_line_that_keeps_its_advice(
            part in "(?s).{0,9}",
            count in 0..600_usize,
        ) {
            let shown = line(&format!("mtu {} is not valid; give a number", part.repeat(count)));
            prop_assert!(shown.len() <= LONGEST_LINE && !shown.contains(char::is_control));
            prop_assert!(shown.starts_with("mtu ") && shown.ends_with("; give a number"));
        }
    }
}
