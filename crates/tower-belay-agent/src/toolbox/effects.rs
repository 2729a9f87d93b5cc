//! What a call's side effect is, and what a run remembers of them, so that a model cannot have one repeated.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tower_belay::json::normalised;
use tower_belay::{Effect, Failure, Kind, Outcome, Role, Stop};

use super::result::Output;
use super::{ToolCall, unapproved};
use crate::checkpoint::{EFFECT, in_doubt_if_once};
use crate::util::{canonical, cut, digest, lock};

const LONGEST_SUMMARY: usize = 500;

/// What one call's arguments mean for how it is run.
#[derive(Default)]
pub(super) struct Terms {
    /// If it may have run, it cannot be sent again.
    pub(super) is_once: bool,
    pub(super) key: Option<Arc<str>>,
    /// The name that the tool gives to the call's effect. It is then not repeated even after a success.
    pub(super) effect_name: Option<String>,
    pub(super) needs_approval: bool,
}

/// A call, and what it does, whatever its id and its place in a turn.
pub(super) struct Planned {
    pub(super) call: ToolCall,
    pub(super) terms: Terms,
    /// The digest of its tool and arguments.
    pub(super) content: String,
    /// Calls of one family are the same effect. It begins the names of their steps, so an operator
    /// has to be able to tell which effect it is.
    pub(super) family: String,
}

impl Planned {
    pub(super) fn new(call: ToolCall, terms: Terms, schema: Option<&Value>) -> Self {
        let digest_with =
            |what: &Value| digest(&canonical(&(&call.name, what)).unwrap_or_default());
        let mut arguments = call.parsed_arguments().unwrap_or_else(|_| call.arguments.clone());
        let content = digest_with(&arguments);
        let label = match &terms.effect_name {
            Some(name) if name.len() <= 200 => name.escape_debug().to_string(),
            Some(name) => digest_with(&name.as_str().into()),
            None => {
                schema.iter().for_each(|it| drop_unknown_fields(&mut arguments, it));
                digest_with(&normalised(arguments))
            }
        };
        Self { family: format!("{EFFECT}{}/{label}", call.name), content, call, terms }
    }

    /// The family that 0.2 gave it, which goes by how its arguments are spelt.
    pub(super) fn family_as_spelt(&self) -> Option<String> {
        self.terms
            .effect_name
            .is_none()
            .then(|| format!("{EFFECT}{}/{}", self.call.name, self.content))
    }

    pub(super) fn has_effect(&self) -> bool {
        self.terms.is_once || self.terms.key.is_some() || self.terms.effect_name.is_some()
    }

    /// The start of its arguments, to remind a resumed model of it.
    pub(super) fn summary(&self) -> String {
        let mut arguments = self.call.parsed_arguments().unwrap_or_default().to_string();
        cut(&mut arguments, LONGEST_SUMMARY);
        arguments
    }

    /// What its effect's step is declared as.
    pub(super) fn step_effect(&self) -> Effect {
        self.terms.key.clone().filter(|_| !self.terms.is_once).map_or(Effect::Once, Effect::Keyed)
    }
}

fn drop_unknown_fields(arguments: &mut Value, schema: &Value) {
    let may_read_others =
        ["additionalProperties", "patternProperties", "oneOf", "anyOf", "allOf", "$ref"];
    if let (Some(fields), Some(known)) =
        (arguments.as_object_mut(), schema["properties"].as_object())
        && may_read_others.iter().all(|it| schema.get(it).is_none())
    {
        fields.retain(|name, _| known.contains_key(name));
    }
}

#[derive(Clone, Default)]
enum Known {
    #[default]
    Nothing,
    Done(Outcome<Output>),
    InDoubt,
    /// It may have run, and can be sent again with this key.
    Keyed(Arc<str>),
}

/// Why a checkpointed turn leaves no room for a plain one to have the same effect.
#[derive(Clone, Copy)]
pub(super) enum Settled {
    InDoubt,
    Done,
    Unapproved,
}

impl Settled {
    /// What a plain turn's call gets in place of being run.
    pub(super) fn answer(self) -> Result<Outcome<Output>, Failure> {
        match self {
            Self::InDoubt => Err(earlier_in_doubt()),
            Self::Done => {
                let output = Output::of("An earlier call has had this effect.".into());
                Ok(Output { is_repeat: true, ..output }.into())
            }
            Self::Unapproved => Err(unapproved()),
        }
    }
}

/// What a run knows of each family of calls.
#[derive(Default)]
pub(crate) struct EffectLog {
    plain: Mutex<HashMap<String, Arc<futures_util::lock::Mutex<Known>>>>,
    checkpointed: Mutex<HashMap<String, Settled>>,
}

impl EffectLog {
    pub(super) fn settle(&self, planned: &Planned, settled: Option<Settled>) {
        _ = match settled {
            Some(it) => lock(&self.checkpointed).insert(planned.family.clone(), it),
            None => lock(&self.checkpointed).remove(&planned.family),
        };
    }

    pub(super) fn settled(&self, planned: &Planned) -> Option<Settled> {
        lock(&self.checkpointed).get(&planned.family).copied()
    }

    /// Whether a plain turn has made a call of the same family.
    pub(super) fn knows(&self, planned: &Planned) -> bool {
        lock(&self.plain).contains_key(&planned.family)
    }

    /// Runs `call` with its key, unless its effect is in doubt or, if it is named, is done.
    pub(super) async fn guard<F: Future<Output = Result<Outcome<Output>, Failure>>>(
        &self,
        planned: &Planned,
        call: impl FnOnce(Option<Arc<str>>) -> F,
    ) -> Result<Outcome<Output>, Failure> {
        let entry = || lock(&self.plain).entry(planned.family.clone()).or_default().clone();
        if !planned.has_effect() && !self.knows(planned) {
            // It may still leave an effect in doubt, through a stack inside it.
            let result = call(None).await;
            if result.as_ref().is_err_and(Failure::is_in_doubt) {
                *entry().lock().await = Known::InDoubt;
            }
            return result;
        }
        // A twin in another turn waits here, to learn how the first one ended.
        let entry = entry();
        let mut known = entry.lock().await;
        let (key, before) = match known.clone() {
            Known::Done(first) => {
                return Ok(first.map(|output| Output { is_repeat: true, ..output }));
            }
            Known::InDoubt => return Err(earlier_in_doubt()),
            Known::Keyed(key) => (Some(key.clone()), Known::Keyed(key)),
            Known::Nothing => (planned.terms.key.clone(), Known::Nothing),
        };
        // This stands if the call is cancelled.
        *known =
            key.clone().filter(|_| !planned.terms.is_once).map_or(Known::InDoubt, Known::Keyed);
        let result = call(key).await;
        let effect = if planned.terms.is_once { Effect::Once } else { Effect::Repeatable };
        match in_doubt_if_once(&effect, result.clone()) {
            Err(failure) if failure.is_in_doubt() => {}
            Ok(it) if it.provenance.role() != Role::Default && !it.value.is_error => {
                *known = if planned.terms.effect_name.is_some() {
                    Known::Done(it)
                } else {
                    Known::Nothing
                };
            }
            _ => *known = before,
        }
        result
    }
}

fn earlier_in_doubt() -> Failure {
    let why = "an earlier call may have had this effect, so it was not run again";
    Failure::new(Kind::Unknown).with_message(why).with_stop(Stop::OutcomeUnknown)
}
