//! The subscriber table, as the CSV that a spreadsheet saves.

mod layout;

use std::{borrow::Cow, collections::hash_map::Entry};

use csv::StringRecord;
use foldhash::HashMap;
use ipnet::IpNet;
use unicode_normalization::UnicodeNormalization;

use self::layout::Layout;
use super::{
    Invalid, Kind, Rate, Size, Subscriber, Table,
    lists::{self, Element},
    quoted, text, units,
};
use crate::refuse;

/// As many rows as a spreadsheet has.
const MAX_ADDRESSES: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 255;

/// The keys `rate-column` and `rate-unit`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Columns<'a> {
    pub rate: Option<&'a str>,
    pub unit: Option<&'a str>,
}

impl Table {
    /// Reads a table that messages call `label`, or names each bad row by its line.
    pub fn from_csv(text: &str, label: &str, columns: Columns<'_>) -> Result<Self, Invalid> {
        let layout = Layout::find(text, columns.rate)
            .map_err(|fault| Invalid(format!("{label}: {fault}")))?;
        let mut rows = Rows::new(text, &layout, columns.unit);
        let mut reader = layout::reader(&text[layout.body..], layout.delimiter);
        let mut record = StringRecord::new();
        let mut faults = Vec::new();
        while reader.read_record(&mut record).map_err(|e| Invalid(format!("{label}: {e}")))? {
            let at = layout.body + record.position().map_or(0, |at| at.byte() as usize);
            if let Err(fault) = rows.add(&record, at) {
                faults.push(format!("{label}, line {}: {fault}", line_of(text, at)));
            }
            if rows.owners.len() > MAX_ADDRESSES {
                refuse!("{label}: a table holds at most {MAX_ADDRESSES} addresses");
            } else if faults.len() + 1 == Invalid::MOST {
                faults.push(format!("{label}: the rows after these were not read"));
                break;
            }
        }
        if !faults.is_empty() {
            return Err(Invalid::listing(faults.into_iter()));
        } else if rows.subscribers.is_empty() {
            refuse!("{label} has no subscribers");
        }
        Ok(Self { subscribers: rows.subscribers })
    }

    /// The table as [`Table::from_csv`] reads it.
    pub fn to_csv(&self) -> String {
        let width = if self.subscribers.iter().any(|row| row.burst.is_some()) { 4 } else { 3 };
        let mut writer = csv::Writer::from_writer(Vec::new());
        let mut write =
            |row: [&str; 4]| writer.write_record(&row[..width]).expect("memory takes every row");
        write(["name", "address", "rate", "burst"]);
        let mut plans = HashMap::default();
        for Subscriber { name, addresses, rate, burst } in &self.subscribers {
            let (rate, burst) = plans.entry((rate, burst)).or_insert_with(|| {
                (format!("{rate:#}"), burst.map(|size| format!("{size:#}")).unwrap_or_default())
            });
            for address in addresses {
                write([name, &address.spell(), rate, burst]);
            }
        }
        let bytes = writer.into_inner().expect("memory takes every row");
        String::from_utf8(bytes).expect("the cells are text")
    }
}

/// The line of the row that the CSV reader began at `at`, before it skipped any empty lines.
fn line_of(text: &str, at: usize) -> usize {
    let skipped = text.as_bytes()[at..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
    text::line_at(text.as_bytes(), at + skipped)
}

/// The rows read so far.
struct Rows<'a> {
    text: &'a str,
    layout: &'a Layout,
    unit: Option<&'a str>,
    subscribers: Vec<Subscriber>,
    /// By the [`likeness`] of its name: the index of a subscriber, and where its first row is.
    names: HashMap<String, (usize, usize)>,
    /// The subscriber of each prefix, and where that row is.
    owners: HashMap<IpNet, (usize, usize)>,
    /// A table has many rows and few plans, so each is parsed once.
    rates: HashMap<String, Rate>,
    bursts: HashMap<String, Size>,
    kind: Option<Kind>,
}

impl<'a> Rows<'a> {
    fn new(text: &'a str, layout: &'a Layout, unit: Option<&'a str>) -> Self {
        let lines = text.bytes().filter(|byte| *byte == b'\n').count().min(MAX_ADDRESSES);
        Self {
            text,
            layout,
            unit,
            subscribers: Vec::with_capacity(lines),
            names: HashMap::with_capacity_and_hasher(lines, Default::default()),
            owners: HashMap::with_capacity_and_hasher(lines, Default::default()),
            rates: HashMap::default(),
            bursts: HashMap::default(),
            kind: None,
        }
    }

    fn add(&mut self, record: &StringRecord, at: usize) -> Result<(), Invalid> {
        let Some([name, addresses, rate, burst]) = self.layout.cells(record)? else {
            return Ok(());
        };
        text::check_name(name, MAX_NAME_BYTES)?;
        let mut addresses = prefixes(name, addresses)?;
        let (unit, semicolons) = (self.unit, self.layout.delimiter == b';');
        let rate = cached(&mut self.rates, rate, |cell| rate_of(cell, unit, semicolons))?;
        let burst = cached(&mut self.bursts, burst, |cell| point(cell, semicolons)?.parse())?;
        let index = self.subscriber(name, rate, burst, at)?;
        let mut conflict = None;
        addresses.retain(|&prefix| match self.owners.entry(prefix) {
            Entry::Vacant(free) => {
                free.insert((index, at));
                true
            }
            Entry::Occupied(taken) => {
                conflict = conflict.or((taken.get().0 != index).then(|| (prefix, taken.get().1)));
                false
            }
        });
        if let Some((prefix, first)) = conflict {
            let line = line_of(self.text, first);
            refuse!("{} belongs to another subscriber, on line {line}", prefix.spell());
        }
        match &mut self.subscribers[index].addresses {
            none if none.is_empty() => *none = addresses,
            some => some.append(&mut addresses),
        }
        Ok(())
    }

    /// Finds or adds a subscriber. A further row of a name repeats its plan, or leaves it empty.
    fn subscriber(
        &mut self,
        name: &str,
        rate: Option<Rate>,
        burst: Option<Size>,
        at: usize,
    ) -> Result<usize, Invalid> {
        let free = match self.names.entry(likeness(name)) {
            Entry::Vacant(free) => free,
            Entry::Occupied(known) => {
                let (index, first) = *known.get();
                let known = &self.subscribers[index];
                let differs = match (rate, burst) {
                    _ if name != known.name => "spelling",
                    (Some(rate), _) if rate != known.rate => "rate",
                    (_, Some(_)) if burst != known.burst => "burst",
                    _ => return Ok(index),
                };
                let line = line_of(self.text, first);
                refuse!("{} has another {differs} on line {line}", quoted(name));
            }
        };
        let Some(rate) = rate else { refuse!("{} has no rate", quoted(name)) };
        if let Some(kind) = rate.unit() {
            let (first, largest) = (*self.kind.get_or_insert(kind), units::largest(kind));
            match burst.map(|burst| burst.at(rate)) {
                _ if kind != first => refuse!("the rate is in {kind}, but those above in {first}"),
                Some(burst) if burst.kind != kind => {
                    refuse!("the burst is in {}, but the rate is in {kind}", burst.kind)
                }
                Some(burst) if burst.millionths > largest.millionths => {
                    refuse!("the burst is more than {largest}")
                }
                _ => {}
            }
        }
        let index = self.subscribers.len();
        free.insert((index, at));
        self.subscribers.push(Subscriber {
            name: name.to_owned(),
            addresses: Vec::new(),
            rate,
            burst,
        });
        Ok(index)
    }
}

/// The addresses in a cell, which may hold several.
fn prefixes(name: &str, cell: &str) -> Result<Vec<IpNet>, Invalid> {
    let mut prefixes = Vec::with_capacity(1);
    if lists::addresses(cell, &mut prefixes).is_ok() {
        return Ok(prefixes);
    }
    for part in cell.split([' ', ',', ';', '\n', '\r']).filter(|part| !part.is_empty()) {
        lists::addresses(part, &mut prefixes)?;
        if prefixes.len() > MAX_ADDRESSES {
            refuse!("a table holds at most {MAX_ADDRESSES} addresses");
        }
    }
    if prefixes.is_empty() {
        refuse!("{} has no address", quoted(name));
    }
    Ok(prefixes)
}

fn cached<T: Copy>(
    cache: &mut HashMap<String, T>,
    cell: &str,
    parse: impl FnOnce(&str) -> Result<T, Invalid>,
) -> Result<Option<T>, Invalid> {
    if cell.is_empty() {
        return Ok(None);
    } else if let Some(value) = cache.get(cell) {
        return Ok(Some(*value));
    }
    let value = parse(cell)?;
    cache.insert(cell.to_owned(), value);
    Ok(Some(value))
}

fn rate_of(cell: &str, unit: Option<&str>, semicolons: bool) -> Result<Rate, Invalid> {
    let number = point(cell, semicolons)?;
    let bare = number.replace(',', "").parse::<f64>().ok().filter(|bare| bare.is_finite());
    match (bare, unit) {
        (None, _) | (Some(0.0), None) => number.parse(),
        (Some(_), None) => {
            refuse!("the rate {} has no unit; write one, or give `rate-unit`", quoted(cell))
        }
        (Some(_), Some(unit)) => format!("{number} {unit}").parse(),
    }
}

/// A spreadsheet that separates cells with semicolons may write decimals with a comma, and
/// thousands with a point.
fn point(cell: &str, semicolons: bool) -> Result<Cow<'_, str>, Invalid> {
    if !semicolons {
        return Ok(cell.into());
    } else if may_group(cell, '.') || may_group(cell, ',') {
        refuse!(
            "in {} the separator could mark thousands or decimals; write 1500 or 1,5",
            quoted(cell)
        );
    }
    Ok(cell.replacen(',', ".", 1).into())
}

/// A name without what varies when it is typed twice: letter case, spacing, a last full stop,
/// and the encoding of accents.
fn likeness(name: &str) -> String {
    let name = name.trim_end_matches('.');
    if name.is_ascii() && !name.contains("  ") {
        return name.to_ascii_lowercase();
    }
    let name = name.nfkc().collect::<String>().to_lowercase();
    name.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Whether `mark` stands where a separator of thousands could.
fn may_group(cell: &str, mark: char) -> bool {
    cell.split_once(mark).is_some_and(|(before, after)| {
        (1..=3).contains(&before.len())
            && before != "0"
            && after.bytes().take_while(u8::is_ascii_digit).count() == 3
    })
}
