use std::fs;

use anyhow::Context;

/// `field` is `VmRSS` for a process's resident memory now, or `VmHWM` for the most so far.
pub(crate) fn mebibytes(process: u32, field: &str) -> anyhow::Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
    Ok(line.context("no such field")?.parse::<f64>()? / 1_024.0)
}
