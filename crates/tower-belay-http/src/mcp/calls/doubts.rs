//! Refuses a write for a while after the same one may have had its effect.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::time::Instant;
use tower_belay::json::normalised;
use tower_belay::{Delivery, Failure, Kind, Stop};

use super::Settings;
use crate::mcp::session::Flight;
use crate::model::records::{self, digest, in_background};
use crate::wire::json::Json;
use crate::wire::lock;

const MOST_DOUBTS: usize = 100_000;

pub(super) type Digest = [u8; 16];

#[derive(Default)]
pub(super) struct Doubts(Mutex<State>);

#[derive(Default)]
struct State {
    since: HashMap<Digest, Instant>,
    /// Equal writes may overlap, as they would with no proxy.
    sending: HashMap<Digest, Vec<Arc<Flight>>>,
}

/// A write that is being sent. If it is dropped so, its flight says whether it may have run.
pub(super) struct Sending<'a> {
    doubts: &'a Doubts,
    settings: &'a Settings,
    call: Digest,
    flight: Arc<Flight>,
    has_ended: bool,
}

impl Doubts {
    pub(super) async fn begin<'a>(
        &'a self,
        call: Digest,
        flight: Arc<Flight>,
        settings: &'a Settings,
    ) -> Result<Sending<'a>, Failure> {
        let is_ours = lock(&self.0).sending.contains_key(&call);
        let is_recorded = match settings.records.as_ref().filter(|_| !is_ours) {
            Some(records) => {
                let found = records.get(vec![records::key("mcp", call)]).await;
                found.is_ok_and(|it| it.iter().any(Option::is_some))
            }
            None => false,
        };
        lock(&self.0).admit(call, &flight, is_recorded, settings.doubt_lasts)?;
        let sending = Sending { doubts: self, settings, call, flight, has_ended: false };
        sending.record(settings.doubt_lasts).await;
        Ok(sending)
    }
}

impl State {
    fn admit(
        &mut self,
        call: Digest,
        flight: &Arc<Flight>,
        is_recorded: bool,
        lasts: Duration,
    ) -> Result<(), Failure> {
        let left = self.since.get(&call).map(|since| lasts.saturating_sub(since.elapsed()));
        let is_anothers = is_recorded && !self.sending.contains_key(&call);
        // Its doubt is noted only when its task next runs.
        let mut equals = self.sending.get(&call).into_iter().flatten();
        let is_cancelled = equals.any(|it| it.cancelled.is_cancelled() && it.may_have_run());
        if let Some(left) =
            left.filter(|it| !it.is_zero()).or((is_anothers || is_cancelled).then_some(lasts))
        {
            let why = "the same call was made before, and it may have had its effect";
            let refusal = Failure::new(Kind::Unknown).with_message(why).with_retry_after(left);
            return Err(refusal.with_delivery(Delivery::NotSent).with_stop(Stop::OutcomeUnknown));
        }
        if self.since.len() >= MOST_DOUBTS {
            self.since.retain(|_, since| since.elapsed() < lasts);
        }
        if self.since.len() >= MOST_DOUBTS {
            let full = Failure::new(Kind::Overloaded).with_message("too many calls are in doubt");
            return Err(full.with_delivery(Delivery::NotSent));
        }
        self.since.remove(&call);
        self.sending.entry(call).or_default().push(flight.clone());
        Ok(())
    }
}

impl Sending<'_> {
    pub(super) async fn end(mut self, is_in_doubt: bool) {
        self.has_ended = true;
        self.settle(is_in_doubt).await;
    }

    fn settle(&self, is_in_doubt: bool) -> BoxFuture<'static, ()> {
        let mut state = lock(&self.doubts.0);
        state.since.extend(is_in_doubt.then(|| (self.call, Instant::now())));
        let is_last = state.sending[&self.call].len() == 1 && !state.since.contains_key(&self.call);
        drop(state);
        match (is_in_doubt, is_last) {
            (true, _) => self.record(self.settings.doubt_lasts),
            (false, true) => self.record(Duration::ZERO),
            (false, false) => std::future::ready(()).boxed(),
        }
    }

    /// While the records cannot be reached, only memory guards it.
    fn record(&self, lasts: Duration) -> BoxFuture<'static, ()> {
        let key = || records::key("mcp", self.call);
        let writing = self.settings.records.as_ref().map(|it| it.set(key(), String::new(), lasts));
        futures_util::future::OptionFuture::from(writing).map(drop).boxed()
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            in_background(self.settle(self.flight.may_have_run()));
        }
        let sending = &mut lock(&self.doubts.0).sending;
        let mut others = sending.remove(&self.call).unwrap_or_default();
        others.retain(|it| !Arc::ptr_eq(it, &self.flight));
        sending.extend((!others.is_empty()).then_some((self.call, others)));
    }
}

/// The same for equal calls, however their arguments are ordered or spelt.
pub(super) fn identify(whose: Digest, tool: &str, arguments: Json<'_>) -> Digest {
    // Half of a surrogate pair cannot be read as text, but its digits can.
    let as_digits =
        || String::from_utf8_lossy(arguments.text()).replace(r"\ud", "ud").replace(r"\uD", "uD");
    let plain = match serde_json::from_slice(arguments.text())
        .or_else(|_| serde_json::from_str(&as_digits()))
    {
        Ok(Value::Null) => b"{}".to_vec(),
        Ok(value) => normalised(value).to_string().into(),
        Err(_) => arguments.text().to_vec(),
    };
    digest(&[&whose, &tool.len().to_be_bytes(), tool.as_bytes(), &plain])
}

#[test]
fn half_a_surrogate_pair_does_not_make_the_order_of_arguments_matter() {
    let [first, second, other] =
        [r#"{"x":"\ud83d","y":1}"#, r#"{"y":1,"x":"\ud83d"}"#, r#"{"x":"\ud83e","y":1}"#]
            .map(|it| identify([0; 16], "pay", Json::trusted(it.as_bytes())));
    assert!(first == second && first != other);
}
