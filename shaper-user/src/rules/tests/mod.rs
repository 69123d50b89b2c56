mod file;
mod rule;
mod stored;
mod table;
mod units;

/// Asserts that a result is an error whose message holds `cause`.
#[track_caller]
fn assert_refused<T: std::fmt::Debug, E: std::fmt::Display>(result: Result<T, E>, cause: &str) {
    match result {
        Ok(value) => panic!("expected {cause:?}, but got {value:?}"),
        Err(error) => assert!(error.to_string().contains(cause), "no {cause:?} in: {error}"),
    }
}
