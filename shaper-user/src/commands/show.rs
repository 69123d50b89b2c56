use std::{
    collections::HashSet,
    fs,
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use serde_json::json;

use super::change::{self, counted};
use crate::{
    files::Replacement,
    kernel::{InForce, Session},
    rules::{self, Origin, Rule, Table, Word},
    views,
};

/// A longer table would scroll the rules off a terminal.
const ROWS_ON_A_TERMINAL: usize = 50;
const HEADING: &str = "# Written by `shaper show --output`, which may replace it.\n\n";

/// Print the rules in force, as a file that `apply` finds unchanged
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo shaper show
  sudo shaper show --output saved")]
pub struct Args {
    /// Only this interface
    #[arg(short, long, value_name = "IF")]
    iface: Option<String>,
    /// Print one JSON document
    #[arg(long, conflicts_with = "output")]
    json: bool,
    /// Write shaper.toml, and a CSV file for each table, into this folder
    #[arg(short, long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    output: Option<PathBuf>,
}

type Found = [(String, InForce)];

pub fn run(args: Args) -> Result<()> {
    let mut session = Session::open()?;
    let mut found = Vec::new();
    for link in change::links(&mut session, args.iface.as_deref())? {
        let in_force = session.in_force(&link)?.filter(|now| !now.limits.rules.is_empty());
        found.extend(in_force.map(|now| (link.name, now)));
    }
    drop(session);

    let out = &mut io::stdout().lock();
    if args.json {
        return Ok(views::json(&document(&found), out)?);
    } else if let Some(folder) = &args.output {
        for path in save(&found, folder)? {
            writeln!(out, "wrote {path:?}")?;
        }
        return Ok(());
    } else if found.is_empty() {
        return Ok(writeln!(out, "# No rules are in force.")?);
    }
    let terminal = out.is_terminal();
    let inline = |_: &str, _: &Rule, table: &Table| match table.subscribers.len() {
        rows if terminal && rows > ROWS_ON_A_TERMINAL => {
            format!("({}, which a redirection or --output gives)", counted(rows, "subscriber"))
        }
        _ => table.to_csv(),
    };
    Ok(out.write_all(file(&found, inline).as_bytes())?)
}

fn file(found: &Found, mut table: impl FnMut(&str, &Rule, &Table) -> String) -> String {
    let section = |(interface, now): &(String, InForce)| {
        let mut text = String::new();
        if let Some(left) = now.trial_left {
            let left = left.as_secs_f64().ceil();
            text += &format!("# On trial: the earlier rules come back in {left} s.\n");
        }
        if !now.whole {
            text += "# Not all in force: a program or queue was removed. Applying this mends it.\n";
        }
        text + &rules::as_toml(interface, &now.limits, |rule, rows| table(interface, rule, rows))
    };
    found.iter().map(section).collect::<Vec<_>>().join("\n")
}

fn document(found: &Found) -> serde_json::Value {
    let rule = |rule: &Rule| {
        let mut keys = rules::as_json(rule);
        keys["origin"] = json!(if rule.origin == Origin::File { "file" } else { "command" });
        keys
    };
    let interface = |(name, now): &(String, InForce)| {
        json!({
            "name": name,
            "max-flows": now.limits.max_flows,
            "hook": now.limits.hook.word(),
            "trial_seconds_left": now.trial_left.map(|left| left.as_secs_f64()),
            "rules": now.limits.rules.iter().map(rule).collect::<Vec<_>>(),
        })
    };
    json!({"interfaces": found.iter().map(interface).collect::<Vec<_>>()})
}

/// Writes every file in full before any takes the place of an old one.
fn save(found: &Found, folder: &Path) -> Result<Vec<PathBuf>> {
    if found.is_empty() {
        bail!("no rules are in force, so nothing was written");
    }
    let (mut files, mut taken) = (Vec::new(), HashSet::new());
    let text = file(found, |interface, rule, table| {
        let safe = |c: char| if c.is_alphanumeric() || c == '-' { c } else { '_' };
        let stem: String = format!("{interface}-{}", rule.name).chars().map(safe).collect();
        let mut name = format!("{stem}.csv");
        if !taken.insert(stem.clone()) {
            name = format!("{stem}.{}.csv", files.len());
        }
        files.push((folder.join(&name), table.to_csv()));
        name
    });
    let path = folder.join("shaper.toml");
    if fs::read(&path).is_ok_and(|old| !old.starts_with(HEADING.as_bytes())) {
        bail!(
            "{path:?} was not written by `show`, and may hold more than is in force; choose another folder"
        );
    }
    files.push((path, HEADING.to_owned() + &text));

    fs::create_dir_all(folder).with_context(|| format!("cannot make {folder:?}"))?;
    let write = |(path, text): &(PathBuf, String)| {
        let mut file = Replacement::begin(path)?;
        file.write_all(text.as_bytes()).with_context(|| format!("cannot write {path:?}"))?;
        Ok(file)
    };
    let written = files.iter().map(write).collect::<Result<Vec<_>>>()?;
    written.into_iter().try_for_each(Replacement::finish)?;
    Ok(files.into_iter().map(|(path, _)| path).collect())
}
