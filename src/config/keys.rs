//! The key file, which has one shared secret on each line.
//!
//! Having several secrets lets a network rotate its key. The line `none` admits peers without a key, so
//! that a running network can be given its first key.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use super::file;
use crate::util::error::Failure;
use crate::wire::{Key, Keys, SharedKey};

const MAX_KEYS: usize = 16;
/// Anyone who records a handshake can try to guess the secret offline, so a short secret is refused.
const MIN_SECRET_BYTES: usize = 16;

/// The keys of one key file.
struct Derived {
    /// A hash of the file's contents.
    source: Key,
    keys: Keys,
}

/// Returns the keys in the contents of a key file. This is slow, unless the last call had the same
/// contents, as it does when a link retries its other files or is reloaded.
pub(super) fn derive(path: &Path, bytes: Vec<u8>) -> Result<Keys, Failure> {
    static LAST: Mutex<Option<Derived>> = Mutex::new(None);

    let source = Key::new(&bytes);
    let text = file::decode(path, bytes)?;
    let secrets = parse(path, &text)?;
    // The lock is held throughout, so that only one derivation at a time takes its memory.
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(last) = last.as_ref().filter(|last| last.source == source) {
        return Ok(last.keys.clone());
    }
    let keys: Keys =
        secrets.into_iter().map(|secret| Some(SharedKey::derive(secret?.as_bytes()))).collect();
    *last = Some(Derived { source, keys: keys.clone() });
    Ok(keys)
}

/// Returns the secrets in a key file, with `None` for the line `none`.
fn parse<'a>(path: &Path, text: &'a str) -> Result<Vec<Option<&'a str>>, Failure> {
    let mut keys = Vec::new();
    for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
        let mistake =
            |why| Failure::mistake(format!("line {number} of the key file {path:?} {why}"));
        match secret_in(line).map_err(mistake)? {
            "" => {}
            _ if keys.len() == MAX_KEYS => {
                return Err(mistake(format!(
                    "exceeds the limit of {MAX_KEYS} secrets; remove the old ones"
                )));
            }
            "none" => keys.push(None),
            secret => keys.push(Some(secret)),
        }
    }
    if keys.iter().all(Option::is_none) {
        return Err(Failure::mistake(format!(
            "the key file {path:?} has no secret; run `ibtun genkey` to make one"
        )));
    }
    Ok(keys)
}

/// Returns a line without its comment and the surrounding spaces. A line is refused if the resulting
/// secret is probably not what its author meant. Otherwise a comment or a PEM marker, which anyone can
/// guess, would be a valid key. The error never quotes the line.
fn secret_in(line: &str) -> Result<&str, String> {
    const QUOTES: [char; 9] = ['"', '\'', '`', '‘', '’', '“', '”', '«', '»'];
    const COMMENT_MARKS: [&str; 7] = [";", "//", "/*", "--", "<!--", "===", "***"];

    let (before, comment) = line.split_once('#').map_or((line, None), |it| (it.0, Some(it.1)));
    let secret = before.trim();
    // In a phrase, `#9` is more likely a word than the start of a comment.
    let is_cut = comment.is_some_and(|comment| {
        !before.ends_with(char::is_whitespace)
            || secret.contains(' ') && comment.starts_with(|it: char| !it.is_whitespace())
    });
    let is_comment = |word: &str| COMMENT_MARKS.iter().any(|mark| word.starts_with(mark));
    // Debug formatting escapes characters that are not printable. It also escapes a combining accent at
    // the start of a string, which is why a letter is put in front.
    let is_invisible = |it: &char| {
        it.is_control() || !it.is_ascii() && format!("a{it}").escape_debug().any(|it| it == '\\')
    };
    let why = if line.trim().contains('\r') {
        "ends with CR alone; save the file with LF or CR LF".into()
    } else if secret.is_empty() || secret == "none" {
        return Ok(secret);
    } else if secret.starts_with("-----") {
        "is a PEM marker; a key file holds secrets from `ibtun genkey`".into()
    } else if secret.split_whitespace().any(is_comment) {
        "seems to have a comment; begin comments with `#`".into()
    } else if secret.starts_with(QUOTES) || secret.ends_with(QUOTES) {
        "has quotes, which would be part of the secret; remove them".into()
    } else if let Some(odd) = secret.chars().find(is_invisible) {
        format!("has the invisible character U+{:04X}; remove it", u32::from(odd))
    } else if is_cut {
        "has a `#`, which would cut the secret short; put spaces around it if it begins a comment"
            .into()
    } else if secret.len() < MIN_SECRET_BYTES {
        format!(
            "has a secret of fewer than {MIN_SECRET_BYTES} characters; run `ibtun genkey` to make a strong one"
        )
    } else {
        return Ok(secret);
    };
    Err(why)
}

/// Cryptographically secure random bytes.
pub fn random<const N: usize>() -> Result<[u8; N], Failure> {
    let mut bytes = [0; N];
    // The kernel never returns fewer bytes than requested, for requests of up to 256 bytes.
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .map_err(|error| Failure::cannot("get random bytes")(error.into()))?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vec<Option<&str>>, String> {
        parse(Path::new("key"), text).map_err(|failure| failure.message)
    }

    #[test]
    fn new_contents_give_new_keys() {
        for secret in ["the first of two secrets", "the second of two secrets"] {
            let keys = derive(Path::new("key"), format!("{secret}\nnone").into());
            assert_eq!(keys, Ok(vec![Some(SharedKey::derive(secret.as_bytes())), None]));
        }
    }

    #[test]
    fn a_file_gives_the_same_keys_however_it_was_saved() {
        for text in ["1\n2", "\u{feff}1 # the new one\r\n\r\n# the old one\r\n  2 \r\n"] {
            let [one, two] = ["1", "2"].map(|digit| digit.repeat(MIN_SECRET_BYTES));
            let text = text.replace('1', &one).replace('2', &two);
            assert_eq!(read(&text), Ok(vec![Some(&*one), Some(&*two)]));
        }
    }

    #[test]
    fn a_line_that_is_probably_not_meant_as_the_secret_is_refused_by_its_number() {
        for (line, cause) in [
            ("; the storage key", "a comment"),
            ("//the old storage key", "a comment"),
            ("SECRET ; the new one", "a comment"),
            ("-----BEGIN PRIVATE KEY-----", "PEM marker"),
            ("SECRET#more", "cut the secret short"),
            ("correct horse battery #9 staple", "cut the secret short"),
            ("\"SECRET\"", "quotes"),
            ("key = 'SECRET'", "quotes"),
            ("“SECRET”", "quotes"),
            ("SECRET\u{200b}", "U+200B"),
            ("\u{feff}SECRET", "U+FEFF"),
            ("SECRET\u{a0}SECRET", "U+00A0"),
            ("# a comment\rSECRET", "CR alone"),
        ] {
            let text = format!("SECRET\n{line}\n").replace("SECRET", "5ec2e75ec2e75ec2e7");
            let error = read(&text).unwrap_err();
            assert!(error.starts_with("line 2 ") && error.contains(cause), "{line}: {error}");
            assert!(!error.contains("5ec2e7"), "{error}");
        }
        let error = read(&"a secret that is long enough\n".repeat(17)).unwrap_err();
        assert!(error.starts_with("line 17 "), "{error}");
    }

    #[test]
    fn any_other_line_is_a_secret_as_it_stands() {
        for secret in
            ["it's a long phrase; really", "a+b/c//d0123456789==", "cafe\u{301} crème à 日本"]
        {
            let text = format!("\u{a0}{secret}\t# a comment; \"quoted\"\n");
            assert_eq!(read(&text), Ok(vec![Some(secret)]));
        }
    }

    #[test]
    fn a_file_that_is_empty_or_weak_is_refused() {
        assert!(read("# a comment\nnone\n").unwrap_err().contains("has no secret"));
        assert!(read("\nsecret").unwrap_err().contains("line 2 "));
    }
}
