//! Reads a TOML rule file, and reports all of its faults at once, each at its line.

use std::{collections::BTreeMap, ops::Range, path::Path};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use anyhow::Result;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    Config, Direction, Files, Invalid, Key, Limits, Matches, Origin, Problem, Rule, Section,
    Settings, Shape, config, error::closest, quoted, text, validate,
};
use crate::refuse;

type Span = Range<usize>;
type Value<'a> = Spanned<DeValue<'a>>;

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let files = Files::Under(path.parent().unwrap_or(path));
        let label = path.to_string_lossy().escape_debug().to_string();
        Ok(Self::parse(&text::read(path)?, &label, files)?)
    }

    /// Reads the text of a file that messages call `label`.
    pub fn parse(text: &str, label: &str, files: Files<'_>) -> Result<Self, Invalid> {
        let config = Reader::run(text, label, files, |reader, root| reader.config(root))?;
        if config.sections.iter().all(|section| section.rules.is_empty()) {
            refuse!("{label} has no rules; to remove every rule, run `shaper detach --all`");
        }
        Ok(config)
    }
}

/// Reads the TOML keys of one rule, such as `rate = "3mbit"`.
pub fn parse_rule(text: &str) -> Result<Rule> {
    Ok(Reader::run(text, "rule", Files::here(), |reader, root| reader.rule(root, 0..0).0)?)
}

/// Reads the TOML keys of one interface, and its `[[rule]]` tables.
pub fn parse_limits(text: &str) -> Result<Limits> {
    let read = |reader: &mut Reader<'_>, root: &DeTable<'_>| reader.section(root, None);
    let section = Reader::run(text, "rules", Files::here(), read)?;
    Ok(Config { sections: vec![section] }.limits("")?)
}

/// Where the keys of one table are written.
struct Places {
    header: Span,
    /// The value, and each of its items.
    values: BTreeMap<Key, (Span, Vec<Span>)>,
    /// Keys that a fault already stands for, such as the one that a misspelling was meant to be.
    reported: Vec<Key>,
}

struct Reader<'a> {
    files: Files<'a>,
    faults: Vec<(Span, String)>,
}

impl<'a> Reader<'a> {
    fn run<T>(
        text: &str,
        label: &str,
        files: Files<'a>,
        read: impl FnOnce(&mut Self, &DeTable<'_>) -> T,
    ) -> Result<T, Invalid> {
        let (root, errors) = DeTable::parse_recoverable(text);
        let mut reader = Self { files, faults: Vec::new() };
        let value = read(&mut reader, root.get_ref());
        if errors.is_empty() && reader.faults.is_empty() {
            return Ok(value);
        }
        Err(report(text, label, &errors, reader.faults))
    }

    fn config(&mut self, root: &DeTable<'_>) -> Config {
        let Some(interfaces) = root.get("interface") else {
            return Config { sections: vec![self.section(root, None)] };
        };
        for key in root.keys().filter(|key| key.get_ref() != "interface") {
            let message = match key.get_ref().as_ref() {
                "rule" => "beside [[interface]], a rule is written [[interface.rule]]".into(),
                name => format!("{} is outside every [[interface]]", quoted(name)),
            };
            self.faults.push((key.span(), message));
        }
        let mut config = Config { sections: Vec::new() };
        let mut headers = Vec::new();
        let mut names = foldhash::HashSet::default();
        for (table, header) in self.tables(interfaces, "interface") {
            let section = self.section(table, Some(header.clone()));
            if section.name.is_some() && !names.insert(section.label().to_owned()) {
                let message = format!("{} has an [[interface]] already", quoted(section.label()));
                self.faults.push((header.clone(), message));
            }
            config.sections.push(section);
            headers.push(header);
        }
        // Sections that are sound alone may still clash on an interface that a pattern covers too.
        let literal = |name: &str| glob::Pattern::escape(name) == name;
        if self.faults.is_empty() && !names.iter().all(|name| literal(name)) {
            for (section, header) in config.sections.iter().zip(headers) {
                let name = section.label();
                if literal(name)
                    && let Err(fault) = config.limits(name)
                {
                    self.faults.push((header, format!("with the patterns that cover it: {fault}")));
                }
            }
        }
        config
    }

    /// Reads an `[[interface]]` at `header`, or with none the top of a file.
    fn section(&mut self, table: &DeTable<'_>, header: Option<Span>) -> Section {
        let named = header.is_some();
        let belongs = |key: Key| key.is_of_interface() || named && key == Key::Name;
        let nested: &[_] = if named { &["rule"] } else { &["rule", "interface"] };
        let (mut settings, places) = self.keys(table, header.unwrap_or(0..0), belongs, nested);
        let name = match settings.text(Key::Name) {
            Some(name) => config::pattern(name.trim()).map(Some),
            None if named => Err(Invalid("the interface needs a `name`, such as \"eth0\"".into())),
            None => Ok(None),
        };
        let name = name.unwrap_or_else(|Invalid(message)| {
            self.blame(&places, vec![Problem::new(Key::Name, message)]);
            None
        });
        settings.remove(Key::Name);
        self.blame(&places, settings.tune(&mut Limits::default()).err().unwrap_or_default());

        let tables = table.get("rule").map(|rules| self.tables(rules, "rule")).unwrap_or_default();
        let (rules, places): (Vec<_>, Vec<_>) =
            tables.into_iter().map(|(table, header)| self.rule(table, header)).unzip();
        for (index, problem) in validate::together(&rules) {
            self.blame(&places[index], vec![problem]);
        }
        Section { name, settings, rules }
    }

    /// A bad rule gives way to one that does nothing, so that its name still counts.
    fn rule(&mut self, table: &DeTable<'_>, header: Span) -> (Rule, Places) {
        let (settings, places) = self.keys(table, header, |key| !key.is_of_interface(), &[]);
        let rule = settings.rule(Origin::File, self.files).unwrap_or_else(|problems| {
            self.blame(&places, problems);
            Rule {
                name: settings.name(),
                origin: Origin::File,
                enabled: false,
                direction: Direction::Ingress,
                matches: Matches::default(),
                limit: None,
            }
        });
        (rule, places)
    }

    fn tables<'t, 'i>(&mut self, value: &'t Value<'i>, name: &str) -> Vec<(&'t DeTable<'i>, Span)> {
        let items = value.get_ref().as_array().map_or(std::slice::from_ref(value), |array| array);
        let table = |item: &'t Value<'i>| {
            let table = item.get_ref().as_table();
            if table.is_none() {
                self.faults.push((item.span(), format!("`{name}` is a table: write [[{name}]]")));
            }
            Some((table?, item.span()))
        };
        items.iter().filter_map(table).collect()
    }

    fn keys(
        &mut self,
        table: &DeTable<'_>,
        header: Span,
        belongs: impl Fn(Key) -> bool,
        nested: &[&str],
    ) -> (Settings, Places) {
        let mut settings = Settings::default();
        let mut places = Places { header, values: BTreeMap::new(), reported: Vec::new() };
        for (name, value) in table {
            let typed: &str = name.get_ref();
            let fault = match Key::named(typed) {
                _ if nested.contains(&typed) => continue,
                Some(key) if belongs(key) => match items(key, value) {
                    Ok((texts, spans)) => {
                        settings.insert(key, texts);
                        places.values.insert(key, (value.span(), spans));
                        continue;
                    }
                    Err(fault) => {
                        places.reported.push(key);
                        fault
                    }
                },
                Some(key) if key.is_of_interface() => {
                    (name.span(), format!("`{key}` belongs to the interface, above its rules"))
                }
                Some(key) => (name.span(), format!("`{key}` belongs under [[interface.rule]]")),
                None => {
                    let known = Key::ALL.iter().filter(|key| belongs(**key)).map(|key| key.name());
                    let meant = closest(typed, known.chain(nested.iter().copied()));
                    places.reported.extend(meant.and_then(Key::named));
                    let hint = meant.map(|key| format!("; did you mean `{key}`?"));
                    (
                        name.span(),
                        format!("unknown key {}{}", quoted(typed), hint.unwrap_or_default()),
                    )
                }
            };
            self.faults.push(fault);
        }
        (settings, places)
    }

    fn blame(&mut self, places: &Places, problems: Vec<Problem>) {
        for Problem { key, item, message } in problems {
            let span = match places.values.get(&key) {
                Some((value, items)) => item.and_then(|item| items.get(item)).unwrap_or(value),
                None if places.reported.contains(&key) => continue,
                None => &places.header,
            };
            self.faults.push((span.clone(), message));
        }
    }
}

/// A value as the text that a flag would give.
fn items(key: Key, value: &Value<'_>) -> Result<(Vec<String>, Vec<Span>), (Span, String)> {
    let values: &[_] = match (value.get_ref(), key.shape()) {
        (DeValue::Array(array), Shape::List(_)) => array,
        _ => std::slice::from_ref(value),
    };
    let item = |value: &Value<'_>| {
        let text = match value.get_ref() {
            DeValue::String(text) => text.to_string(),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| number.to_string(), |number| number.to_string()),
            DeValue::Float(number) => number.as_str().to_owned(),
            DeValue::Boolean(on) => on.to_string(),
            other => return Err((value.span(), format!("`{key}` takes no {}", other.type_str()))),
        };
        Ok((text, value.span()))
    };
    values.iter().map(item).collect()
}

/// Draws each fault under its line. A line with bad syntax gets that one fault and no other.
fn report(
    text: &str,
    label: &str,
    syntax: &[toml::de::Error],
    others: Vec<(Span, String)>,
) -> Invalid {
    let starts: Vec<_> = [0].into_iter().chain(text.match_indices('\n').map(|m| m.0 + 1)).collect();
    let line_of = |span: &Span| starts.partition_point(|start| *start <= span.start) - 1;
    let mut broken = foldhash::HashSet::default();
    let mut faults: Vec<_> = syntax
        .iter()
        .map(|error| (error.span().unwrap_or(0..0), error.message().to_owned()))
        .filter(|(span, _)| broken.insert(line_of(span)))
        .collect();
    faults.extend(others.into_iter().filter(|(span, _)| !broken.contains(&line_of(span))));
    faults.sort_by_key(|(span, _)| span.start);

    let draw = |(span, message): &(Span, String)| {
        let number = line_of(span);
        let start = starts[number];
        let line = text[start..].lines().next().unwrap_or_default();
        let within = |at: usize| line.floor_char_boundary(at.saturating_sub(start));
        let snippet = Snippet::source(line)
            .path(label)
            .line_start(number + 1)
            .annotation(AnnotationKind::Primary.span(within(span.start)..within(span.end)));
        // Of a table's many faults, the last is drawn and the others stand above it.
        let (above, title) = message.rsplit_once("\nerror: ").unwrap_or(("", message));
        let drawn = Renderer::plain().render(&[Level::ERROR.primary_title(title).element(snippet)]);
        match above {
            "" => drawn.trim_start_matches("error: ").to_owned(),
            _ => format!("{above}\n{drawn}"),
        }
    };
    // Drawing is slow, and a fault that is only counted needs none.
    let drawn = faults.iter().take(Invalid::MOST).map(draw);
    Invalid::listing(drawn.chain(faults.iter().skip(Invalid::MOST).map(|_| String::new())))
}
