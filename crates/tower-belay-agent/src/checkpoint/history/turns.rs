//! Which turns a run has taken, and which of them a resumed model has replaced.

use std::collections::HashSet;

use super::{History, TurnsPast};
use crate::checkpoint::Enclosing;
use crate::checkpoint::record::Origin;

impl History {
    pub(super) fn turn(&mut self, origin: &Origin) -> &mut TurnsPast {
        self.last_order = self.last_order.max(origin.order.0);
        for (step, result) in origin.after.iter().cloned() {
            let own = (origin.order.0, origin.turn.clone());
            let first =
                self.followers.entry(step).or_default().entry(result).or_insert(own.clone());
            *first = own.min(first.clone());
        }
        let new = || TurnsPast { order: origin.order.0, ..TurnsPast::default() };
        let turn = self.turns.entry(origin.turn.clone()).or_insert_with(new);
        turn.order = turn.order.min(origin.order.0);
        if origin.calls.is_some() {
            turn.reply.clone_from(&origin.reply);
            turn.within = Some(origin.within.clone());
        }
        turn.calls = origin.calls.clone().or(turn.calls.take());
        turn
    }

    /// The name under which an earlier process took this very reply, after the same step, or else `name`.
    pub(crate) fn known_name(&self, name: &str, reply: &str, trail: &[(String, String)]) -> String {
        let first = trail.last().and_then(|(step, result)| self.followers.get(step)?.get(result));
        let is_it = |known: &&str| {
            !self.turns.contains_key(name)
                && self.turns.get(*known).is_some_and(|it| it.reply == reply && !it.is_completed)
        };
        first.map(|(_, known)| &**known).filter(is_it).unwrap_or(name).into()
    }

    /// The origin for a turn's rows, and the digest of the calls that it had before. `None` if its
    /// name is another turn's: one in another step, or one with other calls that this process has completed.
    pub(crate) fn begin(&mut self, name: &str, calls: &str) -> Option<(Origin, Option<String>)> {
        let order = self.turns.get(name).map_or(self.last_order + 1, |it| it.order);
        let within = Enclosing::current().map(|it| it.step.clone()).unwrap_or_default();
        let origin = Origin { turn: name.into(), within, order: (order, 0), ..Origin::default() };
        let past = self.turn(&origin);
        let is_another = *past.within.get_or_insert_with(|| origin.within.clone()) != origin.within
            || (past.is_completed && past.calls.as_ref().is_some_and(|it| it != calls));
        (!is_another).then(|| (origin, past.calls.clone()))
    }

    /// Notes the turns that followed other results of the steps on `trail`. It says whether the conversation has any.
    pub(crate) fn note_replaced(&mut self, turn: &Origin, trail: &[(String, String)]) -> bool {
        let replaced = trail.iter().flat_map(|(step, result)| {
            let followers = self.followers.get(step).into_iter().flatten();
            followers.filter(move |it| it.0 != result).map(|(_, (order, _))| *order)
        });
        let first = replaced.chain(self.replaced_from.get(&turn.within).copied()).min();
        self.replaced_from.extend(first.map(|it| (turn.within.clone(), it)));
        first.is_some()
    }

    pub(crate) fn note_met(&mut self, turn: &Origin, calls: impl Iterator<Item = String>) {
        let replaced = self.replaced_from.get(&turn.within).copied().unwrap_or(u64::MAX);
        let (first, met) =
            self.met.entry(turn.within.clone()).or_insert((u64::MAX, HashSet::new()));
        *first = turn.order.0.min(replaced).min(*first);
        met.extend(calls);
    }

    /// Whether the conversation of `turn` once had the call `content` in the turn `asked_in`, and has
    /// been taken again from there or earlier without it. The model then does not know of that call.
    pub(crate) fn has_lost(&self, content: &str, asked_in: &str, turn: &Origin) -> bool {
        let past = self.turns.get(asked_in).filter(|it| it.within.as_ref() == Some(&turn.within));
        let lost = past.zip(self.met.get(&turn.within));
        lost.is_some_and(|(past, (first, met))| past.order >= *first && !met.contains(content))
    }

    /// The name that a turn had when it first followed its latest step.
    pub(crate) fn first_name<'a>(&'a self, turn: &'a Origin) -> &'a str {
        let followers = turn.after.last().and_then(|(step, _)| self.followers.get(step));
        followers.and_then(|it| it.values().min()).map_or(&turn.turn, |(_, name)| name)
    }

    /// The conversation in `step` is taken again from its start, as if by another process.
    pub(in crate::checkpoint) fn begin_again(&mut self, step: &str) {
        if self.met.remove(step).is_none() {
            return;
        }
        self.replaced_from.remove(step);
        for turn in self.turns.values_mut().filter(|it| it.within.as_deref() == Some(step)) {
            turn.is_paused &= !std::mem::take(&mut turn.is_completed);
        }
        for effect in self.effects.values_mut().filter(|it| it.origin.within == step) {
            effect.is_current = false;
        }
    }

    pub(crate) fn complete(&mut self, turn: &Origin) {
        self.turn(turn).is_completed = true;
    }

    /// Whether this process has completed that turn, or a later one of its conversation.
    pub(in crate::checkpoint) fn has_completed_since(&self, turn: &Origin) -> bool {
        let mut own = self.turns.values().filter(|it| it.within.as_ref() == Some(&turn.within));
        own.any(|it| it.is_completed && it.order >= turn.order.0)
    }

    pub(crate) fn note_paused(&mut self, turn: &Origin) {
        self.turn(turn).is_paused = true;
    }

    pub(in crate::checkpoint) fn has_paused_turn(&self) -> bool {
        self.turns.values().any(|it| it.is_paused && !it.is_completed)
    }
}
