//! The words of a command line, and the small parts that several commands share.

use std::collections::BTreeMap;

use crate::config::link_name;
use crate::util::failure::Failure;

pub(super) fn mistake(what: impl std::fmt::Display) -> Failure {
    Failure::usage(what)
}

pub(super) fn unexpected(word: &str) -> Failure {
    mistake(format!("{word:?} is not expected here"))
}

/// The first of `choices` that begins with `word`.
pub(super) fn expand<'a>(word: &str, kind: &str, choices: &[&'a str]) -> Result<&'a str, Failure> {
    let found = choices.iter().find(|choice| !word.is_empty() && choice.starts_with(word));
    found.copied().ok_or_else(|| Failure::unknown(word, kind, choices.iter().copied()))
}

pub(super) fn device_name(word: &str) -> Result<String, Failure> {
    link_name::check(word).map(|()| word.into())
}

pub(super) struct Words<'a> {
    rest: &'a [String],
    /// The latest value of each keyword that takes only one.
    given: BTreeMap<String, String>,
    /// At most one for each of those keywords.
    warnings: BTreeMap<String, String>,
}

impl<'a> Words<'a> {
    pub(super) fn new(words: &'a [String]) -> Self {
        Self { rest: words, given: BTreeMap::new(), warnings: BTreeMap::new() }
    }

    /// Those that are left.
    pub(super) fn rest(&self) -> &'a [String] {
        self.rest
    }

    pub(super) fn peek(&self) -> Option<&'a str> {
        self.rest.first().map(String::as_str)
    }

    pub(super) fn next(&mut self) -> Option<&'a str> {
        self.rest.split_off_first().map(String::as_str)
    }

    /// Takes the next word if it is this one.
    pub(super) fn skip(&mut self, keyword: &str) -> bool {
        self.peek() == Some(keyword) && self.next().is_some()
    }

    pub(super) fn need(&mut self, what: &str) -> Result<&'a str, Failure> {
        self.next().ok_or_else(|| mistake(format!("{what} is missing")))
    }

    pub(super) fn value(&mut self, keyword: &str) -> Result<&'a str, Failure> {
        self.need(&format!("the value of `{keyword}`"))
    }

    /// The same for a keyword that takes only one.
    pub(super) fn single_value(&mut self, keyword: &str) -> Result<&'a str, Failure> {
        let value = self.value(keyword)?;
        self.note_value(&format!("`{keyword}`"), value);
        Ok(value)
    }

    /// Warns if this replaces another value.
    pub(super) fn note_value(&mut self, of: &str, value: &str) {
        if let Some(old) = self.given.insert(of.into(), value.into()).filter(|old| old != value) {
            let warning = format!("{of} is given twice; {value:?} is used, and {old:?} is not");
            self.warnings.insert(of.into(), warning);
        }
    }

    /// The value of `keyword`, if that comes next.
    pub(super) fn option(&mut self, keyword: &str) -> Result<Option<&'a str>, Failure> {
        self.skip(keyword).then(|| self.value(keyword)).transpose()
    }

    /// Whether they ask an object, or one of its commands, for help.
    pub(super) fn want_help(&self) -> bool {
        let is_first = |word: &str| word.starts_with('h') && "help".starts_with(word);
        self.rest.iter().any(|word| word == "--help" || word == "-h")
            || matches!(self.rest, [word] if is_first(word))
            || matches!(self.rest, [first, word] if word == "help" && first != "dev")
    }

    /// An object's command, which is `show` if there is none. Of those that begin alike, `early`
    /// ones come before `show`, and `late` ones after it.
    pub(super) fn verb(
        &mut self,
        object: &str,
        early: &[&'static str],
        late: &[&'static str],
    ) -> Result<&'static str, Failure> {
        let choices = [early, &["show", "list", "ls", "lst"], late].concat();
        let kind = format!("a command of `{object}`");
        Ok(match self.next().map_or(Ok("show"), |word| expand(word, &kind, &choices))? {
            "list" | "ls" | "lst" => "show",
            verb => verb,
        })
    }

    /// A device's name, after `keyword` if that is there.
    pub(super) fn name(&mut self, keyword: &str) -> Result<String, Failure> {
        self.skip(keyword);
        device_name(self.need("the device's name")?)
    }

    /// The same, if there are words left.
    pub(super) fn any_name(&mut self) -> Result<Option<String>, Failure> {
        self.peek().map(|_| self.name("dev")).transpose()
    }

    /// Checks that none is left, and gives the warnings.
    pub(super) fn end(self) -> Result<Vec<String>, Failure> {
        match self.peek() {
            None => Ok(self.warnings.into_values().collect()),
            Some(word) => Err(unexpected(word)),
        }
    }
}
