//! Aligned columns, cheap enough for a million rows.

use std::iter::{once, repeat_n};

use unicode_width::UnicodeWidthStr;

/// One very long name pushes its own row out, and does not pad every other.
const WIDEST_COLUMN: usize = 100;

/// Lays out `rows` under `titles`. The first `words` columns go left, and the figures right.
pub(super) fn grid<const N: usize>(
    titles: [&str; N],
    words: usize,
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = once(titles.map(String::from)).chain(rows).collect();
    let mut widths = [0; N];
    for row in &rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.width().min(WIDEST_COLUMN).max(*width);
        }
    }
    let mut out = String::new();
    for row in rows {
        for (column, cell) in row.iter().enumerate() {
            let spare = widths[column].saturating_sub(cell.width());
            let before = if column < words { 0 } else { spare };
            out.extend(repeat_n(' ', before));
            out.push_str(cell);
            out.extend(repeat_n(' ', spare - before + 2));
        }
        out.truncate(out.trim_end_matches(' ').len());
        out.push('\n');
    }
    out
}
