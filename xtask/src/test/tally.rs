//! Prints each result as it comes, and counts them.

use std::{
    fmt,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use anyhow::{Context, Result};

#[derive(Default)]
pub struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
    /// Repeated at the end, so that nobody has to scroll for them.
    failures: Vec<String>,
}

impl Tally {
    pub fn is_success(&self) -> bool {
        self.failed == 0 && self.passed > 0
    }

    /// Counts a check that is not a test binary, such as a lint.
    pub fn check(&mut self, name: &str, result: Result<()>) {
        match result {
            Ok(()) => {
                println!("test {name} ... ok");
                self.passed += 1;
            }
            Err(error) => {
                println!("{error:#}\ntest {name} ... FAILED");
                self.failed += 1;
                self.failures.push(name.to_owned());
            }
        }
    }

    pub fn skip(&mut self, name: &str, why: &str) {
        println!("test {name} ... skipped, {why}");
        self.skipped += 1;
    }

    /// Counts a test binary. `run` hands over its lines, and returns whether it succeeded.
    pub fn suite(&mut self, place: &str, run: impl FnOnce(&mut dyn FnMut(&str)) -> Result<bool>) {
        let before = self.failed;
        match run(&mut |line| self.read(place, line)) {
            Ok(true) => {}
            Ok(false) if self.failed > before => {}
            Ok(false) => self.check(place, Err(anyhow::anyhow!("it ended before its summary"))),
            Err(error) => self.check(place, Err(error)),
        }
    }

    /// Counts a test binary that runs on the host.
    pub fn command(&mut self, place: &str, command: &mut Command) {
        self.suite(place, |each| {
            let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
            for line in BufReader::new(child.stdout.take().context("its output")?).split(b'\n') {
                each(&String::from_utf8_lossy(&line?));
            }
            Ok(child.wait()?.success())
        });
    }

    /// The counts come from the harness's own summary, as a test may write into another's line.
    fn read(&mut self, place: &str, line: &str) {
        if let Some(summary) = line.strip_prefix("test result: ") {
            let count = |what: &str| {
                let number = summary.split(';').find_map(|part| part.strip_suffix(what));
                number.and_then(|text| text.split_whitespace().last()?.parse().ok()).unwrap_or(0)
            };
            self.passed += count("passed");
            self.failed += count("failed");
            self.skipped += count("ignored");
        } else if let Some((name, result)) =
            line.strip_prefix("test ").and_then(|l| l.split_once(" ... "))
        {
            println!("test [{place}] {name} ... {}", result.replacen("ignored", "skipped", 1));
            if result == "FAILED" {
                self.failures.push(format!("[{place}] {name}"));
            }
        } else if !line.is_empty() && !line.starts_with("running ") {
            println!("{line}");
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for name in &self.failures {
            writeln!(f, "failed: {name}")?;
        }
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::Tally;

    #[test]
    fn skipped_tests_and_crashes_never_count_as_passed() {
        let mut tally = Tally::default();
        tally.suite("one", |each| {
            each("test result: FAILED. 3 passed; 1 failed; 2 ignored; 0 measured; 9 filtered out");
            Ok(false)
        });
        assert_eq!((tally.passed, tally.failed, tally.skipped), (3, 1, 2));
        tally.suite("crashed", |_| Ok(false));
        assert_eq!((tally.passed, tally.failed, tally.skipped), (3, 2, 2));
        assert!(!tally.is_success());
        assert!(!Tally::default().is_success());
    }
}
