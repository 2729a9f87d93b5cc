//! One call's way through the gate: its wait, its permit, or its refusal.

use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;

use super::gate::{End, Outlook, Ticket};
use super::{AdmissionHandle, RateLimit};
use crate::call::event::What;
use crate::call::{
    Door, Dropping, Ending, Events, Holdup, Line, Reason, Remark, Run, Setback, Terms, Waiting,
};
use crate::failure::{Delivery, Failure, Kind, Stop, Usage};
use crate::util::after;

const SHORTEST_HINT: Duration = Duration::from_millis(100);

/// One call at one gate.
#[derive(Clone)]
pub(super) struct Arrival {
    pub(super) handle: AdmissionHandle,
    pub(super) estimate: Usage,
    pub(super) run: Option<u64>,
}

impl Door for Arrival {
    fn line(&self) -> &Line {
        self.handle.breaker.line()
    }

    fn opens_at(&self, now: Instant) -> Option<Instant> {
        self.handle.gate().opens_at(self.estimate, now)
    }
}

impl Arrival {
    /// A permit, or else its place in the queue and how long that will probably take. `waited` is the time
    /// that the call has spent in this layer's queue.
    pub(super) fn enter(
        &self,
        waited: Option<Duration>,
        events: &Events,
    ) -> Result<Result<Permit, (Waiting, Duration)>, Failure> {
        let Self { handle, estimate, run } = self;
        handle.breaker.check()?;
        let (now, terms, run) =
            (Instant::now(), Terms::current(), run.unwrap_or_else(Run::current_job));
        let (mut gate, was_held) = (handle.gate(), terms.was_held || waited.is_some());
        let mut line = self.line().lock();
        let ahead = if was_held { (0, 0.0) } else { line.ahead_of(run) };
        // Calls that wait for an outage's end are no reason to keep a probe back.
        let is_first = ahead.0 == 0 || !handle.breaker.admits_freely();
        if gate.opens_at(*estimate, now) == Some(now) && is_first {
            let ticket = gate.admit(*estimate, now);
            return Ok(Ok(Permit { handle: handle.clone(), ticket, end: End::Sent(None) }));
        }
        gate.was_held_back = true;
        let (outlook, usual_time) = (gate.outlook(*estimate, ahead), gate.usual_time());
        let spent = waited.unwrap_or_default();
        let longest = gate.policy.max_queue_wait.saturating_sub(spent);
        let (patience, stop) = match terms.last_start(usual_time, now).map(|at| at - now) {
            Some(in_time) if in_time <= longest => (in_time, Stop::Deadline),
            _ => (longest, Stop::WaitTooLong),
        };
        let is_full = line.len() >= gate.policy.max_queue;
        let hold = |wait| {
            let hold = Holdup::new(Reason::Full, after(now, wait), Some(Arc::new(self.clone())));
            Holdup { run, tokens: estimate.total(), since: hold.since.min(now - spent), ..hold }
        };
        // With somewhere else to go, a call waits only if it knows that the wait is short.
        let worth =
            terms.alternative.patience_for_room().map(|it| it.saturating_sub(spent).min(patience));
        let worth =
            worth.or((terms.is_rival || terms.alternative.is_held).then_some(Duration::ZERO));
        let stays = match worth {
            Some(worth) => {
                outlook.wait < worth && gate.has_place(ahead.0) && !is_full && !terms.is_rival
            }
            None => outlook.wait < patience && (!is_full || line.make_room_for(run)),
        };
        drop(line);
        if stays {
            // It joins while it has the gate, or two threads could both take the queue's last place.
            return Ok(Err((Waiting::new([hold(worth.unwrap_or(patience))]), outlook.wait)));
        }
        drop(gate);
        let holds =
            (worth.is_some() && outlook.wait < patience && !is_full).then(|| hold(patience));
        let (stop, why) = match worth {
            Some(_) => (Stop::BackupWaiting, ""),
            None if is_full => (Stop::WaitTooLong, ", and the queue is full"),
            None => (stop, ""),
        };
        let failure = self.refuse(outlook, usual_time, why).with_stop(stop);
        let gave_way =
            worth.is_some() && (holds.is_some() || terms.alternative.patience_for_room().is_some());
        let holds = holds.into_iter().collect();
        Remark { gave_way, holds, ..Remark::of(Some(Setback::Full)) }.leave(&failure);
        events.emit(What::HeldBack, |event| {
            (event.failure, event.wait) = (Some(&failure), failure.retry_after())
        });
        Err(failure)
    }

    fn refuse(&self, outlook: Outlook, usual_time: Duration, why: &str) -> Failure {
        let (kind, limit, wait) = match outlook.is_paced {
            true => (Kind::RateLimited, "to stay under its rate limit", outlook.wait),
            false => {
                (Kind::Overloaded, "by `max_concurrent`", outlook.wait.saturating_add(usual_time))
            }
        };
        Failure::new(kind)
            .with_message(format!("held back {limit}{why}"))
            .with_delivery(Delivery::NotSent)
            .with_retry_after(wait.max(SHORTEST_HINT))
            .only_this_request()
            .at(&self.handle.name)
            .edit(|facts| (facts.attempts, facts.blamed) = (0, Some(false)))
    }
}

/// A call in the queue. It leaves when this is dropped.
pub(super) struct Queued {
    pub(super) waiting: Option<Waiting>,
    pub(super) joined: Instant,
    handle: AdmissionHandle,
    events: Events,
    /// A request with an effect was handed straight to this layer, and has gone no further.
    pub(super) is_unsent: bool,
}

impl Queued {
    pub(super) fn new(
        arrival: &Arrival,
        expected: Duration,
        is_unsent: bool,
        events: &Events,
    ) -> Self {
        events.emit(What::Queued, |event| event.wait = Some(expected));
        arrival.handle.gate().queued += 1;
        let (handle, events) = (arrival.handle.clone(), events.clone());
        Self { waiting: None, joined: Instant::now(), handle, events, is_unsent }
    }

    /// The time that it has waited, once it should try the gate again.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Duration> {
        if let Some(waiting) = &mut self.waiting {
            ready!(waiting.poll(cx));
        }
        self.waiting = None;
        Poll::Ready(self.joined.elapsed())
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.handle.gate().queued -= 1;
        self.events.emit(What::LeftQueue, |event| event.wait = Some(self.joined.elapsed()));
        if self.is_unsent && self.waiting.is_some() {
            Dropping::note_unsent();
        }
    }
}

/// One admitted attempt. However it ends, even by being dropped, its place is freed.
pub(super) struct Permit {
    handle: AdmissionHandle,
    ticket: Ticket,
    end: End,
}

impl Permit {
    pub(super) fn learn(&self, limits: &[RateLimit]) {
        if !limits.is_empty() {
            self.handle.change(|gate, now| gate.learn(&self.ticket, limits, now));
        }
    }

    pub(super) fn end(mut self, ending: Ending<'_>) {
        self.end = match ending {
            Ending::Succeeded(usage) => End::Sent(usage),
            Ending::Failed(failure) => match failure.facts().likely_delivery {
                Delivery::NotSent => End::Unsent,
                Delivery::Rejected => End::Sent(Some(failure.usage().unwrap_or_default())),
                _ => End::Sent(failure.usage()),
            },
            Ending::Abandoned => End::Sent(None),
        };
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.handle.change(|gate, now| gate.release(&self.ticket, self.end, now));
    }
}
