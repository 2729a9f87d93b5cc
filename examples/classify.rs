//! Classifies recorded responses.
//!
//! Reads JSON Lines of `{provider, status, headers, body}` on standard input, and prints
//! `{category, reason, retry_after_ms}` for each. A line that cannot be read gets `{error}` in its
//! place, so the output stays in step with the input.

use std::collections::BTreeMap;
use std::io::{self, BufRead, Write};
use std::process::ExitCode;

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Value, json};
use tower_belay::Failure;
use tower_belay_http::Dialect;

#[derive(Deserialize)]
struct Recording {
    provider: Option<String>,
    status: u16,
    headers: Option<BTreeMap<String, Value>>,
    /// The body as a string, or as the JSON that it holds.
    #[serde(default)]
    body: Value,
}

fn main() -> io::Result<ExitCode> {
    let mut exit = ExitCode::SUCCESS;
    for (number, line) in (1..).zip(io::stdin().lock().split(b'\n')) {
        let line = line?;
        let (line, _) = encoding_rs::UTF_8.decode_with_bom_removal(&line);
        if line.trim().is_empty() {
            continue;
        }
        let verdict = classify(&line).unwrap_or_else(|error| {
            exit = ExitCode::FAILURE;
            eprintln!("line {number}: {error:#}");
            json!({ "error": format!("{error:#}") })
        });
        writeln!(io::stdout(), "{verdict}")?;
    }
    Ok(exit)
}

fn classify(line: &str) -> anyhow::Result<Value> {
    let recording: Recording = serde_json::from_str(line).context("not a UTF-8 JSON recording")?;
    let mut response = http::Response::builder().status(recording.status);
    for (name, value) in recording.headers.unwrap_or_default() {
        response = response.header(name, text(value));
    }
    let response = response.body(text(recording.body).into())?;

    let dialect = recording.provider.and_then(|name| Dialect::named(&name.to_lowercase()));
    let failure = match dialect.unwrap_or_else(Dialect::compatible).read(&response) {
        Ok(report) => report.flaw().map(Failure::new),
        Err(failure) => Some(failure),
    };
    let wait = failure.as_ref().and_then(Failure::retry_after);
    let millis = wait.map(|wait| wait.as_nanos().div_ceil(1_000_000));
    Ok(json!({
        "category": failure.as_ref().map_or("ok", |failure| failure.category().as_str()),
        "reason": failure.as_ref().map_or("none", |failure| failure.kind().as_str()),
        "retry_after_ms": millis.map(|millis| u64::try_from(millis).unwrap_or(u64::MAX)),
    }))
}

fn text(value: Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}
