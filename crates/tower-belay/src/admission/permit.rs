//! One call's way through the gate: its wait, its permit, or its refusal.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use super::gate::{Arrival, End, Entry, Refusal, Ticket};
use super::queue::Place;
use super::{AdmissionHandle, RateLimit};
use crate::call::event::What;
use crate::call::{
    Cutoff, Dropping, Ending, Events, OwnTime, POLLED_AFTER_END, Remark, Run, Setback, Terms,
};
use crate::failure::{Delivery, Failure, Kind, Stop, Usage};
use crate::util::{after, earliest};

const SHORTEST_HINT: Duration = Duration::from_millis(100);

impl AdmissionHandle {
    pub(super) fn arrive(
        &self,
        run: Option<u64>,
        estimate: Option<Usage>,
        events: &Events,
    ) -> Result<Result<Permit, Waiting>, Failure> {
        let (now, attempt) = (Instant::now(), Terms::current());
        let (run, end) =
            (run.unwrap_or_else(Run::current_job), earliest(attempt.deadline(), Cutoff::current()));
        let mut gate = self.gate();
        if estimate.is_none() && gate.policy.tokens_per_minute.is_some() {
            return Err(Failure::unmeterable(
                "`tokens_per_minute` needs a meter that counts tokens",
            ));
        }
        // The attempt itself needs some of the time that is left.
        let left = end.map_or(Duration::MAX, |end| end - now);
        let in_time = left - gate.usual_time.unwrap_or_default().min(left / 2);
        let worth_waiting = attempt.alternative.patience_for_room();
        let (patience, stop) = match (gate.policy.max_queue_wait, worth_waiting) {
            (longest, Some(worth)) => (worth.min(longest).min(in_time), Stop::BackupWaiting),
            (longest, None) if longest < in_time => (longest, Stop::WaitTooLong),
            _ => (in_time, Stop::Deadline),
        };
        let may_spill = worth_waiting.is_some();
        let entry = gate.arrive(
            &Arrival { run, estimate: estimate.unwrap_or_default(), patience, may_spill },
            now,
        );
        drop(gate);
        match entry {
            Entry::Admitted(ticket) => Ok(Ok(self.permit(ticket))),
            Entry::Refused(refusal) => Err(self.refuse(refusal, stop, events)),
            Entry::Queued(place, wait) => {
                events.emit(What::Queued, |event| event.wait = Some(wait));
                let (handle, events, leaves_at) =
                    (self.clone(), events.clone(), after(now, patience));
                let timer = Box::pin(sleep_until(leaves_at));
                Ok(Err(Waiting {
                    handle,
                    events,
                    place: Some(place),
                    joined: now,
                    leaves_at,
                    stop,
                    timer,
                    is_first_hand: false,
                    _own_time: OwnTime::until(leaves_at),
                }))
            }
        }
    }

    fn permit(&self, ticket: Ticket) -> Permit {
        Permit { handle: self.clone(), ticket, end: End::Sent(None) }
    }

    fn refuse(&self, refusal: Refusal, stop: Stop, events: &Events) -> Failure {
        let (kind, limit) = match refusal.is_paced {
            true => (Kind::RateLimited, "held back to stay under its rate limit"),
            false => (Kind::Overloaded, "held back by `max_concurrent`"),
        };
        let (stop, full) = match refusal.queue_is_full && stop != Stop::BackupWaiting {
            true => (Stop::WaitTooLong, ", and the queue is full"),
            false => (stop, ""),
        };
        let usual_time = self.gate().usual_time.filter(|_| !refusal.is_paced).unwrap_or_default();
        let failure = Failure::new(kind)
            .with_message(format!("{limit}{full}"))
            .with_delivery(Delivery::NotSent)
            .with_retry_after(refusal.wait.saturating_add(usual_time).max(SHORTEST_HINT))
            .with_stop(stop)
            .only_this_request()
            .at(&self.name)
            .edit(|facts| (facts.attempts, facts.blamed) = (0, Some(false)));
        Remark { setback: Some(Setback::Full), gave_way: stop == Stop::BackupWaiting }
            .leave(&failure);
        events.emit(What::HeldBack, |event| {
            (event.failure, event.wait) = (Some(&failure), failure.retry_after())
        });
        failure
    }
}

/// A place in the queue, which is given up if it is dropped.
pub(super) struct Waiting {
    handle: AdmissionHandle,
    events: Events,
    place: Option<Place>,
    joined: Instant,
    leaves_at: Instant,
    stop: Stop,
    timer: Pin<Box<Sleep>>,
    pub(super) is_first_hand: bool,
    _own_time: OwnTime,
}

impl Waiting {
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Permit, Failure>> {
        let place = self.place.expect(POLLED_AFTER_END);
        let decision = loop {
            let (now, mut gate) = (Instant::now(), self.handle.gate());
            let look_again = match gate.poll(place, cx.waker(), now) {
                Ok(decision) => break decision,
                Err(_) if now >= self.leaves_at => break Err(gate.leave(place, now)),
                Err(at) => at.map_or(self.leaves_at, |at| at.min(self.leaves_at)),
            };
            drop(gate);
            self.timer.as_mut().reset(look_again);
            ready!(self.timer.as_mut().poll(cx));
        };
        self.left();
        let refused = |refusal| self.handle.refuse(refusal, self.stop, &self.events);
        Poll::Ready(decision.map(|ticket| self.handle.permit(ticket)).map_err(refused))
    }

    fn left(&mut self) {
        self.place = None;
        self.events.emit(What::LeftQueue, |event| event.wait = Some(self.joined.elapsed()));
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if let Some(place) = self.place {
            self.handle.gate().leave(place, Instant::now());
            self.left();
            if self.is_first_hand {
                Dropping::note_unsent();
            }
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
            self.handle.gate().learn(&self.ticket, limits, Instant::now());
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
        self.handle.gate().release(&self.ticket, self.end, Instant::now());
    }
}
