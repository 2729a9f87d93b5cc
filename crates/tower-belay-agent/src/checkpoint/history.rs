//! The toolbox's turns, effects and questions in a run, indexed so that a turn need not search.
//!
//! It only says where to look. What a step has come to is always read from its row.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Mutex;

use serde::Deserialize;
use tower_belay::Effect;

use super::approval::Question;
use super::record::{self, EffectOrigin, Origin, Record, State};
use super::{Checkpoint, CheckpointError, Enclosing, Row};
use crate::ToolCall;
use crate::util::lock;

const INSIDE: &str = "/inside";

#[derive(Default)]
pub(crate) struct History {
    turns: HashMap<String, TurnsPast>,
    last_order: u64,
    /// For each result that a step has had, the order and name of the first turn that followed it.
    followers: HashMap<String, HashMap<String, (u64, String)>>,
    /// For each conversation, the order of the first turn that followed a step which has changed since.
    replaced_from: HashMap<String, u64>,
    /// For each conversation, the order of the first turn that this process has taken or replaced, and
    /// the contents of the calls that it has been given.
    met: HashMap<String, (u64, HashSet<String>)>,
    /// By step. A step's name is its family's, and then how many of those came before.
    effects: HashMap<String, EffectsPast>,
    latest: HashMap<String, u64>,
    /// The latest step of each call, by its content.
    by_content: HashMap<String, String>,
    forgotten: BTreeSet<Listed>,
    /// The keyed effects that will be sent again if they are asked for.
    resendable: HashSet<String>,
    /// The steps that answer a call other than their own, by their family.
    lent: HashMap<String, HashSet<String>>,
    /// By tool: for each family that it gives its effects now, the one that an earlier effect was saved under.
    former_families: HashMap<String, HashMap<String, String>>,
    /// The step that a call was last taken for, by the call's family.
    taken_for: HashMap<String, String>,
    /// By tool: each question's step, call and turn, unless it is known to be approved as it was.
    pub(crate) questions: HashMap<String, HashMap<String, (ToolCall, String)>>,
    /// The same for every question, approved or not.
    pub(crate) asked: HashMap<String, HashMap<String, (ToolCall, String)>>,
}

/// An effect's place in the conversation, and its step.
type Listed = ((u64, usize), String);

#[derive(Default)]
struct TurnsPast {
    order: u64,
    /// The digest of its calls.
    calls: Option<String>,
    reply: String,
    /// The step around it, unless only rows from 0.2 tell of it.
    within: Option<String>,
    /// This process has seen it through to the end.
    is_completed: bool,
    /// This process has left it waiting for approval.
    is_paused: bool,
    effects: BTreeSet<Listed>,
}

struct EffectsPast {
    origin: Origin,
    may_have_run: bool,
    /// This process has had it, or has replayed it.
    is_current: bool,
}

impl EffectsPast {
    fn is_forgotten(&self) -> bool {
        self.origin.effect.as_ref().is_some_and(|it| it.is_forgotten)
    }
}

/// The part of an effect's step that is the same each time that the effect is had.
pub(crate) fn family_of(step: &str) -> &str {
    step.rsplit_once('/').map_or(step, |(family, _)| family)
}

/// The turn that the effects of plain turns inside `step` belong to.
pub(crate) fn inside(step: &str) -> String {
    format!("{step}{INSIDE}")
}

fn turn_step(name: &str) -> String {
    format!("{name}/calls")
}

impl Checkpoint {
    async fn history(&self) -> Result<&Mutex<History>, CheckpointError> {
        let read = async {
            let mut history = History::default();
            self.0.journal.each(|row, record| history.read(&row.step, &record)).await?;
            Ok(Mutex::new(history))
        };
        self.0.history.get_or_try_init(|| read).await
    }

    /// The history, read again if other workers may have taken the turn called `name` since it was read.
    pub(crate) async fn history_for(&self, name: &str) -> Result<&Mutex<History>, CheckpointError> {
        let history = self.history().await?;
        if self.0.is_owner() {
            return Ok(history);
        }
        let is_stale = match self.0.journal.get(&turn_step(name)).await? {
            Some(row) => {
                let known = lock(history).turns.get(name).map(|it| it.calls.clone());
                known != record::decode::<Record>(&row)?.origin.map(|it| it.calls)
            }
            // They may have called it something else.
            None => self.with_trail(|it| it.has_redone_step),
        };
        if is_stale {
            self.0.journal.each(|row, record| lock(history).read(&row.step, &record)).await?;
        }
        Ok(history)
    }

    pub(crate) fn has_toolbox_effects(&self) -> bool {
        self.0.history.get().is_some_and(|it| lock(it).has_any_effect())
    }

    /// Has the finished steps around an effect done again, so that its turn is taken.
    pub(super) async fn reopen_around(&self, effect: &str) -> Result<(), CheckpointError> {
        let record =
            self.0.get(effect).await?.map(|row| record::decode::<Record>(&row)).transpose()?;
        let Some(Origin { turn, within, .. }) = record.and_then(|it| it.origin) else {
            return Ok(());
        };
        let around =
            [turn.strip_suffix(INSIDE), Some(within.strip_suffix(INSIDE).unwrap_or(&within))];
        let reopen = |_: &Row, record: &mut Record| {
            let is_repeatable = record.hides_effect || record.has_effect == Some(false);
            let before = std::mem::replace(&mut record.state, State::Started { once: false });
            is_repeatable && matches!(before, State::Done { .. })
        };
        for step in around.into_iter().flatten().filter(|it| !it.is_empty()) {
            self.edit(step, reopen).await?;
        }
        Ok(())
    }

    /// The steps of this conversation since its latest turn.
    pub(crate) fn take_trail(&self) -> Vec<(String, String)> {
        self.with_trail(std::mem::take).steps.into()
    }

    /// Saves which calls a turn has, and which steps led to it, so that it is known if they change.
    pub(crate) async fn save_turn(&self, origin: &Origin) -> Result<(), CheckpointError> {
        while let Some(mut step) =
            self.take(&turn_step(&origin.turn), String::new(), Effect::Repeatable).await?
        {
            step.set_origin(origin.clone());
            if step.perform(std::future::ready(Ok(().into()))).await?.is_some() {
                break;
            }
        }
        lock(self.history().await?).turn(origin);
        Ok(())
    }

    /// Moves an effect's step to another turn, or marks it as forgotten.
    pub(crate) async fn move_effect(
        &self,
        step: &str,
        origin: Origin,
    ) -> Result<(), CheckpointError> {
        let change = |row: &Row, record: &mut Record| {
            record.origin = Some(origin.clone());
            !self.is_at_work(row)
        };
        self.edit(step, change).await?;
        lock(self.history().await?).add_effect(step, origin, true, false);
        Ok(())
    }
}

impl History {
    pub(super) fn read(&mut self, step: &str, record: &Record) {
        if let Some(Question { call, decision, .. }) = Question::read(step, record) {
            let turn = record.origin.as_ref().map(|it| it.turn.clone()).unwrap_or_default();
            let (tool, question) = (call.name().to_owned(), (step.to_owned(), (call, turn)));
            // The name of a question from 0.2 cannot be worked out from its call.
            if record.origin.is_none()
                || !decision.is_some_and(|it| it.approved && it.arguments.is_none())
            {
                self.questions.entry(tool.clone()).or_default().extend([question.clone()]);
            }
            self.asked.entry(tool).or_default().extend([question]);
        }
        let is_effect = step.starts_with("effect/") && record.input.is_empty();
        if is_effect {
            self.count(step);
        }
        match record
            .origin
            .clone()
            .or_else(|| origin_in_receipt(step, record).filter(|_| is_effect))
        {
            Some(origin) if origin.effect.is_some() => {
                let is_current =
                    self.effects.get(step).is_some_and(|it| it.is_current && it.origin == origin);
                self.add_record(step, origin, record, is_current);
            }
            Some(origin) => _ = self.turn(&origin),
            None => {}
        }
    }

    fn turn(&mut self, origin: &Origin) -> &mut TurnsPast {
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

    pub(crate) fn complete(&mut self, turn: &Origin) {
        self.turn(turn).is_completed = true;
    }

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
        self.by_content.insert(effect.content.clone(), step.into());
        self.effects.insert(step.into(), EffectsPast { origin, may_have_run, is_current });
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

    pub(super) fn note_ending(&mut self, step: &str, record: &Record) {
        if let Some(EffectsPast { origin, is_current, .. }) = self.effects.get(step) {
            self.add_record(step, origin.clone(), record, *is_current);
        }
    }

    fn add_record(&mut self, step: &str, origin: Origin, record: &Record, is_current: bool) {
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
    pub(super) fn has_any_effect(&self) -> bool {
        self.effects.values().any(|it| it.may_have_run)
    }

    pub(crate) fn note_paused(&mut self, turn: &Origin) {
        self.turn(turn).is_paused = true;
    }

    pub(super) fn has_paused_turn(&self) -> bool {
        self.turns.values().any(|it| it.is_paused && !it.is_completed)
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
    pub(super) fn note_passed(&mut self, step: &str) {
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

/// In 0.2, only a finished effect said whose it was.
fn origin_in_receipt(step: &str, record: &Record) -> Option<Origin> {
    #[derive(Deserialize)]
    struct Receipt {
        by: String,
    }

    let State::Done { value, .. } = &record.state else { return None };
    let Receipt { by } = serde_json::from_str(value.get()).ok()?;
    let (turn, index) = by.rsplit_once('/')?;
    let effect =
        Some(EffectOrigin { asked_for: family_of(step).into(), ..EffectOrigin::default() });
    Some(Origin { turn: turn.into(), order: (0, index.parse().ok()?), effect, ..Origin::default() })
}
