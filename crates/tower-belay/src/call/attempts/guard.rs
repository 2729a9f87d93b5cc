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
use crate::call::context::{Dropping, ambient};
use crate::failure::{Delivery, Failure, Kind, Stop};

/// The keyed requests inside a call that may have run, each known by its key and its backends.
///
/// A handler may be repeated after them, but it may make up new keys. So until it has sent each of
/// them again, it may send no other.
#[derive(Default)]
pub(super) struct Keys {
    /// How many times the latest attempt has sent each.
    sent: HashMap<Keyed, u32>,
    not_yet_resent: HashSet<Keyed>,
    released: HashSet<Keyed>,
}

/// Hashes of a request's key, and of the way to its backend from the call that remembers it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Keyed {
    key: u64,
    route: u64,
    /// A layer on that way has claimed the same request.
    is_nested: bool,
}

/// Why a request must not be sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Barred {
    /// Another attempt has had effects, or is having them.
    ByAnother,
    /// Its key may have run on another backend.
    Elsewhere,
    /// Its key is new, and may stand for a request that has not yet been sent again.
    ForNow,
}

impl Barred {
    #[cold]
    pub(super) fn failure(self) -> Failure {
        let failure = Failure::new(Kind::InvalidRequest).with_message(match self {
            Self::ByAnother => "not sent, as another attempt at the call may have had this effect",
            Self::Elsewhere => "not sent, as its key may have run on another backend",
            Self::ForNow => {
                "not sent, as an earlier attempt may have had this effect under another key"
            }
        });
        failure.with_delivery(Delivery::NotSent).with_stop(Stop::NotReplayable).unattempted()
    }
}

impl Keys {
    /// Whether the request may have run before.
    fn claim(&mut self, request: Keyed) -> Result<bool, Barred> {
        let is_resent = self.not_yet_resent.remove(&request);
        let is_repeat = is_resent || self.sent.contains_key(&request);
        if !is_repeat && !self.not_yet_resent.is_empty() {
            let is_known = self.not_yet_resent.iter().any(|it| it.key == request.key);
            return Err(if is_known { Barred::Elsewhere } else { Barred::ForNow });
        }
        // What an earlier attempt sent is never taken back.
        *self.sent.entry(request).or_default() += 1 + u32::from(is_resent);
        Ok(is_repeat)
    }

    /// Whether it goes where another request with its key was turned down, before that one ran
    /// elsewhere. In a later attempt, the two could not be told apart.
    fn is_ambiguous(&self, request: Keyed) -> bool {
        let is_other = |it: &Keyed| it.key == request.key && *it != request && !it.is_nested;
        !request.is_nested && self.released.contains(&request) && self.sent.keys().any(is_other)
    }

    fn release(&mut self, request: Keyed) {
        self.released.insert(request);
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
        let has_keys = || self.rare.as_ref().is_some_and(|it| !it.keys.is_empty());
        (self.once > 0 || has_keys()).then_some(self.owner)
    }

    /// Lets `attempt` send again the keyed requests of the attempts before it.
    pub(super) fn hand_keys_to(&mut self, attempt: u32) {
        if let Some(keys) = self.rare.as_mut().map(|it| &mut it.keys).filter(|_| self.once == 0) {
            keys.not_yet_resent.extend(keys.sent.drain().map(|(request, _)| request));
            self.owner = attempt;
        }
    }

    fn claim(&mut self, attempt: u32, keyed: Option<Keyed>) -> Result<bool, Barred> {
        // A rival, or a task that an earlier attempt left behind, has got there first.
        if self.actor().is_some_and(|actor| actor != attempt) {
            return Err(Barred::ByAnother);
        }
        self.owner = attempt;
        if let Some(request) = keyed {
            let keys = &mut self.rare.get_or_insert_default().keys;
            self.once += u32::from(keys.is_ambiguous(request));
            return keys.claim(request);
        }
        self.once += 1;
        Ok(false)
    }

    fn release(&mut self, keyed: Option<Keyed>) {
        match (keyed, &mut self.rare) {
            (None, _) => self.once = self.once.saturating_sub(1),
            (Some(request), Some(rare)) => rare.keys.release(request),
            (Some(_), None) => {}
        }
    }
}

/// A request with an effect, on its way to one backend.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub(super) effect: &'a Effect,
    pub(super) name: Option<&'a str>,
    pub(super) backend: u32,
}

impl Claim<'_> {
    /// Claims it in every attempt around it, or in none. Says whether it may have run before.
    pub(super) fn take(self) -> Result<bool, Barred> {
        let mut claimed = Ok(false);
        ambient::frames(|frames| {
            let refused = self.enclosing(frames).position(|(frame, keyed)| {
                let here = frame.record.edit(|record| record.claim(frame.attempt, keyed));
                claimed = here.map(|is_repeat| is_repeat || claimed == Ok(true));
                here.is_err()
            });
            for (frame, keyed) in self.enclosing(frames).take(refused.unwrap_or(0)) {
                frame.record.edit(|record| record.release(keyed));
            }
        });
        claimed
    }

    /// For a request that is over, and may have run.
    pub(super) fn confirm(self) {
        ambient::frames(|frames| {
            self.enclosing(frames)
                .for_each(|(frame, _)| frame.record.edit(|it| it.has_acted = true));
        });
    }

    pub(super) fn release(self) {
        ambient::frames(|frames| {
            for (frame, keyed) in self.enclosing(frames) {
                frame.record.edit(|record| record.release(keyed));
            }
        });
    }

    /// The attempts around it, nearest first, each with what it knows a keyed request by.
    fn enclosing(self, frames: &mut [Frame]) -> impl Iterator<Item = (&mut Frame, Option<Keyed>)> {
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        let keyed = self.effect.key().map(|key| Keyed {
            key: hasher.hash_one(key),
            route: hasher.hash_one((self.name, self.backend)),
            is_nested: false,
        });
        let outermost = frames.iter().rposition(|frame| frame.hides_effects).unwrap_or(0);
        frames[outermost..].iter_mut().rev().scan(keyed, move |keyed, frame| {
            if let Some(keyed) = keyed {
                keyed.route = hasher.hash_one((keyed.route, frame.backend));
                keyed.is_nested |= frame.key == self.effect.key();
            }
            Some((frame, *keyed))
        })
    }
}

/// For work whose result you store, so that the layers outside may repeat the call around it.
///
/// No layer repeats a call inside which an [`Effect::Once`] request may have taken effect. This
/// hides such requests from them, and keyed ones too. If `work` fails after one, its failure is
/// [in doubt](Failure::is_in_doubt). A checkpoint does this for each step.
pub async fn deduplicated<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    // It is declared first, so that it is dropped after `work`.
    let _hidden = HiddenClaims;
    let (mut work, mut record) = (pin!(work), SharedRecord::default());
    let result = poll_fn(|cx| {
        let outer = ambient::frames(|frames| {
            frames.last().map(|it| (it.terms, it.key.clone(), it.effect_of))
        });
        let (terms, key, effect_of) = outer.unwrap_or_default();
        let frame = |frame: &mut Frame| {
            (frame.terms, frame.key, frame.effect_of) = (terms, key, effect_of);
            (frame.attempt, frame.backend, frame.hides_effects) = (1, 0, true);
        };
        record.enter(frame, || work.as_mut().poll(cx))
    })
    .await;
    record.pass_on_unanswered(None);
    result.map_err(|failure| match record.read(Record::actor) {
        Some(_) => failure.after_effect(),
        None => failure,
    })
}

/// Claims that the attempts outside never saw must not be taken back from them.
struct HiddenClaims;

impl Drop for HiddenClaims {
    fn drop(&mut self) {
        Dropping::note(|it| it.unsent_claims = 0);
    }
}
