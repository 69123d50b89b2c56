//! How benchmarks sum up and print what they measured.

use std::time::{Duration, Instant};

use anyhow::Result;

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0
}

/// The median time of `rounds` runs of `work`.
pub fn median_time<T>(rounds: usize, mut work: impl FnMut() -> Result<T>) -> Result<Duration> {
    let time = |_| {
        let start = Instant::now();
        work().map(|_| start.elapsed().as_secs_f64())
    };
    Ok(Duration::from_secs_f64(median((0..rounds).map(time).collect::<Result<Vec<_>>>()?)))
}

/// A target with its outcome, for a table's last column.
pub fn verdict(target: &str, met: bool) -> String {
    format!("{target}: {}", if met { "met" } else { "**missed**" })
}

/// A Markdown table whose rows are printed as they are measured. With no row it prints nothing.
pub struct Table {
    head: Option<String>,
}

impl Table {
    pub fn new(title: &str, columns: &[&str]) -> Self {
        let (names, rule) = (columns.join(" | "), "---|".repeat(columns.len()));
        Self { head: Some(format!("\n### {title}\n\n| {names} |\n|{rule}")) }
    }

    pub fn row(&mut self, cells: &[String]) {
        if let Some(head) = self.head.take() {
            println!("{head}");
        }
        println!("| {} |", cells.join(" | "));
    }
}
