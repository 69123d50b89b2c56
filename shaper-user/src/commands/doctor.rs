use std::{
    fs,
    io::{self, Write},
    time::Duration,
};

use anyhow::{Result, ensure};
use aya::programs::{SchedClassifier, TcAttachType, loaded_programs};

use crate::{
    kernel::{self, Rig, RigClock, RigHook},
    net::{self, Link, Needs, Net, Queue, XdpSupport},
    rules::parse_limits,
    views::text::escaped,
};

/// Say what this kernel, driver and user can do, and how to mend what is missing
///
/// With privilege it loads the programs and tries the queues, in a network namespace of its own. It
/// changes no interface. It fails if shaper cannot work here, or if rules are not in force.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sudo shaper doctor --iface eth0")]
pub struct Args {
    /// Also look at this interface and its driver
    #[arg(short, long, value_name = "IF")]
    iface: Option<String>,
}

const QUEUE: Option<Queue> = Some(Queue { packets: 0, longest_wait: Duration::ZERO });
const INGRESS: Needs =
    Needs { tc_ingress: true, tc_egress: false, ingress_queue: None, egress_queue: None };
const EGRESS: Needs = Needs { tc_ingress: false, tc_egress: true, ..INGRESS };

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    Ok,
    /// Something that only some rules need, or that is worth knowing.
    Note,
    Fail,
}

#[derive(Default)]
struct Report(Vec<(Level, &'static str, String)>);

impl Report {
    fn add(&mut self, level: Level, subject: &'static str, text: impl Into<String>) {
        self.0.push((level, subject, text.into()));
    }

    /// Reports an attempt: as `success`, or at `level` with its error.
    fn tried<T>(
        &mut self,
        level: Level,
        subject: &'static str,
        attempt: Result<T>,
        success: &str,
    ) -> Option<T> {
        match &attempt {
            Ok(_) => self.add(Level::Ok, subject, success),
            Err(error) => self.add(level, subject, format!("{error:#}")),
        }
        attempt.ok()
    }
}

pub fn run(args: Args) -> Result<()> {
    let mut net = Net::open()?;
    let link = args.iface.as_deref().map(|name| net.link(name)).transpose()?;
    let mut report = Report::default();

    kernel_version(&mut report);
    if kernel::is_privileged() {
        report.add(Level::Ok, "privilege", "this user can change rules");
        features(&mut report, &mut net)?;
    } else {
        let text = "this user can read only totals; changes and the other checks need sudo";
        report.add(Level::Note, "privilege", text);
    }
    if let Some(link) = &link {
        device(&mut report, link);
        xdp(&mut report, link);
        tc(&mut report, &mut net, link)?;
    }
    rules(&mut report, link.as_ref());

    let mut out = io::stdout().lock();
    for (level, subject, text) in &report.0 {
        let level = match level {
            Level::Ok => "ok",
            Level::Note => "note",
            Level::Fail => "FAIL",
        };
        writeln!(out, "{level:<6}{subject:<18}{}", escaped(text))?;
    }
    if link.is_none() {
        writeln!(out, "\n`shaper doctor --iface IF` also looks at an interface and its driver")?;
    }
    let failures = report.0.iter().filter(|(level, ..)| *level == Level::Fail).count();
    ensure!(failures == 0, "{failures} of {} checks failed", report.0.len());
    Ok(())
}

fn kernel_version(report: &mut Report) {
    let name = format!("Linux {}", rustix::system::uname().release().to_string_lossy());
    report.tried(Level::Fail, "kernel", kernel::check_version(), &name);
    // Only the first network namespace has this file.
    if fs::read_to_string("/proc/sys/net/core/bpf_jit_enable").is_ok_and(|on| on.trim() == "0") {
        let cure = "is off, which makes packets slow; `sysctl net.core.bpf_jit_enable=1`";
        report.add(Level::Note, "BPF compiler", cure);
    }
}

fn features(report: &mut Report, net: &mut Net) -> Result<()> {
    let limits = parse_limits("max-flows = 1024\n[[rule]]\nrate = '1mbit'")?;
    let load = |hook| Rig::load(&limits, hook, RigClock::Real);
    report.tried(Level::Fail, "XDP program", load(RigHook::Xdp), "loads");
    let attach = |rig: Rig| net.rehearse(&INGRESS, rig.program()).map(|()| rig);
    let attached = load(RigHook::TcIngress).and_then(attach);
    let Some(rig) = report.tried(Level::Fail, "tc program", attached, "loads and attaches") else {
        return Ok(());
    };
    for (subject, needs, success) in [
        ("delay on egress", Needs { egress_queue: QUEUE, ..EGRESS }, "the kernel has fq"),
        (
            "delay on ingress",
            Needs { ingress_queue: QUEUE, ..INGRESS },
            "it has ifb and mirred too",
        ),
    ] {
        let attempt = net.rehearse(&needs, rig.program());
        let cure = |error| anyhow::anyhow!("{error:#}; `drop` and `reject` work without it");
        report.tried(Level::Note, subject, attempt.map_err(cure), success);
    }
    Ok(())
}

fn device(report: &mut Report, link: &Link) {
    let Link { name, mtu, .. } = link;
    let driver = fs::read_link(format!("/sys/class/net/{name}/device/driver")).ok();
    let driver = driver.and_then(|path| Some(path.file_name()?.to_string_lossy().into_owned()));
    let kind = link.kind.clone().or(driver).map(|kind| format!("{kind}, ")).unwrap_or_default();
    let framing = if link.ethernet { "Ethernet" } else { "bare IP" };
    let state = if link.up { "up" } else { "down" };
    report.add(Level::Ok, "interface", format!("{name}: {kind}{framing}, MTU {mtu}, {state}"));
    if link.kind.as_deref() == Some("bridge") {
        let text = "a bridge sees only the host's own traffic; to limit what it forwards, attach \
                    to one of its ports";
        report.add(Level::Note, "bridge", text);
    }
}

fn xdp(report: &mut Report, link: &Link) {
    let support = net::xdp_support(link);
    let (level, text) = match support {
        _ if !link.ethernet => (Level::Note, "only for Ethernet; ingress rules will use tc"),
        Some(XdpSupport::None) => (Level::Note, "not offered; ingress rules will use tc"),
        Some(XdpSupport::SingleBuffer) => {
            (Level::Ok, "the driver has it, but not for jumbo frames")
        }
        Some(XdpSupport::MultiBuffer) => (Level::Ok, "the driver has it"),
        None => (Level::Note, "this kernel does not say; `attach` tries it, and falls back to tc"),
    };
    report.add(level, "native XDP", text);

    if let Some(id) = link.xdp {
        let program = loaded_programs().map_while(Result::ok).find(|program| program.id() == id);
        let (level, text) = match program.as_ref().and_then(|program| program.name_as_str()) {
            Some(name) if name.starts_with("shaper_") => {
                (Level::Ok, "holds shaper's program".into())
            }
            Some(name) => (
                Level::Note,
                format!(
                    "holds another tool's program, {name:?} (id {id}); ingress rules will use tc"
                ),
            ),
            None => (Level::Note, format!("holds program {id}; use sudo to see whose it is")),
        };
        report.add(level, "XDP slot", text);
    } else if link.kind.is_none() && link.ethernet && support != Some(XdpSupport::None) {
        let text = "many drivers reset the link for a moment when XDP is first attached and when \
                    it is removed; `--hook tc` avoids that";
        report.add(Level::Note, "link reset", text);
    }
}

fn tc(report: &mut Report, net: &mut Net, link: &Link) -> Result<()> {
    let free = "nothing is in the way";
    report.tried(Level::Note, "ingress filter", net.check(link, &INGRESS), free);
    if report.tried(Level::Note, "egress filter", net.check(link, &EGRESS), free).is_some() {
        let queued = Needs { egress_queue: QUEUE, ..EGRESS };
        report.tried(Level::Note, "egress queue", net.check(link, &queued), free);
    }
    for filter in net.filters_ahead(link)? {
        report.add(Level::Note, "other filters", filter);
    }
    for (side, hook) in [("ingress", TcAttachType::Ingress), ("egress", TcAttachType::Egress)] {
        // This needs privilege and Linux 6.6.
        let (_, programs) = SchedClassifier::query_tcx(&link.name, hook).unwrap_or_default();
        for program in programs {
            let name = program.name_as_str().unwrap_or_default();
            let text =
                format!("a packet that the {side} tcx program {name:?} accepts skips tc rules");
            report.add(Level::Note, "other filters", text);
        }
    }
    Ok(())
}

fn rules(report: &mut Report, link: Option<&Link>) {
    let mut snapshot = match kernel::snapshot(None) {
        Ok(snapshot) => snapshot,
        Err(error) => return report.add(Level::Fail, "rules", format!("{error:#}")),
    };
    let wanted = |name: &String| link.is_none_or(|link| link.name == *name);
    snapshot.interfaces.retain(|interface| wanted(&interface.name));
    snapshot.unreadable.retain(wanted);
    if snapshot.interfaces.is_empty() && snapshot.unreadable.is_empty() {
        report.add(Level::Ok, "rules", "none");
    }
    for name in snapshot.unreadable {
        report.add(Level::Note, "rules", format!("{name}: use sudo to read them"));
    }
    for interface in snapshot.interfaces {
        let (name, count) = (interface.name, interface.rules.len());
        if interface.problems.is_empty() {
            report.add(Level::Ok, "rules", format!("{name}: {count} installed"));
        }
        for problem in interface.problems {
            let text = format!("{name}: {problem}");
            report.add(Level::Fail, "rules", text);
        }
    }
}
