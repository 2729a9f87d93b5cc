//! Keeps a side effect from being repeated by any layer around it.
//!
//! Before a request with an effect is sent, it is claimed in every attempt that encloses it. The
//! claim is taken back only on evidence that the request did not run. A call's error cannot be
//! trusted with that: it may be a string, or come from a later step.

use std::collections::{HashMap, HashSet};
use std::future::poll_fn;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::pin::pin;

use super::frame::{Frame, Record, SharedRecord};
use crate::call::Effect;
use crate::call::context::{Terms, ambient};
use crate::failure::{Delivery, Failure, Kind, Stop};

/// The keyed requests inside a call that may have run, each known by its key and its backends.
///
/// A handler may be repeated after them, but it may make up new keys. So until it has sent each of
/// them again, it may send no other.
#[derive(Default)]
pub(super) struct Keys {
    /// The latest attempt to have sent any.
    attempt: u32,
    /// How many times it has sent each.
    sent: HashMap<u64, u32>,
    not_yet_resent: HashSet<u64>,
}

impl Keys {
    /// Whether the request may have run before, or `None` if it must not be sent.
    fn claim(&mut self, attempt: u32, request: u64) -> Option<bool> {
        let is_repeat = self.sent.contains_key(&request) || self.not_yet_resent.contains(&request);
        let is_up_to_date = attempt == self.attempt && self.not_yet_resent.is_empty();
        if !(self.is_empty() || is_up_to_date || (is_repeat && attempt >= self.attempt)) {
            return None;
        }
        if std::mem::replace(&mut self.attempt, attempt) != attempt {
            self.not_yet_resent.extend(self.sent.drain().map(|(request, _)| request));
        }
        *self.sent.entry(request).or_default() +=
            1 + u32::from(self.not_yet_resent.remove(&request));
        Some(is_repeat)
    }

    fn release(&mut self, request: u64) {
        match self.sent.get_mut(&request) {
            Some(1) => _ = self.sent.remove(&request),
            Some(times) => *times -= 1,
            None => {}
        }
    }

    fn is_empty(&self) -> bool {
        self.sent.is_empty() && self.not_yet_resent.is_empty()
    }
}

impl Record {
    /// The attempt whose requests may have had an effect.
    #[inline]
    pub(super) fn actor(&self) -> Option<u32> {
        let keyed = || self.rare.as_ref().map(|it| &it.keys).filter(|it| !it.is_empty());
        if self.once > 0 { Some(self.owner) } else { keyed().map(|keys| keys.attempt) }
    }

    fn claim(&mut self, attempt: u32, keyed: Option<u64>) -> Option<bool> {
        // A rival, or a task that an earlier attempt left behind, has got there first.
        if self.once > 0 && self.owner != attempt {
            return None;
        }
        if let Some(request) = keyed {
            return self.rare.get_or_insert_default().keys.claim(attempt, request);
        }
        (self.once, self.owner) = (self.once + 1, attempt);
        Some(false)
    }

    fn release(&mut self, keyed: Option<u64>) {
        match (keyed, &mut self.rare) {
            (None, _) => self.once = self.once.saturating_sub(1),
            (Some(request), Some(rare)) => rare.keys.release(request),
            (Some(_), None) => {}
        }
    }
}

/// The attempts around a request, nearest first, each with what it knows a keyed request by.
fn enclosing<'a>(
    frames: &'a mut [Frame],
    effect: &Effect,
    backend: u32,
) -> impl Iterator<Item = (&'a mut Frame, Option<u64>)> {
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let keyed = effect.key().map(|key| hasher.hash_one((key, backend)));
    let outermost = frames.iter().rposition(|frame| frame.hides_effects).unwrap_or(0);
    frames[outermost..].iter_mut().rev().scan(keyed, move |keyed, frame| {
        *keyed = keyed.map(|inner| hasher.hash_one((inner, frame.backend)));
        Some((frame, *keyed))
    })
}

/// Claims a request in every attempt around it, or in none. Says whether it may have run before.
pub(super) fn claim(effect: &Effect, backend: u32) -> Result<bool, Failure> {
    let claimed = ambient::frames(|frames| {
        let mut is_repeat = false;
        let refused = enclosing(frames, effect, backend).position(|(frame, keyed)| {
            let claimed = frame.record.edit(|record| record.claim(frame.attempt, keyed));
            claimed.map(|before| is_repeat |= before).is_none()
        });
        for (frame, keyed) in enclosing(frames, effect, backend).take(refused.unwrap_or(0)) {
            frame.record.edit(|record| record.release(keyed));
        }
        refused.is_none().then_some(is_repeat)
    });
    claimed.ok_or_else(|| {
        refusal(
            "another attempt at the call around it may have had this effect, or used another key",
        )
    })
}

pub(super) fn release(effect: &Effect, backend: u32) {
    ambient::frames(|frames| {
        for (frame, keyed) in enclosing(frames, effect, backend) {
            frame.record.edit(|record| record.release(keyed));
        }
    });
}

#[cold]
pub(super) fn refusal(why: &'static str) -> Failure {
    let failure = Failure::new(Kind::InvalidRequest).with_message(why);
    failure.with_delivery(Delivery::NotSent).with_stop(Stop::NotReplayable).unattempted()
}

/// For work whose result you store, so that the layers outside may repeat the call around it.
///
/// No layer repeats a call inside which an [`Effect::Once`] request may have taken effect. This
/// hides such requests from them, and keyed ones too. If `work` fails after one, its failure is
/// [in doubt](Failure::is_in_doubt). A checkpoint does this for each step.
pub async fn deduplicated<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let (mut work, mut record) = (pin!(work), SharedRecord::default());
    let frame = |record| {
        let outer =
            ambient::frames(|frames| frames.last().map(|it| (it.key.clone(), it.effect_of)));
        let (key, effect_of) = outer.unwrap_or_default();
        Frame {
            terms: Terms::current(),
            key,
            effect_of,
            attempt: 1,
            backend: 0,
            hides_effects: true,
            record,
        }
    };
    let result = poll_fn(|cx| record.enter(frame, || work.as_mut().poll(cx))).await;
    result.map_err(|failure| match record.read(Record::actor) {
        Some(_) => failure.in_doubt(),
        None => failure,
    })
}
