//! Which requests are under way, in doubt, or lately answered.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use hashlink::LruCache;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tower_belay::{Attempts, Effect, Events, Failure, Kind, Stop};

use super::identity::{Identity, Try};
use crate::model::Owner;
use crate::model::doubt::{MOST_DOUBTS, patience, too_many};
use crate::model::records::{Record, in_background};
use crate::wire::lock;

const REMEMBERED_FOR: Duration = Duration::from_hours(24);
const MOST_ANSWERED: usize = 10_000;

pub(super) struct Ledger {
    /// Each owner has a limit of its own, so that one cannot shut out the others.
    owners: Mutex<HashMap<Option<Owner>, Requests>>,
    /// The requests whose latest try succeeded. A reply can still be lost on its way to the caller.
    answered: Mutex<LruCache<Identity, ()>>,
}

type Requests = HashMap<[u8; 16], Arc<Doubt>>;

#[derive(Default)]
struct Doubt {
    /// When the request came to be in doubt. It is locked while its record is read or written.
    since: tokio::sync::Mutex<Option<Instant>>,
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
        Ok(Entry { ledger: self.clone(), request, record, doubt })
    }
}

/// Whether there is nothing to remember, and nobody but so many `holders` is using it.
fn is_idle(doubt: &Arc<Doubt>, holders: usize) -> bool {
    Arc::strong_count(doubt) == holders
        && doubt.since.try_lock().is_ok_and(|since| !is_recent(*since))
}

fn is_recent(since: Option<Instant>) -> bool {
    since.is_some_and(|it| it.elapsed() < REMEMBERED_FOR)
}

pub(super) struct Entry {
    ledger: Arc<Ledger>,
    request: Identity,
    record: Record,
    doubt: Arc<Doubt>,
}

impl Entry {
    pub(super) async fn begin(self, this: Try) -> Result<Sending, Failure> {
        let doubt = self.doubt.clone();
        let age = doubt.under_way.borrow().first().map(Instant::elapsed);
        if let Some(age) = age.filter(|_| this != Try::First) {
            _ = timeout(patience(age), doubt.under_way.subscribe().wait_for(Vec::is_empty)).await;
        }

        let mut since = doubt.since.lock().await;
        if this == Try::First {
            // Its own retries must not be refused for an earlier call that only looked the same.
            *since = None;
        } else if is_recent(*since) || self.may_repeat_another(this).await {
            let why = "this caller has sent the same request before, and it may have had its effect, so it was not sent again";
            return Err(Failure::new(Kind::Unknown)
                .with_message(why)
                .with_stop(Stop::OutcomeUnknown));
        }
        lock(&self.ledger.answered).remove(&self.request);
        doubt.under_way.send_modify(|it| it.push(Instant::now()));
        let attempts = Attempts::new(Effect::Repeatable, &Events::new());
        let recording = self.record.write(String::new(), REMEMBERED_FOR);
        let sending = Sending { attempts, entry: Some(self), is_in_doubt: None };
        recording.await;
        Ok(sending)
    }

    /// Whether it may repeat a request that this process does not hold to be in doubt.
    async fn may_repeat_another(&self, this: Try) -> bool {
        let is_under_way = !self.doubt.under_way.borrow().is_empty();
        let is_answered = lock(&self.ledger.answered).contains_key(&self.request);
        (this == Try::Again && (is_under_way || is_answered))
            || (!is_under_way && self.record.read().await.is_some())
    }

    async fn end(self, is_in_doubt: bool) {
        let mut since = self.doubt.since.lock().await;
        self.doubt.under_way.send_modify(|it| _ = it.pop());
        if is_in_doubt {
            *since = Some(Instant::now());
        }
        let is_settled = !is_recent(*since) && self.doubt.under_way.borrow().is_empty();
        if is_settled {
            self.record.erase().await;
        }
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
    entry: Option<Entry>,
    pub(super) is_in_doubt: Option<bool>,
}

impl Sending {
    pub(super) fn note_success(&self) {
        if let Some(Entry { ledger, request, .. }) = &self.entry {
            lock(&ledger.answered).insert(request.clone(), ());
        }
    }

    /// Its record is erased before the caller hears, or the caller's next request could find it.
    pub(super) async fn settle(mut self) {
        if let Some(entry) = self.entry.take() {
            entry.end(false).await;
        }
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        let is_in_doubt = self.is_in_doubt.unwrap_or(!self.attempts.may_repeat());
        self.entry.take().into_iter().for_each(|it| in_background(it.end(is_in_doubt).boxed()));
    }
}
