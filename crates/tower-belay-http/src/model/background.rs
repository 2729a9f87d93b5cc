//! Keeps a background response's reservation until somebody fetches its result.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tower_belay::{Settlement, Usage};

use super::Report;
use crate::wire::json::Json;
use crate::wire::lock;

/// After this, it is charged all that it may have written.
const PATIENCE: Duration = Duration::from_hours(1);

/// The output that is charged if it has failed or been cancelled, and reports no usage.
const UNCOUNTED: u64 = 4_096;

/// By their ids.
#[derive(Debug, Default)]
pub(crate) struct Background(Mutex<HashMap<String, Settlement>>);

fn is_under_way(response: Json<'_>) -> bool {
    matches!(response.find("status", Json::inside_quotes), Some(b"queued" | b"in_progress"))
}

impl Background {
    /// For the reply to a request with `"background": true`.
    pub(crate) fn begin(self: &Arc<Self>, reply: &[u8]) {
        let response = Json::parse(reply).ok().filter(|it| is_under_way(*it));
        let Some(id) = response.and_then(|it| it.find("id", Json::as_str)).map(String::from) else {
            return;
        };
        self.keep(id, Settlement::defer());
    }

    /// The same for a stream that has ended before its response did.
    pub(crate) fn keep(self: &Arc<Self>, id: String, settlement: Settlement) {
        settlement.detach();
        lock(&self.0).insert(id.clone(), settlement);
        // A stream can be dropped as its runtime ends.
        let Ok(runtime) = Handle::try_current() else { return };
        let all = Arc::downgrade(self);
        runtime.spawn(async move {
            tokio::time::sleep(PATIENCE).await;
            all.upgrade().inspect(|all| all.end(&id, None));
        });
    }

    pub(crate) fn awaits(&self, id: &str) -> bool {
        lock(&self.0).contains_key(id)
    }

    /// For the reply to a later request about it.
    pub(crate) fn hear(&self, id: &str, reply: &[u8], report: Option<Report>) {
        let has_ended = |it: Json<'_>| it.find("status", Some).is_some() && !is_under_way(it);
        if let Some(response) = Json::parse(reply).ok().filter(|it| has_ended(*it)) {
            let limit = response.find("max_output_tokens", Json::as_u64).unwrap_or(u64::MAX);
            let uncounted = Usage::new(0, limit.min(UNCOUNTED)).estimated();
            self.end(id, Some(report.and_then(Report::billed).unwrap_or(uncounted)));
        }
    }

    pub(crate) fn end(&self, id: &str, usage: Option<Usage>) {
        let settlement = lock(&self.0).remove(id);
        settlement.into_iter().for_each(|it| it.succeed(usage));
    }
}
