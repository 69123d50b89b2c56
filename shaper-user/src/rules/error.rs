//! What is wrong with what a user wrote.

use std::fmt;

use super::Key;

/// Bad usage or bad rules, as against a failure to carry them out. The command exits with 2.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invalid(pub String);

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Invalid {}

/// Returns early with an [`Invalid`].
#[macro_export]
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::rules::Invalid(format!($($message)*)).into())
    };
}

/// One fault of a rule, and the key to blame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub key: Key,
    /// The element at fault, in a list.
    pub item: Option<usize>,
    pub message: String,
}

impl Problem {
    pub(super) fn new(key: Key, message: impl Into<String>) -> Self {
        Self { key, item: None, message: message.into() }
    }
}

impl From<Vec<Problem>> for Invalid {
    fn from(problems: Vec<Problem>) -> Self {
        Self::listing(problems.into_iter().map(|problem| problem.message))
    }
}

impl Invalid {
    /// How many faults are spelled out before the rest are only counted.
    pub(super) const MOST: usize = 20;

    /// Several faults, each on a line that reads as an error of its own.
    pub(super) fn listing(mut faults: impl Iterator<Item = String>) -> Self {
        let mut lines: Vec<_> = faults.by_ref().take(Self::MOST).collect();
        if let more @ 1.. = faults.count() {
            lines.push(format!("and {more} more"));
        }
        Self(lines.join("\nerror: "))
    }
}

/// A user's text for a message: in quotes, cut short, and with nothing that a terminal obeys.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The known word that `typed` is most likely a slip for.
pub(super) fn closest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.chars().take(64).collect::<String>().to_lowercase().replace('_', "-");
    known
        .map(|word| (strsim::jaro_winkler(&typed, word), word))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}
