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
    let line = |value: fn(&Point) -> f64| -> Vec<(f64, f64)> {
        points.iter().map(|point| (-age(point), value(point))).collect()
    };
    // The window grows in steps, so that the first seconds already fill a good part of it.
    let step = points.front().map_or(1.0, age) / points.len().saturating_sub(1).max(1) as f64;
    let readings = points.len().saturating_sub(1).max(1).next_multiple_of(SPAN / 4);
    let span = if step > 0.0 { step * readings as f64 } else { readings as f64 };

    let offered = line(|point| point.pace.offered());
    let passed = line(|point| point.pace.passed);
    let limits = dashes(history, span, area.width);
    let top = ceiling(offered.iter().chain(&limits).map(|&(_, y)| y).fold(0.0, f64::max), unit);

    // Without colour the lines differ by their marks.
    let (mark, sign) = if colour { (Marker::Braille, "⠒⠒") } else { (Marker::Dot, "••") };
    let series = [
        (limit, &limits, GraphType::Scatter, Marker::Braille, "⠒ ⠒", Color::Red),
        (Some("offered".into()), &offered, GraphType::Line, mark, sign, Color::Yellow),
        (Some("passed".into()), &passed, GraphType::Line, Marker::Braille, "⠒⠒", Color::Green),
    ];
    let (mut legend, mut datasets) = (Line::default(), Vec::new());
    for (name, data, kind, marker, sign, hue) in series {
        let Some(name) = name else { continue };
        let style = ink(colour, hue);
        legend.push_span(Span::styled(format!(" {sign} {name} "), style));
        datasets.push(Dataset::default().data(data).graph_type(kind).marker(marker).style(style));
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

/// The limit as it was at each moment, in dashes as fine as the lines that it is compared with.
fn dashes(history: &History, span: f64, width: u16) -> Vec<(f64, f64)> {
    let dots = 2 * u32::from(width);
    let dot = |dot| {
        let age = span * f64::from(dot) / f64::from(dots);
        let mut points = history.points.iter();
        let then = points.find(|point| (history.last.at - point.at).as_secs_f64() <= age);
        Some((-age, then.map_or(history.last.limit, |point| point.limit)?))
    };
    (0..dots).filter(|dot| dot % 6 < 3).filter_map(dot).collect()
}

/// A top for the axis that is a round number as it is printed.
fn ceiling(highest: f64, unit: Unit) -> f64 {
    let printed = if unit == Unit::Bytes { 8.0 } else { 1.0 };
    let value = (highest * printed * 1.05).max(2.0);
    let decade = 10f64.powf(value.log10().floor());
    let steps = [1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0];
    steps.into_iter().find(|step| step * decade >= value).unwrap_or(10.0) * decade / printed
}
