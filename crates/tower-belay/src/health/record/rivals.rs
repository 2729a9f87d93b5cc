//! When an attempt that has no answer is given a rival.

use std::time::Duration;

use tokio::time::Instant;

use super::Record;
use crate::health::State;
use crate::health::attempt::{Rival, Ticket};
use crate::health::outage::{Cause, Outage};
use crate::health::timing::NEVER_LATE;
use crate::util::after;

/// The part of the time to its deadline that an attempt has before a backup is asked too. It is
/// under the half at which a fallback would act by itself.
const BEFORE_A_BACKUP: f32 = 0.48;

/// What each attempt earns as it ends, what a backend starts with, and the most that it can save.
const ANY: [f32; 3] = [0.1, 10.0, 200.0];
const NEEDLESS: [f32; 3] = [0.01, 3.0, 10.0];
/// The attempts that it takes to make up for one that was futile.
const FUTILE: i32 = 500;

/// Keeps rivals to a tenth of the traffic, and needless ones to a hundredth.
pub(super) struct RivalAllowance {
    any: f32,
    needless: f32,
    /// Below zero while retries have been answered.
    futile: i32,
}

impl Default for RivalAllowance {
    fn default() -> Self {
        Self { any: ANY[1], needless: NEEDLESS[1], futile: 0 }
    }
}

impl RivalAllowance {
    pub(super) fn earn(&mut self) {
        // Savings would all go at once to the attempts that were denied meanwhile.
        self.any = (self.any + ANY[0]).min(if self.needless > 0.0 { ANY[2] } else { 1.0 });
        self.needless = (self.needless + NEEDLESS[0]).min(NEEDLESS[2]);
        self.futile = self.futile - i32::from(self.futile > 0);
    }

    /// The rival of `ticket`, if it has one, has turned out to be of no use.
    pub(super) fn was_needless(&mut self, ticket: &mut Ticket) {
        if let Rival::Overdue(_) = ticket.rival {
            (self.needless, ticket.rival) = (self.needless - 1.0, Rival::Needless);
        }
    }

    /// A second request has failed late too, and the backend may still be at work on both.
    pub(super) fn was_futile(&mut self) {
        self.futile = (self.futile + FUTILE).min(FUTILE * 4);
    }

    pub(super) fn was_worthwhile(&mut self) {
        self.futile = (self.futile - FUTILE).max(-FUTILE * 4);
    }

    pub(super) fn has_been_futile(&self) -> bool {
        self.futile > FUTILE
    }

    fn try_spend(&mut self) -> bool {
        let has_room = self.any >= 1.0 && self.needless > 0.0 && !self.has_been_futile();
        self.any -= f32::from(u8::from(has_room));
        has_room
    }
}

impl Record {
    /// Whether the attempt should have a rival, once it is due for one, and when to ask again.
    pub(in crate::health) fn look(
        &mut self,
        ticket: &mut Ticket,
        deadline: Option<Instant>,
        now: Instant,
    ) -> (Option<bool>, Instant) {
        let (started, is_stream) = (ticket.started.unwrap_or(now), ticket.signs.is_stream);
        let (age, overdue) =
            (now - started, self.timing.overdue_after(is_stream, ticket.caller.has_backup));
        // An attempt is left alone for as long as most answers take.
        let usual =
            self.timing.usual(is_stream).map_or(NEVER_LATE * 4, |it| it.within(75).max(NEVER_LATE));
        let (mut due, rival) = self.rival_due(ticket, usual, overdue, now);
        if let Some(deadline) = deadline.filter(|_| ticket.caller.has_backup) {
            due = due.min((deadline - started).mul_f32(BEFORE_A_BACKUP));
        }
        // Nothing has shown that a backend which has never answered is only taking its time.
        let is_free = rival == Rival::Diverted
            || (!self.has_answered && ticket.caller.has_backup && deadline.is_some());
        match ticket.rival {
            Rival::None if age >= due && (is_free || self.rivals.try_spend()) => {
                ticket.rival = rival;
                self.timing.note_race(ticket.number, now);
            }
            Rival::Overdue(since) if now - since > overdue => self.rivals.was_needless(ticket),
            _ => {}
        }
        if ticket.rival != Rival::None {
            return (Some(true), now + (age / 4).clamp(NEVER_LATE * 2, NEVER_LATE * 10));
        }
        let next = (started + usual).max(now + (age / 16).max(NEVER_LATE / 5));
        if age < due { (None, next.min(after(started, due))) } else { (Some(false), next) }
    }

    /// The age at which the attempt needs a rival, and why.
    fn rival_due(
        &self,
        ticket: &Ticket,
        usual: Duration,
        overdue: Duration,
        now: Instant,
    ) -> (Duration, Rival) {
        let (timing, has_backup) = (&self.timing, ticket.caller.has_backup);
        let hung = timing.hung_after(ticket.signs.is_stream);
        let is_overdue = ticket.started.is_some_and(|it| now - it >= overdue);
        // Another member of the pool has failed this call, and is still a better hope than this one.
        let may_go_back = timing.pool.is_some() && ticket.caller.follows_failure;
        match &self.outage {
            Some(outage) if (has_backup || may_go_back) && self.hangs(outage) => {
                match ticket.is_probe {
                    true if outage.is_patient_with(ticket.number) => {
                        (hung.max((outage.review.1 - outage.since) / 10), Rival::Diverted)
                    }
                    true => (outage.head_start, Rival::Diverted),
                    false => (usual, Rival::Diverted),
                }
            }
            _ if has_backup && !timing.is_overtaken(ticket.number) && timing.is_slow(now) => {
                match timing.needs_a_race(ticket.number, overdue, now) {
                    true => (usual, Rival::Diverted),
                    false => (Duration::MAX, Rival::Overdue(now)),
                }
            }
            _ if has_backup => (overdue, Rival::Overdue(now)),
            // More load is no cure for a lone backend that is slow for everybody.
            _ if is_overdue && (self.state() == State::Open || timing.is_slow(now)) => {
                (Duration::MAX, Rival::None)
            }
            _ if timing.is_overtaken(ticket.number) => (overdue, Rival::Overdue(now)),
            _ => (overdue.max(hung), Rival::Overdue(now)),
        }
    }

    /// Whether a caller is likely to wait long for nothing.
    fn hangs(&self, outage: &Outage) -> bool {
        match outage.cause {
            Cause::Down(failure) => self.timing.so_far(97) < failure && failure > NEVER_LATE * 4,
            cause => cause == Cause::Slow,
        }
    }
}
