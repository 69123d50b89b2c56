//! Finds a table's delimiter, header and columns.

use csv::StringRecord;

use crate::{
    refuse,
    rules::{Invalid, Rate, lists, quoted},
};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// How far down the header may be, below titles and notes.
const HEAD_BYTES: usize = 1 << 16;
/// The headers of each column, the surest first.
const NAME: &[&str] = &["name", "subscriber", "subscribername", "customer", "customername"];
const ADDRESS: &[&str] = &["address", "addresses", "ipaddress", "ip", "prefix", "cidr"];

pub(super) struct Layout {
    pub delimiter: u8,
    /// Where the rows start.
    pub body: usize,
    /// The columns of the name, the address, the rate and the burst.
    columns: [Option<usize>; 4],
    header: StringRecord,
}

pub(super) fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

/// A cell without the spaces around it. After a space, the CSV reader leaves quotes in place.
fn bare(cell: &str) -> &str {
    let inner = || cell.strip_prefix(' ')?.trim().strip_prefix('"')?.strip_suffix('"');
    inner().unwrap_or(cell).trim()
}

/// A header without its letter case, spaces and punctuation.
fn folded(header: &str) -> String {
    header.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn is_blank(record: &StringRecord) -> bool {
    let mut cells = record.iter().map(str::trim);
    cells.next().is_none_or(|first| first.is_empty() || first.starts_with('#'))
        && cells.all(str::is_empty)
}

impl Layout {
    pub(super) fn find(text: &str, rate_column: Option<&str>) -> Result<Self, Invalid> {
        let head = &text[..text.floor_char_boundary(HEAD_BYTES)];
        let rate = folded(rate_column.unwrap_or("rate"));
        let wanted = [NAME, ADDRESS, &[&rate], &["burst"]];
        // The row that is most like a header, to say what it lacks.
        let mut nearest: Option<(usize, Self)> = None;
        for delimiter in DELIMITERS {
            let mut reader = reader(head, delimiter);
            let mut header = StringRecord::new();
            let mut first = true;
            while reader.read_record(&mut header).unwrap_or(false) {
                if is_blank(&header) {
                    continue;
                } else if std::mem::take(&mut first) && rate_column.is_none() && is_row(&header) {
                    let header = StringRecord::from(vec!["name", "address", "rate", "burst"]);
                    return Ok(Self {
                        delimiter,
                        body: 0,
                        columns: [0, 1, 2, 3].map(Some),
                        header,
                    });
                }
                let cells: Vec<_> = header.iter().map(folded).collect();
                let column = |name: &&str| cells.iter().position(|cell| cell == name);
                let columns = wanted.map(|names| names.iter().find_map(column));
                let body = reader.position().byte() as usize;
                let layout = || Self { delimiter, body, columns, header: header.clone() };
                let found = columns[..3].iter().flatten().count();
                if found == 3 {
                    let twice = |at: &&usize| cells[**at + 1..].contains(&cells[**at]);
                    if let Some(&at) = columns.iter().flatten().find(twice) {
                        refuse!("two columns are headed {}", quoted(bare(&header[at])));
                    }
                    return Ok(layout());
                } else if found > nearest.as_ref().map_or(0, |(most, _)| *most) {
                    nearest = Some((found, layout()));
                }
            }
        }
        let Some((_, Self { columns, header, .. })) = nearest else {
            refuse!("no row is a header with the columns name, address and rate")
        };
        let seen: Vec<_> = header.iter().take(20).map(|cell| quoted(bare(cell))).collect();
        let (missing, hint) = match columns {
            [None, ..] => ("name", ""),
            [_, None, ..] => ("address", ""),
            _ => (rate_column.unwrap_or("rate"), "; name the column of rates with `rate-column`"),
        };
        refuse!("no column is headed {}, only {}{hint}", quoted(missing), seen.join(", "))
    }

    /// The name, address, rate and burst of a row; none for an empty row, a comment, or the
    /// header over again.
    pub(super) fn cells<'r>(
        &self,
        record: &'r StringRecord,
    ) -> Result<Option<[&'r str; 4]>, Invalid> {
        if is_blank(record) || *record == self.header {
            return Ok(None);
        } else if record.iter().skip(self.header.len()).any(|cell| !cell.trim().is_empty()) {
            let delimiter = char::from(self.delimiter);
            refuse!(
                "the row has more cells than the header; quote a cell that holds {delimiter:?}"
            );
        }
        if record.as_slice().contains('\n') && record.iter().any(|cell| self.swallows_a_row(cell)) {
            refuse!("a quote opens here and takes in the rows below; close it or remove it");
        }
        Ok(Some(self.columns.map(|at| at.and_then(|at| record.get(at)).map_or("", bare))))
    }

    /// A cell may hold several lines, but not one that is itself a subscriber's row.
    fn swallows_a_row(&self, cell: &str) -> bool {
        cell.lines().skip(1).any(|line| {
            let cells: Vec<_> = line.split(char::from(self.delimiter)).map(bare).collect();
            let [_, address, rate, _] = self.columns.map(|at| cells.get(at?).copied());
            let is_rate =
                |rate: &str| !rate.starts_with(char::is_alphabetic) || rate.parse::<Rate>().is_ok();
            address.is_some_and(|cell| {
                !cell.is_empty() && lists::addresses(cell, &mut Vec::new()).is_ok()
            }) && rate.is_some_and(is_rate)
        })
    }
}

/// Whether a table starts with `name,address,rate` itself, under no header.
fn is_row(record: &StringRecord) -> bool {
    (3..=4).contains(&record.len()) && lists::addresses(bare(&record[1]), &mut Vec::new()).is_ok()
}
