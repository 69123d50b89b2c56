//! JSON, one document a line.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Serializer, ser::Formatter};

use super::text::is_command;

/// Writes `value` as one line that is also safe to show on a terminal.
pub fn json(value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    value.serialize(&mut Serializer::with_formatter(&mut *out, TerminalSafe))?;
    out.write_all(b"\n")
}

/// JSON asks only for C0 controls to be escaped, but terminals obey C1 controls too.
struct TerminalSafe;

impl Formatter for TerminalSafe {
    fn write_string_fragment<W>(&mut self, out: &mut W, mut text: &str) -> io::Result<()>
    where
        W: ?Sized + Write,
    {
        while let Some((at, c)) = text.char_indices().find(|&(_, c)| is_command(c)) {
            write!(out, "{}\\u{:04x}", &text[..at], u32::from(c))?;
            text = &text[at + c.len_utf8()..];
        }
        out.write_all(text.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{snapshot::Snapshot, views::sample};

    #[test]
    fn names_come_back_whole_from_one_harmless_line() {
        let snapshot = sample::snapshot(sample::HOSTILE);
        let mut out = Vec::new();
        json(&snapshot, &mut out).unwrap();
        let line = str::from_utf8(&out).unwrap().strip_suffix('\n').unwrap();
        assert!(!line.contains(is_command), "{line:?}");
        assert_eq!(serde_json::from_str::<Snapshot>(line).unwrap(), snapshot);
    }
}
