//! Which requests are under way, in doubt, or lately answered.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use hashlink::LruCache;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tower_belay::{Attempts, Effect, Events, Failure, Kind, Stop};

use super::identity::{Identity, Mark};
use crate::model::Owner;
use crate::model::doubt::{MOST_DOUBTS, patience, too_many};
use crate::model::records::{Record, in_background};
use crate::wire::lock;

const REMEMBERED_FOR: Duration = Duration::from_hours(24);
/// The official SDKs make three tries, and by default wait ten minutes for each.
const SDK_RETRIES_END: Duration = Duration::from_hours(1);
const MOST_ANSWERED: usize = 100_000;

/// The record of a request that is under way or in doubt.
const UNSETTLED: &str = "";
const ANSWERED: &str = "answered";

pub(super) struct Ledger {
    /// Each owner has a limit of its own, so that one cannot shut out the others.
    owners: Mutex<HashMap<Option<Owner>, Requests>>,
    /// When each success is forgotten. Its reply can still be lost on its way to the caller.
    answered: Mutex<LruCache<Identity, Instant>>,
}

type Requests = HashMap<[u8; 16], Arc<Doubt>>;

#[derive(Default)]
struct Doubt {
    /// When its doubt is forgotten. It is locked while its record is read or written.
    until: tokio::sync::Mutex<Option<Instant>>,
    /// When each of the equal requests that are under way began.
    under_way: watch::Sender<Vec<Instant>>,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { owners: Mutex::default(), answered: Mutex::new(LruCache::new(MOST_ANSWERED)) }
    }
}

impl Ledger {
    pub(super) fn entry(
        self: &Arc<Self>,
        request: Identity,
        mark: Mark,
        record: Record,
    ) -> Result<Entry, Failure> {
        let mut owners = lock(&self.owners);
        let requests = owners.entry(request.owner.clone()).or_default();
        if requests.len() >= MOST_DOUBTS {
            requests.retain(|_, it| !is_idle(it, 1));
        }
        if requests.len() >= MOST_DOUBTS {
            return Err(too_many());
        }
        let doubt = requests.entry(request.digest).or_default().clone();
        Ok(Entry { ledger: self.clone(), request, mark, record, doubt })
    }
}

/// Whether there is nothing to remember, and nobody but so many `holders` is using it.
fn is_idle(doubt: &Arc<Doubt>, holders: usize) -> bool {
    Arc::strong_count(doubt) == holders
        && doubt.until.try_lock().is_ok_and(|until| time_left(*until).is_none())
}

fn time_left(until: Option<Instant>) -> Option<Duration> {
    until.map(|it| it - Instant::now()).filter(|left| !left.is_zero())
}

pub(super) struct Entry {
    ledger: Arc<Ledger>,
    request: Identity,
    mark: Mark,
    record: Record,
    doubt: Arc<Doubt>,
}

impl Entry {
    /// Adds this to `begun` as it comes under way, so that it is ended even if its caller leaves now.
    async fn begin(self, begun: &mut Vec<Self>) -> Result<(), Failure> {
        let (doubt, mark) = (self.doubt.clone(), &self.mark);
        let age = doubt.under_way.borrow().first().map(Instant::elapsed);
        if let Some(age) = age.filter(|_| mark.may_be_a_repeat()) {
            _ = timeout(patience(age), doubt.under_way.subscribe().wait_for(Vec::is_empty)).await;
        }

        let mut until = doubt.until.lock().await;
        let is_under_way = !doubt.under_way.borrow().is_empty();
        let recorded = if is_under_way { None } else { self.record.read().await };
        if recorded.as_deref() == Some(ANSWERED) && self.answered_for().is_none() {
            self.note_success();
        }
        let is_in_doubt = time_left(*until).is_some() || recorded.as_deref() == Some(UNSETTLED);
        if (is_in_doubt && mark.may_be_a_repeat())
            || (mark.is_retry && (is_under_way || self.answered_for().is_some()))
        {
            let why = "this caller has sent the same request before, and it may have had its effect, so it was not sent again";
            return Err(Failure::new(Kind::Unknown)
                .with_message(why)
                .with_stop(Stop::OutcomeUnknown));
        }
        // A new call that only looks the same must not settle another process's doubt.
        if is_in_doubt && time_left(*until).is_none() {
            *until = Some(Instant::now() + self.lasts());
        }
        doubt.under_way.send_modify(|it| it.push(Instant::now()));
        let recording = self.record.write(UNSETTLED.into(), self.lasts());
        begun.push(self);
        recording.await;
        Ok(())
    }

    fn note_success(&self) {
        let (mut answered, now) = (lock(&self.ledger.answered), Instant::now());
        while answered.iter().next().is_some_and(|(_, until)| *until <= now) {
            answered.remove_lru();
        }
        answered.insert(self.request.clone(), now + SDK_RETRIES_END);
    }

    /// A later try that fails does not shorten this: its retry and that of the success look the same.
    fn answered_for(&self) -> Option<Duration> {
        time_left(lock(&self.ledger.answered).peek(&self.request).copied())
    }

    fn lasts(&self) -> Duration {
        if self.mark.is_named() { REMEMBERED_FOR } else { SDK_RETRIES_END }
    }

    async fn end(self, is_in_doubt: bool) {
        let mut until = self.doubt.until.lock().await;
        self.doubt.under_way.send_modify(|it| _ = it.pop());
        if is_in_doubt {
            *until = Some(Instant::now() + self.lasts());
        }
        if !self.doubt.under_way.borrow().is_empty() {
            return;
        }
        match (time_left(*until), self.answered_for()) {
            (Some(left), _) => self.record.write(UNSETTLED.into(), left),
            (None, Some(left)) => self.record.write(ANSWERED.into(), left),
            (None, None) => self.record.erase(),
        }
        .await;
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let mut owners = lock(&self.ledger.owners);
        owners
            .get_mut(&self.request.owner)
            .filter(|_| is_idle(&self.doubt, 2))
            .map(|it| it.remove(&self.request.digest));
    }
}

/// A request that is being sent. If it is dropped so, its attempts say whether it may have run.
pub(super) struct Sending {
    pub(super) attempts: Attempts,
    entries: Vec<Entry>,
    pub(super) is_in_doubt: Option<bool>,
}

impl Sending {
    /// If one entry refuses the request, nothing is sent, so it leaves no doubt in the others.
    pub(super) async fn begin(entries: Vec<Entry>) -> Result<Self, Failure> {
        let attempts = Attempts::new(Effect::Repeatable, &Events::new());
        let mut sending = Self { attempts, entries: Vec::new(), is_in_doubt: None };
        for entry in entries {
            if let Err(refusal) = entry.begin(&mut sending.entries).await {
                sending.settle().await;
                return Err(refusal);
            }
        }
        Ok(sending)
    }

    pub(super) fn note_success(&self) {
        self.entries.iter().filter(|it| it.mark.marks_retries).for_each(Entry::note_success);
    }

    /// Its record is settled before the caller hears, or the caller's next request could find it.
    pub(super) async fn settle(mut self) {
        join_all(self.entries.drain(..).map(|it| it.end(false))).await;
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        let is_in_doubt = self.is_in_doubt.unwrap_or(!self.attempts.may_repeat());
        self.entries.drain(..).for_each(|it| in_background(it.end(is_in_doubt).boxed()));
    }
}
