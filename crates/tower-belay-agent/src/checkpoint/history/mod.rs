//! The toolbox's turns, effects and questions in a run, indexed so that a turn need not search.
//!
//! It only says where to look. What a step has come to is always read from its row.

mod effects;
mod saving;
mod turns;

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::Deserialize;

use super::approval::Question;
use super::record::{EffectOrigin, Origin, Record, State, is_effect};
use crate::ToolCall;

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
    /// By turn: the effects that it failed to have, and that another turn has tried since.
    taken_over: HashMap<String, BTreeSet<String>>,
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
        let is_effect = is_effect(step) && record.input.is_empty();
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
