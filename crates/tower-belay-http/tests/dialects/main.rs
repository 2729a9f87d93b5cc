//! What each provider's responses mean. The fixtures are model-written, from providers' formats.

mod answers;
mod errors;
mod hints;
mod properties;
#[cfg(feature = "repair")]
mod rescue;
mod streams;

use bytes::Bytes;
use http::Response;
use tower_belay::{Failure, Kind};
use tower_belay_http::{Dialect, Report};

const JSON: (&str, &str) = ("content-type", "application/json");

fn dialect(name: &str) -> Dialect {
    Dialect::named(name).expect("a built-in dialect")
}

fn read(
    provider: &str,
    status: u16,
    headers: &[(&str, &str)],
    body: &str,
) -> Result<Report, Failure> {
    let response = Response::builder().status(status);
    let response = headers.iter().fold(response, |it, (name, value)| it.header(*name, *value));
    dialect(provider).read(&response.body(Bytes::from(body.to_owned())).expect("a valid response"))
}

/// The failure's kind or the answer's flaw.
fn verdict(result: &Result<Report, Failure>) -> Option<Kind> {
    result.as_ref().map_or_else(|failure| Some(failure.kind()), |report| report.flaw())
}

/// Checks lines of `provider status expected body`, where `expected` is a kind or `ok`.
fn check(table: &str) {
    let wrong = |line: &&str| {
        let [provider, status, expected, body] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else {
            panic!("not a case: {line}");
        };
        let result = read(provider, status.parse().expect("a status"), &[JSON], body);
        verdict(&result).map_or("ok", Kind::as_str) != expected
    };
    let cases: Vec<_> = table.lines().filter(|it| !it.is_empty() && !it.starts_with('#')).collect();
    assert!(!cases.is_empty());
    let wrong: Vec<_> = cases.into_iter().filter(wrong).collect();
    assert!(wrong.is_empty(), "misread:\n{}", wrong.join("\n"));
}
