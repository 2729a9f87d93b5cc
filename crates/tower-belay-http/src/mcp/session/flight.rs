//! One request in flight, over all its attempts, and the clock of each.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tower_belay::{Failure, Kind};

use crate::mcp::message::RpcMessage;
use crate::wire::lock;

pub(in crate::mcp) struct Flight {
    pub(in crate::mcp) cancelled: CancellationToken,
    cancellation: OnceLock<RpcMessage>,
    /// Another request in flight has its id.
    pub(in crate::mcp) shares_id: bool,
    /// Its latest attempt has reached a server, which has not turned it down.
    may_have_run: AtomicBool,
    signs: Mutex<Signs>,
}

#[derive(Default)]
struct Signs {
    attempts: u32,
    began: Option<Instant>,
    /// How often a server has crashed while it owed this request an answer.
    crashes: u32,
    /// Its latest progress, or the end of a question.
    latest: Option<Instant>,
    highest_progress: Option<f64>,
    is_acknowledged: bool,
    /// Its client has seen its stream end with no answer, and is meant to resume it.
    is_interrupted: bool,
    /// How many questions are open, and since when there have been any.
    asking: Option<(u32, Instant)>,
    paused: Duration,
}

impl Flight {
    pub(super) fn new(shares_id: bool) -> Self {
        let (cancelled, cancellation, may_have_run, signs) = Default::default();
        Self { cancelled, cancellation, shares_id, may_have_run, signs }
    }

    pub(in crate::mcp) fn cancel(&self, cancellation: RpcMessage) {
        _ = self.cancellation.set(cancellation);
        self.cancelled.cancel();
    }

    pub(in crate::mcp) fn cancellation(&self) -> Option<&RpcMessage> {
        self.cancellation.get()
    }

    pub(in crate::mcp) fn may_have_run(&self) -> bool {
        self.may_have_run.load(Relaxed)
    }

    pub(in crate::mcp) fn set_may_have_run(&self, may_have_run: bool) {
        self.may_have_run.store(may_have_run, Relaxed);
    }

    /// Says whether it is the first.
    pub(in crate::mcp) fn begin_attempt(&self) -> bool {
        self.set_may_have_run(true);
        let mut signs = lock(&self.signs);
        signs.attempts += 1;
        signs.began.get_or_insert_with(Instant::now);
        signs.attempts == 1
    }

    /// Since its first attempt.
    pub(in crate::mcp) fn age(&self) -> Duration {
        lock(&self.signs).began.map(|it| it.elapsed()).unwrap_or_default()
    }

    pub(in crate::mcp) fn crashes(&self) -> u32 {
        lock(&self.signs).crashes
    }

    pub(in crate::mcp) fn note_crash(&self) {
        lock(&self.signs).crashes += 1;
    }

    /// Says whether the client may be told: progress must rise, though a retry starts over.
    pub(super) fn note_progress(&self, value: Option<f64>) -> bool {
        let mut signs = lock(&self.signs);
        let has_risen = value > signs.highest_progress;
        signs.latest = Some(Instant::now());
        signs.highest_progress = if has_risen { value } else { signs.highest_progress };
        has_risen || signs.attempts <= 1
    }

    /// Says whether it is the first time.
    pub(super) fn note_acknowledged(&self) -> bool {
        !std::mem::replace(&mut lock(&self.signs).is_acknowledged, true)
    }

    pub(in crate::mcp) fn is_acknowledged(&self) -> bool {
        lock(&self.signs).is_acknowledged
    }

    pub(in crate::mcp) fn note_interrupted(&self) {
        lock(&self.signs).is_interrupted = true;
    }

    pub(in crate::mcp) fn is_interrupted(&self) -> bool {
        lock(&self.signs).is_interrupted
    }

    pub(super) fn stop_clock(&self) {
        lock(&self.signs).asking.get_or_insert((0, Instant::now())).0 += 1;
    }

    pub(super) fn start_clock(&self) {
        let mut signs = lock(&self.signs);
        match signs.asking.take() {
            Some((1, since)) => {
                signs.paused += since.elapsed();
                signs.latest = Some(Instant::now());
            }
            more => signs.asking = more.map(|(open, since)| (open - 1, since)),
        }
    }

    /// Ends once an attempt that begins now has shown no progress for `timeout`, or has taken `ceiling`.
    pub(in crate::mcp) async fn time_out(&self, timeout: Duration, ceiling: Duration) -> Failure {
        let (start, paused_before) = (Instant::now(), lock(&self.signs).paused);
        let ceiling = ceiling.max(timeout);
        let mut wait = timeout;
        loop {
            sleep(wait).await;
            let signs = lock(&self.signs);
            let silent = signs.latest.map_or(start, |it| it.max(start)).elapsed();
            let taken = start.elapsed().saturating_sub(signs.paused - paused_before);
            let why = match signs.asking {
                None if silent >= timeout => ("the server gave no answer in", timeout),
                None if taken >= ceiling => ("the server had not finished after", ceiling),
                None => {
                    wait = (timeout - silent).min(ceiling - taken);
                    continue;
                }
                Some(_) => {
                    wait = timeout.max(Duration::from_millis(100));
                    continue;
                }
            };
            let why = format!("{} {}", why.0, humantime::format_duration(why.1));
            return Failure::new(Kind::Timeout).with_message(why);
        }
    }
}
