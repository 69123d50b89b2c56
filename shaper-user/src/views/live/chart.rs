//! Offered against passed over time, with the limit drawn in.

use ratatui::{
    prelude::*,
    symbols::Marker,
    widgets::{Axis, Chart, Dataset, GraphType},
};

use super::{
    draw::{ink, panel},
    history::{History, Point, SPAN},
};
use crate::{
    snapshot::{RateNow, Unit},
    views::text,
};

/// `limit` names the limit's line, if there is one.
pub(super) fn chart(
    frame: &mut Frame,
    area: Rect,
    title: String,
    limit: Option<String>,
    history: &History,
    colour: bool,
) {
    let (points, unit) = (&history.points, history.last.unit);
    let age = |point: &Point| (history.last.at - point.at).as_secs_f64();
    let line = |value: fn(&Point) -> Option<f64>| -> Vec<(f64, f64)> {
        points.iter().filter_map(|point| Some((-age(point), value(point)?))).collect()
    };
    // The window grows in steps, so that the first seconds already fill a good part of it.
    let step = points.front().map_or(1.0, age) / points.len().saturating_sub(1).max(1) as f64;
    let readings = points.len().saturating_sub(1).max(1).next_multiple_of(SPAN / 4);
    let span = if step > 0.0 { step * readings as f64 } else { readings as f64 };

    let offered = line(|point| Some(point.pace.offered()));
    let passed = line(|point| Some(point.pace.passed));
    let mut limits = line(|point| point.limit);
    if let Some(first) = limits.first().map(|&(_, limit)| limit).or(history.last.limit) {
        limits.insert(0, (-span, first));
        limits.extend(history.last.limit.map(|limit| (0.0, limit)));
    }
    let top = ceiling(offered.iter().chain(&limits).map(|&(_, y)| y).fold(0.0, f64::max), unit);

    // Without colour the lines differ by their marks.
    let offered_mark = if colour { (Marker::Braille, '⠒') } else { (Marker::Dot, '•') };
    let series = [
        (limit, &limits, (Marker::Custom('-'), '-'), Color::Red),
        (Some("offered".into()), &offered, offered_mark, Color::Yellow),
        (Some("passed".into()), &passed, (Marker::Braille, '⠒'), Color::Green),
    ];
    let (mut legend, mut datasets) = (Line::default(), Vec::new());
    for (name, data, (marker, sign), hue) in series {
        let Some(name) = name else { continue };
        let style = ink(colour, hue);
        legend.push_span(Span::styled(format!(" {sign}{sign} {name} "), style));
        datasets.push(
            Dataset::default().data(data).graph_type(GraphType::Line).marker(marker).style(style),
        );
    }
    let rates = [0.0, top / 2.0, top].map(|per_second| text::rate(RateNow { unit, per_second }));
    let times = [format!("-{}", text::seconds(span)), "now".into()];
    let chart = Chart::new(datasets)
        .block(panel(title).title(legend.right_aligned()))
        .x_axis(
            Axis::default().bounds([-span, 0.0]).labels(times).labels_alignment(Alignment::Right),
        )
        .y_axis(
            Axis::default().bounds([0.0, top]).labels(rates).labels_alignment(Alignment::Right),
        );
    frame.render_widget(chart, area);
}

/// A top for the axis that is a round number as it is printed.
fn ceiling(highest: f64, unit: Unit) -> f64 {
    let printed = if unit == Unit::Bytes { 8.0 } else { 1.0 };
    let value = (highest * printed * 1.05).max(2.0);
    let decade = 10f64.powf(value.log10().floor());
    let steps = [1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0];
    steps.into_iter().find(|step| step * decade >= value).unwrap_or(10.0) * decade / printed
}
