//! The monitor's pages as one client sees them: its own spending, and nobody's errors.

use http::{Response, StatusCode};
use tower_belay_http::Body;
use tower_belay_monitor::Monitor;

use crate::reply;
use crate::spending::budget_of;

pub(crate) fn for_client(monitor: &Monitor, client: &str, path: &str) -> Response<Body> {
    let budget = budget_of(client);
    let status = || monitor.status().only_budget(&budget);
    let (media_type, page) = match path {
        "/status" => ("text/html; charset=utf-8", status().to_html()),
        "/status.json" => ("application/json", serde_json::json!(status()).to_string()),
        _ => {
            let (metrics, label) =
                (monitor.metrics().unwrap_or_default(), format!("budget=\"{budget}\""));
            let own = metrics
                .split_inclusive('\n')
                .filter(|it| it.starts_with("belay_budget_") && it.contains(&label));
            ("text/plain; version=0.0.4; charset=utf-8", own.collect())
        }
    };
    reply::own(StatusCode::OK, media_type, page)
}
