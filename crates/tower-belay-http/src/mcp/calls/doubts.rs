//! Refuses a write while the same one may have had its effect without its client knowing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use serde_json::Value;
use tokio::time::{Instant, timeout};
use tower_belay::json::normalised;
use tower_belay::{Delivery, Failure, Kind, Stop};

use super::Settings;
use super::under_way::{Digest, Equal, UnderWay};
use crate::mcp::session::Flight;
use crate::model::doubt::{MOST_DOUBTS, patience, too_many};
use crate::model::records::{Record, digest, in_background};
use crate::wire::json::Json;
use crate::wire::lock;

#[derive(Default)]
pub(super) struct Doubts(Mutex<State>);

#[derive(Default)]
struct State {
    since: HashMap<Digest, Instant>,
    sending: UnderWay,
    /// Calls that only a hint makes reads. They count once an equal call is a write.
    reading: UnderWay,
}

/// A write that is being sent. If it is dropped so, its flight says whether it may have run.
pub(super) struct Sending<'a> {
    doubts: &'a Doubts,
    record: Record,
    lasts: Duration,
    call: Digest,
    flight: Arc<Flight>,
    has_ended: bool,
}

/// A call that is being sent as a read, on the word of its tool's hint.
pub(super) struct Reading<'a> {
    doubts: &'a Doubts,
    call: Digest,
    flight: Arc<Flight>,
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        lock(&self.doubts.0).reading.remove(self.call, &self.flight);
    }
}

impl Doubts {
    pub(super) fn begin_read(
        &self,
        call: Digest,
        flight: Arc<Flight>,
        session: u64,
    ) -> Reading<'_> {
        lock(&self.0).reading.add(call, flight.clone(), session);
        Reading { doubts: self, call, flight }
    }

    pub(super) async fn begin_write(
        &self,
        call: Digest,
        flight: Arc<Flight>,
        session: u64,
        settings: &Settings,
    ) -> Result<Sending<'_>, Failure> {
        let (record, lasts) =
            (Record::new(settings.records.as_ref(), "mcp", call), settings.doubt_lasts);
        self.wait_for_equals(call, session, lasts).await?;
        let is_ours = !lock(&self.0).sending.equals(&call).is_empty();
        let is_recorded = !is_ours && record.read().await.is_some();
        lock(&self.0).admit(call, &flight, session, is_recorded, lasts)?;
        let sending = Sending { doubts: self, record, lasts, call, flight, has_ended: false };
        sending.record.write(String::new(), lasts).await;
        Ok(sending)
    }

    /// For a call that was sent as a read, and may have met a write.
    pub(super) async fn add(&self, call: Digest, settings: &Settings) {
        lock(&self.0).add(call, settings.doubt_lasts);
        let record = Record::new(settings.records.as_ref(), "mcp", call);
        record.write(String::new(), settings.doubt_lasts).await;
    }

    async fn wait_for_equals(
        &self,
        call: Digest,
        session: u64,
        lasts: Duration,
    ) -> Result<(), Failure> {
        let mut waits = Vec::new();
        for equal in lock(&self.0).equals(&call) {
            if equal.is_given_up_by(session) {
                return Err(refusal(lasts));
            }
            waits
                .push(timeout(patience(equal.flight.age()), equal.ended.clone().cancelled_owned()));
        }
        join_all(waits).await;
        Ok(())
    }
}

impl State {
    fn equals(&self, call: &Digest) -> impl Iterator<Item = &Equal> {
        self.sending.equals(call).iter().chain(self.reading.equals(call))
    }

    /// Whether another doubt fits, once those that have lapsed are gone.
    fn make_room(&mut self, lasts: Duration) -> bool {
        if self.since.len() >= MOST_DOUBTS {
            self.since.retain(|_, since| since.elapsed() < lasts);
        }
        self.since.len() < MOST_DOUBTS
    }

    fn add(&mut self, call: Digest, lasts: Duration) {
        if self.make_room(lasts) {
            self.since.insert(call, Instant::now());
        }
    }

    fn admit(
        &mut self,
        call: Digest,
        flight: &Arc<Flight>,
        session: u64,
        is_recorded: bool,
        lasts: Duration,
    ) -> Result<(), Failure> {
        let left = self.since.get(&call).map(|since| lasts.saturating_sub(since.elapsed()));
        let is_anothers = is_recorded && self.sending.equals(&call).is_empty();
        // Its doubt is noted only when its task next runs.
        let is_cancelled = self
            .equals(&call)
            .any(|it| it.flight.cancelled.is_cancelled() && it.flight.may_have_run());
        if let Some(left) =
            left.filter(|it| !it.is_zero()).or((is_anothers || is_cancelled).then_some(lasts))
        {
            return Err(refusal(left));
        }
        if !self.make_room(lasts) {
            return Err(too_many());
        }
        self.since.remove(&call);
        self.sending.add(call, flight.clone(), session);
        Ok(())
    }
}

fn refusal(lasts: Duration) -> Failure {
    let why = "the same call was made before, and it may have had its effect";
    let refusal = Failure::new(Kind::Unknown).with_message(why).with_retry_after(lasts);
    refusal.with_delivery(Delivery::NotSent).with_stop(Stop::OutcomeUnknown)
}

impl Sending<'_> {
    pub(super) async fn end(mut self, is_in_doubt: bool) {
        self.has_ended = true;
        self.settle(is_in_doubt).await;
    }

    fn settle(&self, is_in_doubt: bool) -> BoxFuture<'static, ()> {
        let mut state = lock(&self.doubts.0);
        state.since.extend(is_in_doubt.then(|| (self.call, Instant::now())));
        let is_last =
            state.sending.equals(&self.call).len() == 1 && !state.since.contains_key(&self.call);
        drop(state);
        match (is_in_doubt, is_last) {
            (true, _) => self.record.write(String::new(), self.lasts),
            (false, true) => self.record.erase(),
            (false, false) => std::future::ready(()).boxed(),
        }
    }
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            in_background(self.settle(self.flight.may_have_run()));
        }
        lock(&self.doubts.0).sending.remove(self.call, &self.flight);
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
