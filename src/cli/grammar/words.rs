//! A cursor over the words of a command line, and the expansion of abbreviations.

use std::collections::BTreeMap;

use crate::config::link_name;
use crate::util::error::Failure;

pub(super) fn unexpected(word: &str) -> Failure {
    Failure::usage(format!("{word:?} is not expected here"))
}

/// Finds the first of `choices` that has a name which begins with `word`. `kind` says what the choices
/// are, for the error.
pub(super) fn expand<T>(
    word: &str,
    kind: &str,
    choices: &'static [T],
    names: fn(&T) -> &'static [&'static str],
) -> Result<&'static T, Failure> {
    for choice in choices {
        if !word.is_empty() && names(choice).iter().any(|name| name.starts_with(word)) {
            return Ok(choice);
        }
    }
    Err(Failure::unknown(word, kind, choices.iter().flat_map(names).copied()))
}

pub(super) fn device_name(word: &str) -> Result<String, Failure> {
    link_name::check(word).map(|()| word.into())
}

pub(super) struct Words<'a> {
    rest: &'a [String],
    /// The latest value of each keyword that takes only one.
    given: BTreeMap<String, String>,
    /// The latest warning for each of those keywords that was given twice.
    warnings: BTreeMap<String, String>,
}

impl<'a> Words<'a> {
    pub(super) fn new(words: &'a [String]) -> Self {
        Self { rest: words, given: BTreeMap::new(), warnings: BTreeMap::new() }
    }

    /// The words that have not been taken yet.
    pub(super) fn rest(&self) -> &'a [String] {
        self.rest
    }

    pub(super) fn peek(&self) -> Option<&'a str> {
        self.rest.first().map(String::as_str)
    }

    pub(super) fn next(&mut self) -> Option<&'a str> {
        self.rest.split_off_first().map(String::as_str)
    }

    /// Takes the next word if it is `keyword`, and returns whether it was.
    pub(super) fn skip(&mut self, keyword: &str) -> bool {
        self.peek() == Some(keyword) && self.next().is_some()
    }

    /// Takes the next word. `what` describes it for the error if there is none.
    pub(super) fn require(&mut self, what: &str) -> Result<&'a str, Failure> {
        self.next().ok_or_else(|| Failure::usage(format!("{what} is missing")))
    }

    /// Takes the value that follows `keyword`.
    pub(super) fn value(&mut self, keyword: &str) -> Result<&'a str, Failure> {
        self.require(&format!("the value of `{keyword}`"))
    }

    /// Takes the value of a keyword that has only one, and warns if it replaces an earlier value.
    pub(super) fn single_value(&mut self, keyword: &str) -> Result<&'a str, Failure> {
        let value = self.value(keyword)?;
        self.record_value(&format!("`{keyword}`"), value);
        Ok(value)
    }

    /// Remembers the value of a keyword, and adds a warning if that had another value before.
    pub(super) fn record_value(&mut self, of: &str, value: &str) {
        if let Some(old) = self.given.insert(of.into(), value.into()).filter(|old| old != value) {
            let warning = format!("{of} is given twice; {value:?} is used, and {old:?} is not");
            self.warnings.insert(of.into(), warning);
        }
    }

    /// Takes `keyword` and its value, if `keyword` is the next word.
    pub(super) fn option(&mut self, keyword: &str) -> Result<Option<&'a str>, Failure> {
        self.skip(keyword).then(|| self.value(keyword)).transpose()
    }

    /// Whether the words after an object ask for help, as in `link h` or `link add help`. In `doctor
    /// dev help`, the last word is the name of a link.
    pub(super) fn ask_for_help(&self) -> bool {
        let abbreviates_help = |word: &str| word.starts_with('h') && "help".starts_with(word);
        self.rest.iter().any(|word| word == "--help" || word == "-h")
            || matches!(self.rest, [word] if abbreviates_help(word))
            || matches!(self.rest, [first, word] if word == "help" && first != "dev")
    }

    /// Takes the name of a device, which may follow the word `dev`.
    pub(super) fn device(&mut self) -> Result<String, Failure> {
        self.device_after("dev")
    }

    /// Takes the name of a device, which may follow `keyword`.
    pub(super) fn device_after(&mut self, keyword: &str) -> Result<String, Failure> {
        self.skip(keyword);
        device_name(self.require("the device's name")?)
    }

    /// Takes the name of a device, unless no words are left.
    pub(super) fn optional_device(&mut self) -> Result<Option<String>, Failure> {
        self.peek().map(|_| self.device()).transpose()
    }

    /// Checks that no word is left, and returns the warnings.
    pub(super) fn end(self) -> Result<Vec<String>, Failure> {
        match self.peek() {
            None => Ok(self.warnings.into_values().collect()),
            Some(word) => Err(unexpected(word)),
        }
    }
}
