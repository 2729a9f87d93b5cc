//! What the events say about one backend, and about one tool's use of its fallbacks.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;
use tower_belay::breaker::State;
use tower_belay::event::{Event, What};
use tower_belay::{Category, Kind};

/// Of a keyed breaker's keys that are not closed.
const MOST_KEYS: usize = 1_000;
const TIMES_KEPT: usize = 100;
/// A key that nobody calls any more never closes.
const KEY_FORGOTTEN_AFTER: Duration = Duration::from_secs(60 * 60);

#[derive(Default)]
pub(crate) struct Health {
    /// The circuits that are not closed, by key. A plain breaker has one, with no key.
    pub(crate) circuits: BTreeMap<Option<String>, Circuit>,
    /// A failure that lasts until an operator acts, with no success after it.
    pub(crate) fatal_since: Option<Instant>,
    /// When the present run of failures began.
    pub(crate) failing_since: Option<Instant>,
    pub(crate) last_error: Option<String>,
    /// The latest call that it was passed over for: when, and who answered.
    pub(crate) stand_in: Option<(Instant, String)>,
    /// Of its latest answers.
    times: VecDeque<Duration>,
    pub(crate) queued: u64,
    pub(crate) held_back: u64,
    pub(crate) hedges: u64,
    pub(crate) spills: u64,
    pub(crate) tokens: u64,
    pub(crate) money: u64,
}

pub(crate) struct Circuit {
    pub(crate) state: State,
    pub(crate) next_probe: Option<Instant>,
    changed: Instant,
}

impl Health {
    pub(crate) fn observe(&mut self, event: &Event<'_>, now: Instant) {
        let key = || event.key().map(str::to_owned);
        match event.what() {
            What::Queued => self.queued += 1,
            What::LeftQueue => self.queued = self.queued.saturating_sub(1),
            What::HeldBack => self.held_back += 1,
            What::Hedged => self.hedges += 1,
            What::Spilled => self.spills += 1,
            What::Charged if let Some(charge) = event.charge() => {
                self.tokens = self.tokens.saturating_add(charge.usage().total());
                self.money = self.money.saturating_add(charge.money().unwrap_or(0));
            }
            _ => {}
        }
        let state = match (event.what(), event.failure()) {
            (What::AttemptSucceeded, _) => {
                (self.fatal_since, self.failing_since) = (None, None);
                self.times.truncate(TIMES_KEPT - 1);
                event.latency().into_iter().for_each(|it| self.times.push_front(it));
                return;
            }
            (What::AttemptFailed, Some(failure)) => {
                self.failing_since.get_or_insert(now);
                self.last_error = Some(clip(&format!("{failure:#}"), 600));
                // A missing page is no incident. A missing model opens its dedicated breaker.
                if matches!(failure.kind(), Kind::Auth | Kind::QuotaExhausted) {
                    self.fatal_since.get_or_insert(now);
                }
                return;
            }
            (What::Closed, _) => {
                self.circuits.remove(&key());
                return;
            }
            (What::Opened | What::Reopened, _) => State::Open,
            (What::HalfOpened, _) => State::HalfOpen,
            _ => return,
        };
        if event.kind().is_some_and(|kind| kind.category() == Category::Fatal) {
            self.fatal_since.get_or_insert(now);
        }
        if self.circuits.len() < MOST_KEYS || self.circuits.contains_key(&key()) {
            let next_probe = event.wait().and_then(|wait| now.checked_add(wait));
            self.circuits.insert(key(), Circuit { state, next_probe, changed: now });
        }
    }

    pub(crate) fn forget_idle_keys(&mut self, now: Instant) {
        self.circuits.retain(|key, it| key.is_none() || now - it.changed < KEY_FORGOTTEN_AFTER);
    }

    /// The time that `percent` of its latest answers have kept within.
    pub(crate) fn answer_time(&self, percent: usize) -> Option<Duration> {
        let mut times = Vec::from(self.times.clone());
        times.sort_unstable();
        times.get((times.len() * percent).div_ceil(100).checked_sub(1)?).copied()
    }

    /// The worst state of any key.
    pub(crate) fn state(&self) -> State {
        self.circuits.values().map(|circuit| circuit.state).max().unwrap_or(State::Closed)
    }
}

/// Whether the primary has been answering too few of the last 20 calls, and since when.
#[derive(Default)]
pub(crate) struct FallbackUse {
    /// Newest lowest, set for a call that a backup or the default answered.
    recent: u32,
    seen: u32,
    /// The first call and the latest call at which the share was too high.
    pub(crate) above: Option<(Instant, Instant)>,
}

impl FallbackUse {
    const WINDOW: u32 = 20;

    pub(crate) fn record(&mut self, fell_back: bool, threshold: f64, now: Instant) {
        self.recent = ((self.recent << 1) | u32::from(fell_back)) & ((1 << Self::WINDOW) - 1);
        self.seen = Self::WINDOW.min(self.seen + 1);
        let since = self.above.map_or(now, |(since, _)| since);
        self.above = (self.seen >= 5 && self.share() > threshold).then_some((since, now));
    }

    pub(crate) fn share(&self) -> f64 {
        f64::from(self.recent.count_ones()) / f64::from(self.seen.max(1))
    }
}

/// One line of at most `limit` bytes.
pub(crate) fn clip(text: &str, limit: usize) -> String {
    text[..text.floor_char_boundary(limit)].replace(char::is_control, " ")
}
