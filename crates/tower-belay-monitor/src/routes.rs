use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY};
use axum::response::Html;
use axum::routing::get;
use axum::{Json, Router};

use crate::Monitor;

impl Monitor {
    /// Serves `/status` and `/status.json`, and `/metrics` if the monitor keeps them. They are
    /// read-only and have no login, but they show providers' error messages.
    pub fn router<S: Clone + Send + Sync + 'static>(&self) -> Router<S> {
        let page = async |monitor: Monitor| {
            let policy = (CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'");
            ([policy, (CACHE_CONTROL, "no-store")], Html(monitor.status().to_html()))
        };
        let json = async |monitor: Monitor| Json(monitor.status());
        let (first, second) = (self.clone(), self.clone());
        let router = Router::new()
            .route("/status", get(move || page(first)))
            .route("/status.json", get(move || json(second)));

        #[cfg(feature = "prometheus")]
        if self.metrics().is_some() {
            let monitor = self.clone();
            let media =
                [(axum::http::header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
            return router.route(
                "/metrics",
                get(async move || (media, monitor.metrics().unwrap_or_default())),
            );
        }
        router
    }
}
