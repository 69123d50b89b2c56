//! Lays out the screen.

use ratatui::{
    prelude::*,
    widgets::{Block, Borders, HighlightSpacing, Paragraph, Row, Table, TableState, Wrap},
};
use unicode_width::UnicodeWidthStr;

use super::{
    chart::chart,
    history::Pace,
    model::{Model, Order, rows},
    scout::Scan,
};
use crate::{
    snapshot::{InterfaceStats, RateNow, RuleStats, Unit},
    views::{
        flows, table,
        text::{self, escaped},
    },
};

const SMALLEST: Size = Size::new(40, 12);

/// The widest that a rate prints, so that columns do not jump as rates change.
const RATE_WIDTH: usize = "1.23 Mbit/s".len();

pub(super) fn screen(frame: &mut Frame, model: &Model) {
    let area = frame.area();
    if area.width < SMALLEST.width || area.height < SMALLEST.height {
        return say(frame, area, "The window is too small. q quits.".into());
    }
    let notices = notices(model);
    let [top, notice_area, body, keys] = area.layout(&Layout::vertical([
        Constraint::Length(1),
        Constraint::Length((notices.len() as u16).min(area.height / 6)),
        Constraint::Fill(1),
        Constraint::Length(1),
    ]));
    frame.render_widget(Text::from_iter(notices).style(ink(model.colour, Color::Red)), notice_area);
    let Some(stats) = model.interface() else {
        frame.render_widget("shaper".bold(), top);
        frame.render_widget("q quit".dim(), keys);
        let nothing = model.snapshot.unreadable.is_empty().then_some(table::NOTHING_ATTACHED);
        return say(frame, body, format!("\n{}", nothing.unwrap_or_default()));
    };
    heading(frame, top, model, stats);
    frame.render_widget("q quit  ↑↓ rule  ←→ interface  s sort flows".dim(), keys);

    let details = model.rule().and_then(table::rule_details);
    let rule_rows = (stats.rules.len() as u16 + 3).min((body.height / 3).max(4));
    let flow_rows = match (&model.scan, model.target()) {
        (_, None) => Constraint::Length(0),
        (Some(Err(_)), _) => Constraint::Length(3),
        _ => Constraint::Fill(2),
    };
    let [chart_area, rule_area, detail_area, flow_area] = body.layout(&Layout::vertical([
        Constraint::Fill(3),
        Constraint::Length(rule_rows),
        Constraint::Length(details.is_some().into()),
        flow_rows,
    ]));
    let rule = model.rule();
    let limit = rule.filter(|rule| rule.enabled && rule.rate.is_some());
    let limit = limit.map(|rule| format!("limit {}", limit_and_key(rule)));
    chart(frame, chart_area, name(rule), limit, model.history(stats, rule), model.colour);
    rules(frame, rule_area, model, stats);
    frame.render_widget(format!("  {}", details.unwrap_or_default()).dim(), detail_area);
    top_flows(frame, flow_area, model);
}

pub(super) fn ink(colour: bool, hue: Color) -> Style {
    if colour { Style::new().fg(hue) } else { Style::new() }
}

pub(super) fn panel(title: String) -> Block<'static> {
    Block::new().borders(Borders::TOP).title(format!("{title} ").bold())
}

fn say(frame: &mut Frame, area: Rect, words: String) {
    frame.render_widget(Paragraph::new(words).wrap(Wrap { trim: true }), area);
}

fn notices(model: &Model) -> Vec<String> {
    let notice = model.notice.iter().map(|notice| escaped(notice).into());
    let warnings = model.interface().into_iter().flat_map(table::warnings);
    let unreadable = model.snapshot.unreadable.iter().map(|name| table::unreadable(name));
    notice.chain(warnings).chain(unreadable).collect()
}

fn heading(frame: &mut Frame, area: Rect, model: &Model, stats: &InterfaceStats) {
    frame.render_widget(
        Line::from(table::flow_table_use(stats).unwrap_or_default()).right_aligned(),
        area,
    );
    let mut line = Line::from(format!(" {} ", escaped(&stats.name)).bold().reversed());
    line.push_span(format!(" {} ", table::hook(stats)));
    if let (Some(position), count @ 2..) = (model.position(), model.snapshot.interfaces.len()) {
        line.push_span(format!(" interface {} of {count} ", position + 1));
    }
    frame.render_widget(line, area);
}

fn name(rule: Option<&RuleStats>) -> String {
    rule.map_or("(all traffic)".into(), |rule| escaped(&rule.name).into())
}

fn limit_and_key(rule: &RuleStats) -> String {
    match rule.per.as_deref() {
        Some("total") | None => table::limit(rule),
        Some(per) => format!("{}/{per}", table::limit(rule)),
    }
}

/// Offered, passed and the share lost.
fn rates(pace: Option<Pace>, unit: Unit) -> [String; 3] {
    let Some(pace) = pace else { return ["-"; 3].map(String::from) };
    let rate = |per_second| text::rate(RateNow { unit, per_second });
    [rate(pace.offered()), rate(pace.passed), text::share(pace.dropped, pace.offered())]
}

fn rules(frame: &mut Frame, area: Rect, model: &Model, stats: &InterfaceStats) {
    let rows = rows(stats).map(|rule| {
        let history = model.history(stats, rule);
        let losing = history.pace().is_some_and(|pace| pace.dropped > 0.0);
        let [way, limit, action] = rule.map_or_else(Default::default, |rule| {
            let way = match rule.direction.as_str() {
                "ingress" => "in",
                "egress" => "out",
                both => both,
            };
            let why = model.reason(stats, rule).filter(|_| losing);
            let why = why.map(|reason| format!(": {reason}")).unwrap_or_default();
            [way.into(), limit_and_key(rule), format!("{}{why}", table::action(rule))]
        });
        let [offered, passed, loss] = rates(history.pace(), history.last.unit);
        (vec![name(rule), way, limit, action, offered, passed, loss], losing)
    });
    let titles = ["RULE", "WAY", "LIMIT", "ACTION", "OFFERED", "PASSED", "LOSS"].map(String::from);
    let table = columns(titles.into(), rows.collect(), 4, area, model.colour)
        .block(panel("rules".into()))
        .row_highlight_style(Style::new().bold());
    frame.render_stateful_widget(table, area, &mut TableState::new().with_selected(model.row()));
}

fn top_flows(frame: &mut Frame, area: Rect, model: &Model) {
    let Some(target) = model.target() else { return };
    let order = match model.order {
        Order::Offered => "offered",
        Order::Passed => "passed",
        Order::Dropped => "dropped",
    };
    let of = target.rule.as_deref().map_or("all rules".into(), escaped);
    let mut block = panel(format!("top flows of {of}, by {order}"));
    if let Some(Ok(Scan { seconds: seconds @ 2.0.., .. })) = model.scan {
        block = block.title(Line::from(format!(" read every {seconds:.0}s ")).right_aligned());
    }
    let inner = block.inner(area);
    frame.render_widget(block, area);
    let scan = match &model.scan {
        None => return say(frame, inner, "reading...".into()),
        Some(Err(why)) => return say(frame, inner, escaped(why).into()),
        Some(Ok(scan)) if scan.flows.is_empty() => return say(frame, inner, "none yet".into()),
        Some(Ok(scan)) => scan,
    };
    let rows =
        model.ranked(scan).into_iter().take(inner.height.into()).map(|(flow, unit, pace)| {
            let mut cells = vec![flows::key(&flow.key)];
            cells.extend(target.rule.is_none().then(|| escaped(&flow.rule).into()));
            cells.extend(rates(pace, unit));
            (cells, pace.is_some_and(|pace| pace.dropped > 0.0))
        });
    let words: &[_] = if target.rule.is_none() { &["KEY", "RULE"] } else { &["KEY"] };
    let titles = words.iter().chain(&["OFFERED", "PASSED", "LOSS"]).map(|&title| title.into());
    frame.render_widget(
        columns(titles.collect(), rows.collect(), words.len(), area, model.colour),
        inner,
    );
}

/// A table of `words` columns, the first of which gives way when room is short, and then [`rates`].
/// Each row comes with whether it is losing packets.
fn columns(
    titles: Vec<String>,
    rows: Vec<(Vec<String>, bool)>,
    words: usize,
    area: Rect,
    colour: bool,
) -> Table<'static> {
    let widths: Vec<_> = (0..titles.len())
        .map(|column| {
            let cells = rows.iter().map(|(cells, _)| cells).chain([&titles]);
            let widest = cells.map(|cells| cells[column].width()).max().unwrap_or(0);
            match column.checked_sub(words) {
                None if column == 0 => Constraint::Max(widest.clamp(24, 100) as u16),
                None => Constraint::Length(widest.min(20) as u16),
                Some(0 | 1) => Constraint::Length(widest.max(RATE_WIDTH) as u16),
                Some(_) => Constraint::Length("99.9%".len() as u16),
            }
        })
        .collect();
    let row = |cells: Vec<String>, loss: Style| {
        let last = cells.len() - 1;
        Row::new(cells.into_iter().enumerate().map(|(column, cell)| match Line::from(cell) {
            line if column < words => line,
            line if column < last => line.right_aligned(),
            line => line.right_aligned().style(loss),
        }))
    };
    let alarm = |losing| ink(colour && losing, Color::Red);
    Table::new(rows.into_iter().map(|(cells, losing)| row(cells, alarm(losing))), widths)
        .header(row(titles, Style::new()).dim())
        .column_spacing(if area.width < 96 { 1 } else { 2 })
        .highlight_symbol("> ")
        .highlight_spacing(HighlightSpacing::Always)
}
