//! Which hooks and queues an interface's rules need.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::{
    net::{Hooks, Link, Needs},
    plan::{Way, queue_for},
    refuse,
    rules::{HookChoice, Limits, Over, Rule, quoted},
    snapshot::Hook,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub xdp: bool,
    pub needs: Needs,
    /// Why the driver refused XDP. It is not asked again while there are rules.
    pub driver_refusal: Option<String>,
}

impl Shape {
    /// The shape for `all` the limits, of which the first chooses the hook, and why `auto` did
    /// not take XDP. `obstacle` is what keeps any rules from XDP on this interface.
    pub fn choose(
        link: &Link,
        all: &[&Limits],
        obstacle: Option<String>,
    ) -> Result<(Self, Option<String>)> {
        let rules = |way: Way| {
            all.iter().flat_map(|limits| &limits.rules).filter(move |rule| way.has(rule))
        };
        let queue = |way| queue_for(rules(way).filter_map(|rule| rule.limit.as_ref()));
        let (ingress, choice) = (rules(Way::Ingress).next().is_some(), all[0].hook);

        let unfit = rules(Way::Ingress).find_map(|rule| unfit_for_xdp(rule, link));
        let obstacle =
            obstacle.or_else(|| (!link.ethernet).then(|| format!("{} is not Ethernet", link.name)));
        match (&unfit, &obstacle) {
            _ if choice != HookChoice::Xdp || !ingress => {}
            (Some(why), _) => {
                refuse!("XDP cannot be used: {why}; use `--hook auto` or `--hook tc`")
            }
            (_, Some(why)) => bail!("XDP cannot be used: {why}; use `--hook auto` or `--hook tc`"),
            (None, None) => {}
        }
        let why = unfit.or(obstacle).filter(|_| ingress && choice == HookChoice::Auto);
        let xdp = ingress && choice != HookChoice::Tc && why.is_none();
        let needs = Needs {
            tc_ingress: ingress && !xdp,
            tc_egress: rules(Way::Egress).next().is_some(),
            ingress_queue: queue(Way::Ingress),
            egress_queue: queue(Way::Egress),
        };
        Ok((Self { xdp, needs, driver_refusal: None }, why))
    }

    pub fn hook(&self) -> Hook {
        if self.xdp { Hook::Xdp } else { Hook::Tc }
    }

    /// What is missing of the programs that it needs, a sentence each. `present` are the programs
    /// of its own generation.
    pub fn missing<T>(&self, present: &Hooks<T>) -> impl Iterator<Item = String> {
        let places = [
            (
                self.xdp && present.xdp.is_none(),
                "the XDP program is gone, so ingress is not limited",
            ),
            (
                self.needs.tc_ingress && present.ingress.is_none(),
                "the tc filter is gone, so ingress is not limited",
            ),
            (
                self.needs.tc_egress && present.egress.is_none(),
                "the tc filter is gone, so egress is not limited",
            ),
            (
                self.needs.ingress_queue.is_some() && present.redirect.is_none(),
                "the tc filter that queues is gone, so ingress is not delayed",
            ),
        ];
        places
            .into_iter()
            .filter(|place| place.0)
            .map(|place| format!("{}; `shaper upgrade` puts it back", place.1))
    }
}

fn unfit_for_xdp(rule: &Rule, link: &Link) -> Option<String> {
    let over = rule.limit.as_ref().filter(|limit| !limit.observe).map(|limit| limit.over);
    let why = match over {
        Some(Over::Delay { .. }) => "queues packets, which XDP cannot",
        Some(Over::Reject) if link.kind.as_deref() == Some("veth") => {
            "answers senders, and veth may lose what XDP sends"
        }
        Some(Over::Reject) if link.kind.as_deref() == Some("bond") => {
            "answers senders, and a bond's ports may lose what XDP sends"
        }
        _ if !rule.matches.vlan.is_any() => {
            "matches a VLAN, and a NIC may take the tag off before XDP"
        }
        _ => return None,
    };
    Some(format!("rule {} {why}", quoted(&rule.name)))
}
