//! Runs every command and checks every file that the manual shows.
//!
//! Each `##` section gets a fresh host with `eth0`, `eth1` and `vnet0`. A `toml` block is saved as
//! `shaper.toml`, unless its fence gives a name, as in "```csv plans.csv". A command must succeed,
//! or else fail and be followed by a line that starts with "error". A block of `text` or `rust` is not run.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use shaper_tests::{
    Host, Outcome, Pair, built,
    capture::{ETHERNET, Pcap},
    checkout,
    daemon::Daemon,
    packet, shaper_binary,
};

use crate::install::unit_settings;

/// These work on the private host and nothing else. Another program needs a thought before it is
/// run as root on a developer's machine.
const HARMLESS: &[&str] =
    &["shaper", "ip", "tc", "ethtool", "bpftool", "curl", "cat", "echo", "install", "source"];

struct Block {
    language: String,
    name: Option<String>,
    text: String,
}

struct Section {
    title: String,
    blocks: Vec<Block>,
}

fn pages() -> Result<Vec<PathBuf>> {
    let docs = fs::read_dir(checkout().join("docs"))?.flatten().map(|entry| entry.path());
    let docs = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    Ok(docs.chain([checkout().join("README.md")]).collect())
}

fn sections(page: &Path) -> Result<Vec<Section>> {
    let text = fs::read_to_string(page)?;
    let (mut sections, mut lines) = (Vec::new(), text.lines());
    while let Some(line) = lines.next() {
        if line.starts_with("## ") || sections.is_empty() {
            sections.push(Section { title: format!("{}: {line}", page.display()), blocks: vec![] });
        } else if let Some(fence) = line.trim_start().strip_prefix("```") {
            let mut words = fence.split_whitespace().map(String::from);
            let body = lines.by_ref().take_while(|line| line.trim() != "```");
            let text = body.flat_map(|line| [line, "\n"]).collect();
            let block =
                Block { language: words.next().unwrap_or_default(), name: words.next(), text };
            sections.last_mut().context("no section")?.blocks.push(block);
        }
    }
    sections.retain(|section| !section.blocks.is_empty());
    Ok(sections)
}

/// Someone who types in one section.
struct Reader {
    host: Host,
    _peer: Host,
    daemon: Option<Daemon>,
}

impl Reader {
    fn new() -> Result<Self> {
        let Pair { client, server: host } = Pair::new()?;
        host.run("ip link add eth1 up type veth peer name peer1")?;
        host.run("ip tuntap add vnet0 mode tap")?;
        for folder in ["target/release", "etc/shaper", "usr/local/bin"] {
            fs::create_dir_all(host.dir().join(folder))?;
        }
        symlink(shaper_binary(), host.dir().join("target/release/shaper"))?;
        host.write("etc/shaper/shaper.toml", fs::read(checkout().join("packaging/shaper.toml"))?)?;
        Ok(Self { host, _peer: client, daemon: None })
    }

    fn follow(&mut self, block: &Block) -> Result<()> {
        let text = &block.text;
        let save = |default: &'static str| {
            let name = block.name.as_deref().unwrap_or(default);
            self.host.write(name, text).map(|_| name)
        };
        match block.language.as_str() {
            "toml" => self.host.shaper(&format!("check {}", save("shaper.toml")?)).map(drop),
            "yaml" => self.host.run(&format!("promtool check config {}", save("p.yml")?)).map(drop),
            "json" => Ok(serde_json::Deserializer::from_str(text)
                .into_iter::<serde_json::Value>()
                .try_for_each(|value| value.map(drop))?),
            "console" | "sh" => self.type_in(&text.replace("\\\n", ""), block.language == "sh"),
            "text" | "mermaid" | "csv" | "rust" => save("unnamed").map(drop),
            other => bail!("no way to check a block of {other:?}"),
        }
    }

    fn type_in(&mut self, text: &str, all_commands: bool) -> Result<()> {
        let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty()).peekable();
        while let Some(line) = lines.next() {
            if let Some(command) = line.strip_prefix("$ ").or(all_commands.then_some(line)) {
                let fails = lines.peek().is_some_and(|next| next.starts_with("error"));
                self.run(command, fails).context(command.to_owned())?;
            }
        }
        Ok(())
    }

    fn run(&mut self, line: &str, fails: bool) -> Result<()> {
        let line = line.split(" #").next().unwrap_or(line).replace("sudo ", "");
        let line = line.replace(" /etc/", " etc/").replace(" /usr/local/", " usr/local/");
        let words: Vec<_> = line.split_whitespace().skip_while(|word| word.contains('=')).collect();
        for capture in words.iter().filter(|word| word.contains(".pcap")) {
            self.host.write(capture, capture_file())?;
        }
        let path = format!("{}/target/release:{}", self.host.dir().display(), env::var("PATH")?);
        let mut shell = self.host.command("bash");
        shell.env("PATH", path).env("no_proxy", "*").args(["-o", "pipefail", "-c"]);
        match words[..] {
            // These would run this very test. Their other tests are the package's and CI itself.
            ["cargo", "xtask", ref task @ ..] => {
                let task = task.iter().take_while(|word| !["--", ">", "|"].contains(word));
                Outcome::of(self.host.command(built("xtask")).args(task).arg("--help"))?
                    .success()?;
            }
            ["cargo", "build", "--release"] | ["cargo", "install" | "fuzz", ..] => {}
            ["systemctl", ref action @ .., "shaper"] => self.systemctl(action)?,
            ["shaper", "serve", ..] if !fails => {
                self.daemon = None;
                shell.arg(format!("exec env {}", line.trim_end_matches(['&', ' '])));
                self.daemon = Some(Daemon::start(&self.host, shell)?);
            }
            ["shaper", command, ..] if command == "events" || words.contains(&"--interval") => {
                let outcome = Outcome::of(shell.arg(format!("timeout 1 env {line}")))?;
                ensure!(matches!(outcome.code, Some(0 | 124)), "{outcome:?}");
            }
            [program, ..] if HARMLESS.contains(&program) => {
                let outcome = Outcome::of(shell.arg(&line))?;
                ensure!((outcome.code != Some(0)) == fails, "{outcome:?}");
            }
            _ => bail!("no way to run this safely"),
        }
        Ok(())
    }

    /// Does what the unit says.
    fn systemctl(&mut self, action: &[&str]) -> Result<()> {
        let mut run_first = |key| {
            let line = unit_settings("shaper.service", key)?.remove(0);
            self.run(line.trim_start_matches("/usr/bin/"), false)
        };
        match action {
            ["enable", "--now"] => run_first("ExecStart"),
            ["reload"] => {
                run_first("ExecReload")?;
                self.daemon.as_mut().context("the unit is not running")?.reload()
            }
            ["stop"] => self.daemon.take().map(drop).context("the unit is not running"),
            _ => bail!("no way to run this safely"),
        }
    }
}

fn capture_file() -> Vec<u8> {
    let (mut pcap, frame) = (Pcap::new(ETHERNET), packet::udp("10.0.0.1:5", "10.0.0.2:443", 100));
    (0..10).for_each(|second| pcap.add(Duration::from_secs(second), &frame, frame.len()));
    pcap.0
}

/// Follows the sections that queue packets, or those that do not.
fn follow_the_manual(queueing: bool) -> Result<()> {
    let (mut followed, mut failures) = (0, Vec::new());
    for page in pages()? {
        for Section { title, blocks } in sections(&page)? {
            let queues = |block: &Block| {
                ["--over delay", "\"delay\""].iter().any(|d| block.text.contains(d))
            };
            if blocks.iter().any(queues) == queueing {
                let mut reader = Reader::new()?;
                let failure = blocks.iter().try_for_each(|block| reader.follow(block)).err();
                failures.extend(failure.map(|error| format!("{title}: {error:#}")));
                followed += 1;
            }
        }
    }
    assert!(followed > 0 && failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

#[test]
fn every_example_works() -> Result<()> {
    follow_the_manual(false)
}

#[test]
#[ignore = "needs fq"]
fn every_example_that_queues_works() -> Result<()> {
    follow_the_manual(true)
}

#[test]
fn every_link_leads_somewhere() -> Result<()> {
    let slug = |heading: &str| -> String {
        let kept = heading.chars().filter(|&c| c.is_alphanumeric() || " -_".contains(c));
        kept.collect::<String>().trim().to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for page in pages()? {
        let text = fs::read_to_string(&page)?;
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let there = fs::read_to_string(&target).unwrap_or_default();
            let mut headings = there.lines().filter(|line| line.starts_with('#')).map(slug);
            if !target.exists() || !anchor.is_empty() && !headings.any(|name| name == anchor) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    Ok(())
}
