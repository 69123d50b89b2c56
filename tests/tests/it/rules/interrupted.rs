//! Kills each changing command just before each system call that leaves a mark.

use std::{collections::HashMap, fs};

use shaper_tests::shaper_binary;

use super::*;

const CALLS: &str = "bpf,sendto,sendmsg,mount,move_mount,mkdir,mkdirat,unlink,unlinkat,rmdir,\
                     rename,renameat,renameat2,chmod,fchmod,fchmodat,ftruncate,write,pwrite64";
/// Calls that only read, or that make what ends with the process. A kill before one of these
/// leaves what a kill before the next step does.
const HARMLESS: [&str; 9] = [
    "_GET",
    "LOOKUP",
    "BPF_MAP_CREATE",
    "BPF_BTF_LOAD",
    "BPF_PROG_LOAD",
    "BPF_MAP_FREEZE",
    "BPF_PROG_BIND_MAP",
    "BPF_LINK_CREATE",
    "BPF_TOKEN",
];

fn traced(host: &Host, command: &str, options: &[&str]) -> Result<Outcome> {
    let mut strace = host.command("strace");
    strace.args(["-o", "trace", "-e", &format!("trace={CALLS}")]).args(options);
    Outcome::of(strace.arg(shaper_binary()).args(command.split_whitespace()))
}

/// Each step of the last traced command: a system call, and which call of that name it was.
fn steps(host: &Host) -> Result<Vec<(String, usize)>> {
    let (trace, mut counts, mut steps) =
        (fs::read_to_string(host.dir().join("trace"))?, HashMap::new(), Vec::new());
    for (line, (call, _)) in trace.lines().filter_map(|line| Some((line, line.split_once('(')?))) {
        let count = counts.entry(call).and_modify(|count| *count += 1).or_insert(1);
        let netlink_request = line.contains("NLM_F_REQUEST") && !line.contains("NLM_F_DUMP");
        if netlink_request && !line.contains("RTM_GET")
            || !HARMLESS.iter().any(|word| line.contains(word))
        {
            steps.push((call.to_owned(), *count));
        }
    }
    Ok(steps)
}

/// The rules that `show` prints, and how many of three packets they let through.
fn state(pair: &Pair) -> Result<(String, u64)> {
    let shown = pair.server.shaper("show")?;
    let rules = shown.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>();
    Ok((rules.join("\n"), delivered(pair, 3)?))
}

/// All that a command could leave behind.
fn traces(host: &Host) -> Result<(usize, usize, String)> {
    let devices = host.run("ip -brief link")?.lines().count();
    let queues = host.run("tc qdisc show")?;
    let kinds: Vec<_> = queues.lines().filter_map(|line| line.split(' ').nth(1)).collect();
    let filters = host.run("tc filter show dev eth0 ingress")?
        + &host.run("tc filter show dev eth0 egress")?;
    let programs = programs(host)?.len();
    let filters = filters.matches("shaper").count();
    Ok((
        kept_files(host)?.len(),
        programs,
        format!("{devices} devices, {filters} filters, {kinds:?}"),
    ))
}

fn survives_every_kill(setup: &[&str], command: &str) -> Result<()> {
    let pair = Pair::new()?;
    let host = &pair.server;
    host.write("shut.toml", files::file(&["eth0/shut/0"]))?;
    // What shaper keeps for good, such as its lock, is made before anything is compared.
    host.shaper("attach -i eth0 --rate 0")?;
    host.shaper("detach -i eth0")?;
    let bare = traces(host)?;
    let prepare = || setup.iter().try_for_each(|command| host.shaper(command).map(drop));

    prepare()?;
    let old = state(&pair)?;
    traced(host, command, &[])?.success()?;
    let (steps, new, clean) = (steps(host)?, state(&pair)?, traces(host)?);
    assert!(steps.len() > 1, "{steps:?}");
    host.shaper("detach -i eth0")?;

    // The next command is the same one again, or else a detach.
    for (index, (call, count)) in steps.iter().enumerate() {
        prepare()?;
        let step = format!("`{command}` killed at {call} {count}");
        let killed =
            traced(host, command, &["-e", &format!("inject={call}:signal=KILL:when={count}")])?;
        assert_eq!(killed.code, None, "{step}: {killed:?}");
        let found = state(&pair)?;
        assert!(found == old || found == new, "{step} left {found:?}, not {old:?} or {new:?}");
        if index % 2 == 0 {
            // It may rightly fail, as a second `confirm` does.
            host.try_shaper(command)?;
            assert_eq!(
                (state(&pair)?, traces(host)?),
                (new.clone(), clean.clone()),
                "{step}, then repeated"
            );
        }
        host.shaper("detach --all")?;
        assert_eq!(traces(host)?, bare, "{step}, then detached");
    }
    Ok(())
}

const OPEN: &str = "attach -i eth0 --rate 1gbit --max-flows 1000";
const SHUT: &str = "attach -i eth0 --rate 0 --max-flows 1000";

#[test]
fn attach() -> Result<()> {
    survives_every_kill(&[], SHUT)
}

#[test]
fn attach_on_both_hooks() -> Result<()> {
    survives_every_kill(&[], &format!("{SHUT} --direction both"))
}

#[test]
fn set() -> Result<()> {
    survives_every_kill(&[OPEN], "set -i eth0 --rate 0")
}

#[test]
fn set_to_another_hook() -> Result<()> {
    survives_every_kill(&[SHUT], "set -i eth0 --rate 1gbit --hook tc")
}

#[test]
fn apply() -> Result<()> {
    survives_every_kill(&[OPEN], "apply shut.toml --prune")
}

#[test]
fn disable() -> Result<()> {
    survives_every_kill(&[SHUT], "disable -i eth0")
}

#[test]
fn confirm() -> Result<()> {
    survives_every_kill(&[OPEN, "set -i eth0 --rate 0 --for 1h"], "confirm")
}

#[test]
fn detach() -> Result<()> {
    survives_every_kill(&[&format!("{SHUT} --direction both")], "detach -i eth0")
}
