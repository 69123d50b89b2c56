//! The ifb device on which an interface's incoming packets wait: only a sender has a queue.

use std::path::Path;

use anyhow::{Context, Result, bail};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use netlink_packet_route::{
    RouteNetlinkMessage,
    link::{
        AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoKind, LinkAttribute, LinkFlags, LinkInfo,
    },
};

use super::{
    Found, Link, Net, Queue, QueueHealth, Undo,
    filter::{Role, Side},
    link,
    socket::{Refusal, Request},
};

const PREFIX: &str = "shaper";

/// Named after the index of its interface, which outlasts a renaming.
fn name(owner: u32) -> String {
    let digits = owner.to_string();
    let room = libc::IFNAMSIZ - 1 - digits.len();
    format!("{PREFIX:.room$}{digits}")
}

/// The index of the interface that `link` queues for, if it is one of shaper's ifb devices.
pub fn owner(link: &Link) -> Option<u32> {
    let owner = link.name.trim_start_matches(char::is_alphabetic).parse().ok()?;
    (link.kind.as_deref() == Some("ifb") && link.name == name(owner)).then_some(owner)
}

pub fn delete(ifb: &Link) -> Request {
    Request(RouteNetlinkMessage::DelLink(link::message(ifb.index, Vec::new())), 0)
}

impl Net {
    /// Removes the ifb devices of interfaces that are gone.
    pub fn sweep(&mut self) -> Result<()> {
        for ifb in self.find_ifbs()? {
            if let Some(owner) = owner(&ifb)
                && self.find_by_index(owner)?.is_none()
            {
                self.change(&[delete(&ifb)])
                    .with_context(|| format!("cannot remove {}", ifb.name))?;
            }
        }
        Ok(())
    }

    pub(super) fn ifb_of(&mut self, link: &Link) -> Result<Option<Link>> {
        Ok(self.find_by_name(&name(link.index))?.filter(|ifb| owner(ifb) == Some(link.index)))
    }

    /// Makes the device, or completes one that a killed command left.
    pub(super) fn add_ifb(&mut self, link: &Link, queue: Queue, undo: &mut Undo) -> Result<Link> {
        let ifb = match self.ifb_of(link)? {
            Some(ifb) => ifb,
            None => {
                let ifb = self.without_spare_ifbs(|net| net.create_ifb(link))?;
                undo.push(vec![delete(&ifb)]);
                ifb
            }
        };
        super::fq::check(&ifb, &self.qdiscs(ifb.index)?)?;
        self.add_fq(&ifb, queue, &mut Found::default(), undo)?;
        self.add_clsact(&ifb, undo)?;
        if !ifb.up {
            self.start_ifb(&ifb, link)?;
        }
        Ok(ifb)
    }

    /// Runs `work`, which may load the ifb module. Unless it is configured not to, that module makes
    /// `ifb0` and `ifb1` as it loads, and nobody has asked for those.
    pub(super) fn without_spare_ifbs<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut absent = Vec::new();
        for name in ["ifb0", "ifb1"] {
            if !Path::new("/sys/module/ifb").exists() && self.find_by_name(name)?.is_none() {
                absent.push(name);
            }
        }
        let outcome = work(self);
        for name in absent {
            if let Some(spare) = self.find_by_name(name)?.filter(|spare| !spare.up) {
                self.change(&[delete(&spare)])?;
            }
        }
        outcome
    }

    fn create_ifb(&mut self, link: &Link) -> Result<Link> {
        let name = name(link.index);
        let attributes = vec![
            LinkAttribute::IfName(name.clone()),
            LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Ifb)]),
        ];
        let create = RouteNetlinkMessage::NewLink(link::message(0, attributes));
        if let Err(error) = self.change(&[Request(create, NLM_F_CREATE | NLM_F_EXCL)]) {
            match Refusal::errno_of(&error) {
                Some(libc::EOPNOTSUPP) => bail!(
                    "this kernel has no ifb device (CONFIG_IFB), which `delay` needs on ingress"
                ),
                Some(libc::EEXIST) => bail!(
                    "the ingress queue of {} needs the name {name}; rename the interface that has it",
                    link.name
                ),
                _ => return Err(error.context(format!("cannot make the ifb device {name}"))),
            }
        }
        self.ifb_of(link)?.with_context(|| format!("{name} vanished as soon as it was made"))
    }

    fn start_ifb(&mut self, ifb: &Link, owner: &Link) -> Result<()> {
        let no_address = vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)];
        let quiet = vec![LinkAttribute::AfSpecUnspec(vec![AfSpecUnspec::Inet6(no_address)])];
        // A kernel without IPv6 refuses this, and gives the device no address anyway.
        let quiet = Request(RouteNetlinkMessage::SetLink(link::message(ifb.index, quiet)), 0);
        self.socket.send_together(&[quiet])?;

        let alias = format!("shaper: ingress queue of {}", owner.name);
        let mut up = link::message(ifb.index, vec![LinkAttribute::IfAlias(alias)]);
        up.header.flags = LinkFlags::Up;
        up.header.change_mask = LinkFlags::Up;
        self.change(&[Request(RouteNetlinkMessage::SetLink(up), 0)])
            .with_context(|| format!("cannot bring {} up", ifb.name))
    }

    pub(super) fn ifb_health(
        &mut self,
        link: &Link,
        queue: Queue,
        health: &mut QueueHealth,
    ) -> Result<()> {
        let fault = match self.ifb_of(link)? {
            None => "has been removed, so packets that should wait are dropped",
            Some(ifb) if !ifb.up => "is down, so packets that should wait are dropped",
            Some(ifb) if self.filters(ifb.index, Side::Egress)?.own(Role::Limit).is_none() => {
                "has lost its filter, so packets may arrive without their delay"
            }
            Some(ifb) => return self.fq_health(&ifb, queue, health),
        };
        let (ifb, name) = (name(link.index), &link.name);
        health.problems.push(format!("{ifb}, the ingress queue of {name}, {fault}"));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn device(name: &str, kind: &str) -> Link {
        Link { name: name.into(), kind: Some(kind.into()), ..Link::default() }
    }

    #[test]
    fn every_index_has_a_name_that_fits_and_leads_back_to_it() {
        for index in [1, 42, 999_999_999, 1_000_000_000, i32::MAX.cast_unsigned()] {
            assert!(name(index).len() < libc::IFNAMSIZ);
            assert_eq!(owner(&device(&name(index), "ifb")), Some(index));
        }
    }

    #[test]
    fn other_devices_are_not_claimed() {
        for (name, kind) in [("ifb0", "ifb"), ("shaper07", "ifb"), ("shaper7", "veth")] {
            assert_eq!(owner(&device(name, kind)), None);
        }
    }
}
