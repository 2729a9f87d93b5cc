//! Which effects a run may have had, and which calls they answer.

use std::collections::BTreeSet;

use super::{EffectsPast, History, family_of, inside};
use crate::checkpoint::record::{EffectOrigin, Origin, Record};

impl History {
    pub(crate) fn count(&mut self, step: &str) {
        let number = step.rsplit('/').next().and_then(|it| it.parse().ok()).unwrap_or(0);
        let latest = self.latest.entry(family_of(step).into()).or_default();
        *latest = number.max(*latest);
    }

    /// Whether `turn` has another reply than before, and a later turn has had an effect of `family`.
    pub(crate) fn was_left_to_a_later_turn(&self, family: &str, turn: &Origin) -> bool {
        let latest = self.latest(family).and_then(|it| self.effects.get(&format!("{family}/{it}")));
        let is_later = |it: &Origin| it.within == turn.within && it.order.0 > turn.order.0;
        latest.is_some_and(|it| it.may_have_run && is_later(&it.origin))
            && self.turns.get(&turn.turn).is_some_and(|it| it.reply != turn.reply)
    }

    /// The number of the family's latest step. Only that one can be unfinished.
    pub(crate) fn latest(&self, family: &str) -> Option<u64> {
        self.latest.get(family).copied()
    }

    /// The turn that the family's latest step belongs to.
    pub(crate) fn latest_turn(&self, family: &str) -> Option<&String> {
        Some(&self.effects.get(&format!("{family}/{}", self.latest(family)?))?.origin.turn)
    }

    pub(crate) fn add_effect(
        &mut self,
        step: &str,
        origin: Origin,
        may_have_run: bool,
        is_current: bool,
    ) {
        self.count(step);
        self.remove_effect(step);
        let (effect, listed) =
            (origin.effect.clone().unwrap_or_default(), (origin.order, step.to_owned()));
        self.turn(&origin);
        match effect.is_forgotten {
            true => self.forgotten.extend(may_have_run.then_some(listed)),
            false => _ = self.turn(&origin).effects.insert(listed),
        }
        if effect.asked_for != family_of(step) && may_have_run {
            self.lent.entry(family_of(step).into()).or_default().insert(step.into());
            self.note_taken_for(&effect.asked_for, step);
        }
        for (family, _) in
            effect.held_back.iter().filter(|it| may_have_run && it.0 != family_of(step))
        {
            self.note_taken_for(family, step);
        }
        if let Some((content, family)) =
            effect.amended.as_ref().filter(|it| it.1 != family_of(step))
        {
            self.by_content.insert(content.clone(), step.into());
            self.note_taken_for(family, step);
        }
        for turn in &effect.first_asked_in {
            self.taken_over.entry(turn.clone()).or_default().insert(step.into());
        }
        self.by_content.insert(effect.content.clone(), step.into());
        self.effects.insert(step.into(), EffectsPast { origin, may_have_run, is_current });
    }

    /// The turns other than `turn` that have tried to have the effect in `step`.
    pub(crate) fn other_askers(&self, step: &str, turn: &str) -> BTreeSet<String> {
        let mut turns = self.effect(step).first_asked_in;
        turns.extend(self.effects.get(step).map(|it| it.origin.turn.clone()));
        turns.remove(turn);
        turns
    }

    /// The effects that `turn` tried to have, and that a later turn may have had in its place.
    pub(crate) fn taken_over_from(&self, turn: &str) -> impl Iterator<Item = String> {
        let steps = self.taken_over.get(turn).into_iter().flatten();
        let is_anothers = move |it: &EffectsPast| it.may_have_run && it.origin.turn != turn;
        steps.filter(move |step| self.effects.get(*step).is_some_and(is_anothers)).cloned()
    }

    pub(crate) fn note_taken_for(&mut self, family: &str, step: &str) {
        self.taken_for.insert(family.into(), step.into());
    }

    pub(crate) fn forget_taken_for(&mut self, family: &str) {
        self.taken_for.remove(family);
    }

    pub(crate) fn taken_for(&self, family: &str) -> Option<String> {
        self.taken_for.get(family).cloned()
    }

    /// The origin of an effect from another turn of the conversation that this process has not come to.
    pub(crate) fn passed_over(&self, step: &str, turn: &Origin) -> Option<Origin> {
        let EffectsPast { origin, is_current, .. } = self.effects.get(step)?;
        (!is_current && origin.within == turn.within).then(|| origin.clone())
    }

    pub(crate) fn remove_effect(&mut self, step: &str) {
        if let Some(EffectsPast { origin, .. }) = self.effects.remove(step) {
            let listed = (origin.order, step.to_owned());
            self.forgotten.remove(&listed);
            self.turn(&origin).effects.remove(&listed);
            self.lent.get_mut(family_of(step)).map(|it| it.remove(step));
        }
    }

    pub(crate) fn has_effect(&self, step: &str) -> bool {
        self.effects.get(step).is_some_and(|it| it.may_have_run)
    }

    /// The step of the same call, from before its tool changed how it names its effects.
    pub(crate) fn under_another_name(&self, content: &str, family: &str) -> Option<String> {
        self.by_content
            .get(content)
            .filter(|it| family_of(it) != family && self.has_effect(it))
            .cloned()
    }

    /// The family of an effect from before `tool` gave it the name `family`. `name` gives today's for some arguments.
    pub(crate) fn former_family(
        &mut self,
        tool: &str,
        family: &str,
        name: impl Fn(&str) -> Option<String>,
    ) -> Option<String> {
        let renamed = self.former_families.entry(tool.into()).or_insert_with(|| {
            let own = self
                .effects
                .iter()
                .filter(|(step, it)| it.may_have_run && step.split('/').nth(1) == Some(tool));
            own.filter_map(|(step, it)| {
                Some((name(&it.origin.effect.as_ref()?.arguments)?, family_of(step).into()))
            })
            .collect()
        });
        renamed.get(family).filter(|_| !self.latest.contains_key(family)).cloned()
    }

    pub(crate) fn note_current(&mut self, step: &str) {
        self.effects.get_mut(step).into_iter().for_each(|it| it.is_current = true);
    }

    pub(in crate::checkpoint) fn note_ending(&mut self, step: &str, record: &Record) {
        if let Some(EffectsPast { origin, is_current, .. }) = self.effects.get(step) {
            self.add_record(step, origin.clone(), record, *is_current);
        }
    }

    pub(super) fn add_record(
        &mut self,
        step: &str,
        origin: Origin,
        record: &Record,
        is_current: bool,
    ) {
        self.add_effect(step, origin, record.may_have_run(), is_current);
        _ = match record.is_resendable() {
            true => self.resendable.insert(step.into()),
            false => self.resendable.remove(step),
        };
    }

    pub(crate) fn is_resendable(&self, step: &str) -> bool {
        self.resendable.contains(step)
    }

    pub(crate) fn effect(&self, step: &str) -> EffectOrigin {
        self.effects.get(step).and_then(|it| it.origin.effect.clone()).unwrap_or_default()
    }

    /// The steps of the effects that a turn may have had, in order, each with the family that the turn asked for.
    pub(crate) fn effects_of(&self, turn: &str) -> Vec<(String, String)> {
        let listed = self.turns.get(turn).into_iter().flat_map(|it| &it.effects);
        let listed = listed.filter(|(_, step)| self.effects[step].may_have_run);
        listed.map(|(_, step)| (step.clone(), self.effect(step).asked_for)).collect()
    }

    /// Whether a call of the turn was taken for an effect that has since proved not to have happened,
    /// so that it will now have one of its own.
    pub(crate) fn has_unanswered_call(&self, turn: &str) -> bool {
        let (answered, listed) =
            (self.effects_of(turn), self.turns.get(turn).into_iter().flat_map(|it| &it.effects));
        let mut asked_for = listed.map(|(_, step)| (step, self.effect(step).asked_for));
        asked_for.any(|(step, family)| {
            family != family_of(step) && answered.iter().all(|it| it.1 != family)
        })
    }

    /// Whether the toolbox has had any effect in the run.
    pub(in crate::checkpoint) fn has_any_effect(&self) -> bool {
        self.effects.values().any(|it| it.may_have_run)
    }

    /// The effects that a changed turn leaves behind: its own, and those of the turns that followed it
    /// or have been replaced.
    pub(crate) fn left_behind(&mut self, turn: &Origin) -> Vec<(String, Origin)> {
        let from = self.replaced_from.remove(&turn.within).unwrap_or(u64::MAX).min(turn.order.0);
        let is_left = |it: &EffectsPast| {
            let is_later =
                it.origin.order.0 >= from && it.origin.within == turn.within && !it.is_current;
            it.may_have_run && !it.is_forgotten() && (is_later || it.origin.turn == turn.turn)
        };
        let left = self.effects.iter().filter(|(_, it)| is_left(it));
        let mut left = Vec::from_iter(left.map(|(step, it)| (step.clone(), it.origin.clone())));
        left.sort_by(|a, b| (a.1.order, &a.0).cmp(&(b.1.order, &b.0)));
        left
    }

    /// The effects that the model no longer knows of, oldest first.
    pub(crate) fn forgotten<'a>(&'a self, turn: &'a Origin) -> impl Iterator<Item = &'a str> {
        let steps = self.forgotten.iter().map(|(_, step)| &**step);
        steps.filter(|step| self.effects[*step].origin.within == turn.within)
    }

    /// One of the effects that answer a call in other words, in another turn of the same conversation.
    pub(crate) fn find_lent(
        &self,
        turn: &Origin,
        is_it: impl Fn(&str, &EffectOrigin) -> bool,
    ) -> Option<(String, Origin)> {
        let lent = self.lent.values().flatten().map(|step| (step, &self.effects[step].origin));
        let matching = lent.filter(|(step, origin)| {
            origin.within == turn.within
                && origin.turn != turn.turn
                && origin.effect.as_ref().is_some_and(|it| is_it(step, it))
        });
        matching.min_by_key(|it| it.0).map(|(step, origin)| (step.clone(), origin.clone()))
    }

    /// The effects inside the neighbours of `turn`'s step that this process has not come to.
    pub(crate) fn not_reached(&self, turn: &Origin) -> Vec<String> {
        let is_ahead = |it: &EffectsPast| {
            it.may_have_run
                && !it.is_current
                && it.origin.within == turn.within
                && it.origin.turn != turn.turn
        };
        let ahead = self.effects.iter().filter(|(_, it)| is_ahead(it));
        let ahead = BTreeSet::from_iter(ahead.map(|(step, it)| (it.origin.order, step.clone())));
        ahead.into_iter().map(|(_, step)| step).collect()
    }

    /// This process has done the step, or has skipped it.
    pub(in crate::checkpoint) fn note_passed(&mut self, step: &str) {
        self.effects_of(&inside(step)).iter().for_each(|(effect, _)| self.note_current(effect));
    }

    /// An effect that has been had, and that the model does not know to be the one it now asks for.
    pub(crate) fn unclaimed(&self, family: &str, turn: &Origin) -> Option<String> {
        let is_it =
            |step: &&str| family_of(step) == family || self.effect(step).asked_for == family;
        let lent = self.lent.get(family).into_iter().flatten().filter(|it| {
            let origin = &self.effects[*it].origin;
            origin.within == turn.within && origin.turn != turn.turn
        });
        self.forgotten(turn).find(is_it).or(lent.min().map(String::as_str)).map(Into::into)
    }
}
