//! Reads the totals, which needs no privilege.

use anyhow::Result;
use shaper_common::state::{Board, Counters};

use super::{
    gauges, host,
    live::Program,
    maps::{Map, name},
    record::Notice,
    run_dir,
};
use crate::{
    net::{Link, Net},
    snapshot::{InterfaceStats, Snapshot},
};

/// The totals of one interface or all, for any user.
pub fn snapshot(interface: Option<&str>) -> Result<Snapshot> {
    let mut net = Net::open()?;
    let links = match interface {
        Some(name) => vec![net.link(name)?],
        None => net.links()?,
    };
    let mut snapshot = Snapshot::default();
    for link in links {
        match settled(&mut net, &link)? {
            Look::Stats(stats) => snapshot.interfaces.push(*stats),
            Look::Unreadable => snapshot.unreadable.push(link.name),
            Look::Nothing => {}
        }
    }
    Ok(snapshot)
}

enum Look {
    Nothing,
    Unreadable,
    Stats(Box<InterfaceStats>),
}

/// No lock is held, so a look that finds something amiss may have met a change. It stands only
/// if the programs were the same after it.
fn settled(net: &mut Net, link: &Link) -> Result<Look> {
    let mut ids = net.attached(link)?;
    loop {
        let (look, complete) = look(net, link, &ids)?;
        if complete {
            return Ok(look);
        }
        if net.link_at(link.index)?.is_none() {
            return Ok(Look::Nothing);
        }
        let again = net.attached(link)?;
        if again == ids {
            return Ok(look);
        }
        ids = again;
    }
}

/// What a program has published.
struct Published {
    /// `None` if another version wrote it.
    notice: Option<Notice>,
    counters: Map,
    board: Map,
}

impl Published {
    fn open(map: impl Fn(&str) -> Result<Map>) -> Result<Self> {
        let notice = Notice::decode(&map(name::SUMMARY)?.value()?);
        Ok(Self { notice, counters: map(name::COUNTERS)?, board: map(name::BOARD)? })
    }
}

/// Returns too whether all was as it should be.
fn look(net: &mut Net, link: &Link, ids: &crate::net::Hooks<u32>) -> Result<(Look, bool)> {
    let (mut hidden, mut complete) = (false, true);
    let published = ids.try_map(|&id| {
        if let Ok(published) = Published::open(|name| Map::pinned(&run_dir::pin_path(id, name))) {
            return Ok(Some(published));
        }
        if !host::is_privileged() {
            (hidden, complete) = (true, false);
            return Ok(None);
        }
        let program = Program::open(id)?;
        complete &= program.is_some();
        let maps = program.filter(Program::is_shapers).map(|program| program.maps()).transpose()?;
        maps.map(|maps| Published::open(|name| maps.get(name))).transpose()
    })?;

    let number = |published: &Published| published.notice.as_ref().map(|notice| notice.number);
    let Some(newest) = published.iter().max_by_key(|published| number(published)) else {
        return Ok((if hidden { Look::Unreadable } else { Look::Nothing }, complete));
    };
    let name = link.name.clone();
    let Some(Notice { shape, summary, .. }) = &newest.notice else {
        let problems =
            vec!["another version of shaper attached the rules; run `shaper upgrade`".into()];
        return Ok((
            Look::Stats(Box::new(InterfaceStats { name, problems, ..InterfaceStats::default() })),
            complete,
        ));
    };
    let counters = newest.counters.value::<Counters>()?;
    let (board, id) = (newest.board.value::<Board>()?, newest.counters.id()?);
    let counted =
        summary.stats(&counters, &board[0], host::now(), |mark| gauges::last_reading(id, mark));
    if counted.rules.is_empty() && counted.trial_seconds_left.is_none() {
        return Ok((Look::Nothing, complete));
    }

    let current =
        published.filter_map(|published| (number(published) == number(newest)).then_some(()));
    let mut problems: Vec<_> = shape.missing(&current).collect();
    if current.iter().count() < published.iter().count() {
        problems.push(
            "a program of earlier rules is still attached; `shaper upgrade` removes it".into(),
        );
    }
    let health = net.queue_health(link, &shape.needs)?;
    problems.extend(health.problems);
    complete &= problems.is_empty();
    let stats = InterfaceStats {
        name,
        hook: shape.hook(),
        queue_dropped: health.dropped,
        problems,
        ..counted
    };
    Ok((Look::Stats(Box::new(stats)), complete))
}
