//! Prints rules back, in forms that read as the same rules.

use std::fmt::Write;

use super::{Key, Limits, Rule, Settings, Shape, Table};

/// A value as a file or JSON would type it.
fn typed(key: Key, items: &[String]) -> toml::Value {
    let scalar = |text: &String| match (key, text.parse::<i64>()) {
        (Key::Name | Key::YieldTo | Key::Rate | Key::MinRate, _) => text.as_str().into(),
        (_, Ok(number)) => toml::Value::Integer(number),
        _ if key.shape() == Shape::Switch => toml::Value::Boolean(text == "true"),
        _ => text.as_str().into(),
    };
    match (key.shape(), items) {
        (Shape::Switch | Shape::One(_), [item]) => scalar(item),
        _ => toml::Value::Array(items.iter().map(scalar).collect()),
    }
}

fn write_keys(out: &mut String, settings: &Settings) {
    // A table can be long, so it goes last.
    let (table, others): (Vec<_>, Vec<_>) =
        settings.values.iter().partition(|(key, _)| **key == Key::Table);
    for (&key, items) in others.into_iter().chain(table) {
        let _ = match typed(key, items) {
            toml::Value::Array(items) if items.len() > 4 => {
                let lines: String = items.iter().map(|item| format!("    {item},\n")).collect();
                writeln!(out, "{key} = [\n{lines}]")
            }
            value => writeln!(out, "{key} = {value}"),
        };
    }
}

/// One `[[interface]]` of a rule file. `table` gives the value of a rule's `table` key: the path
/// of a file, or the CSV itself.
pub fn as_toml(
    interface: &str,
    limits: &Limits,
    mut table: impl FnMut(&Rule, &Table) -> String,
) -> String {
    let mut out = String::from("[[interface]]\n");
    let mut settings = Settings::of_interface(limits);
    settings.insert(Key::Name, vec![glob::Pattern::escape(interface)]);
    write_keys(&mut out, &settings);
    for rule in &limits.rules {
        let mut settings = Settings::of(rule);
        if let Some(rows) = settings.table.take() {
            settings.insert(Key::Table, vec![table(rule, &rows)]);
        }
        out.push_str("\n[[interface.rule]]\n");
        write_keys(&mut out, &settings);
    }
    out
}

/// A rule as a JSON object with the keys of a file, and its table as an array of subscribers.
pub fn as_json(rule: &Rule) -> serde_json::Value {
    use serde_json::json;

    let settings = Settings::of(rule);
    let keys = settings.values.iter().map(|(&key, items)| (key.name(), json!(typed(key, items))));
    let table = settings.table.iter().map(|table| {
        let rows = table.subscribers.iter().map(|row| {
            let (rate, burst) = (format!("{:#}", row.rate), row.burst.map(|b| format!("{b:#}")));
            json!({"name": row.name, "addresses": row.addresses, "rate": rate, "burst": burst})
        });
        (Key::Table.name(), rows.collect())
    });
    keys.chain(table).collect()
}

/// A rule as the flags of `attach`, quoted for a shell. `FILE` stands for a table.
pub fn as_flags(rule: &Rule) -> String {
    let flag = |(key, items): (&Key, &Vec<String>)| {
        let value = items.join(",");
        if key.shape() == Shape::Switch {
            format!("--{key}")
        } else if value.chars().all(|c| c.is_ascii_alphanumeric() || "._-,:/".contains(c)) {
            format!("--{key} {value}")
        } else {
            format!("--{key} '{}'", value.replace('\'', r"'\''"))
        }
    };
    let mut settings = Settings::of(rule);
    settings.remove(Key::Enabled);
    if settings.table.is_some() {
        settings.insert(Key::Table, vec!["FILE".into()]);
    }
    settings.values.iter().map(flag).collect::<Vec<_>>().join(" ")
}
