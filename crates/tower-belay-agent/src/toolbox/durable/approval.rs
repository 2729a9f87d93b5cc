//! Whether a call may run. A person's decision stands, whatever the tool's rule has become.

use serde_json::Value;
use tower_belay::Failure;

use super::{Call, Taking};
use crate::checkpoint::{CheckpointError, Decision, Verdict, question_name};
use crate::toolbox::effects::Planned;
use crate::toolbox::{ToolCall, Toolbox, unacceptable};
use crate::util::lock;

/// A decision has the approver's note.
pub(super) enum Consent {
    /// With the arguments that the approver has put in place of the model's.
    Given(String, Option<Value>),
    Refused(String),
    Pending,
}

impl Toolbox {
    /// The call with an approver's `arguments`, unless its effect would then be recorded as another.
    pub(super) fn amended(&self, planned: &Planned, arguments: Value) -> Result<Planned, Failure> {
        let tool = self.0.tool(planned.call.name());
        let fits = tool.map_or(Ok(()), |it| it.schema.check(&arguments));
        fits.map_err(|why| {
            unacceptable(format!("the approver's arguments do not suit the tool: {why}."))
        })?;
        let amended = self.plan(ToolCall { arguments, ..planned.call.clone() });
        let kind =
            |it: &Planned| (it.terms.is_once, it.terms.key.is_some(), it.terms.effect_name.clone());
        let why = "the approver's arguments are for another effect.";
        (kind(&amended) == kind(planned)).then_some(amended).ok_or_else(|| unacceptable(why))
    }

    #[cfg(feature = "runner")]
    pub(crate) fn check_amendment(
        &self,
        call: &ToolCall,
        arguments: &Value,
    ) -> Result<(), Failure> {
        self.amended(&self.plan(call.clone()), arguments.clone()).map(drop)
    }
}

impl Taking<'_> {
    /// An approval covers the call once, in `scope`: the step of its effect, or else its turn. It does not
    /// expire once the effect `has_begun`.
    pub(super) async fn consent(
        &self,
        call: &Call<'_>,
        scope: &str,
        has_begun: bool,
    ) -> Result<Consent, CheckpointError> {
        let (planned, tool) = (call.planned, call.planned.call.name());
        let mut needs_approval = planned.terms.needs_approval;
        let questions = lock(self.history).questions.get(tool).cloned().unwrap_or_default();
        let own = question_name(scope, &planned.content);
        let mut questions = Vec::from_iter(questions.into_iter().filter(|it| it.0 != own));
        questions.sort_by(|a, b| a.0.cmp(&b.0));
        for (step, (asked, turn)) in questions {
            let asked = self.toolbox.plan(asked);
            let is_same = asked.content == planned.content;
            // If today's rule would not have asked, it cannot be trusted with the same call in other words.
            let is_alike = planned.terms.effect_name.is_none() || asked.family == planned.family;
            let is_waived = is_alike && !asked.terms.needs_approval;
            let is_same_effect = asked.family == planned.family;
            let is_reworded = is_alike && self.may_replace(&asked, &turn);
            if !is_same && !is_waived && !is_same_effect && !is_reworded {
                continue;
            }
            if is_same {
                call.checkpoint.expire(&step).await?;
            }
            match call.checkpoint.verdict(&step).await? {
                // 0.2 named a question after its call's place.
                Verdict::Decided(Decision { approved: true, note, arguments })
                    if is_same && step.starts_with(&question_name(&call.place, "")) =>
                {
                    return Ok(Consent::Given(note, arguments));
                }
                Verdict::Decided(Decision { approved: true, arguments, .. }) => {
                    needs_approval |= arguments.is_some()
                }
                Verdict::Decided(Decision { note, .. }) if is_same => {
                    return Ok(Consent::Refused(note));
                }
                Verdict::Pending if is_same => return Ok(Consent::Pending),
                _ => needs_approval = true,
            }
        }

        let mut verdict = call.checkpoint.verdict(&own).await?;
        if !has_begun && !matches!(verdict, Verdict::NotAsked) {
            call.checkpoint.expire(&own).await?;
            verdict = call.checkpoint.verdict(&own).await?;
        }
        let is_approved =
            matches!(verdict, Verdict::Decided(Decision { approved: true, arguments: None, .. }));
        {
            let mut history = lock(self.history);
            let questions = history.questions.entry(tool.into()).or_default();
            needs_approval |= questions.remove(&own).is_some();
            if !is_approved && (needs_approval || !matches!(verdict, Verdict::NotAsked)) {
                questions.insert(own.clone(), (planned.call.clone(), self.origin.turn.clone()));
            }
        }
        Ok(match verdict {
            Verdict::NotAsked if !needs_approval => Consent::Given(String::new(), None),
            Verdict::NotAsked | Verdict::Spent => {
                self.withdraw_replaced(call).await?;
                call.checkpoint
                    .ask(&own, &planned.call, call.origin.clone(), self.toolbox.0.approvals_last)
                    .await?;
                let question = (planned.call.clone(), self.origin.turn.clone());
                lock(self.history).asked.entry(tool.into()).or_default().insert(own, question);
                Consent::Pending
            }
            Verdict::Decided(Decision { approved: true, note, arguments }) => {
                Consent::Given(note, arguments)
            }
            Verdict::Decided(Decision { note, .. }) => Consent::Refused(note),
            Verdict::Pending => Consent::Pending,
        })
    }

    /// The approval under which the effect in `step` was had, if it needed one.
    pub(super) async fn decision_on(
        &self,
        call: &Call<'_>,
        step: &str,
    ) -> Result<Option<Decision>, CheckpointError> {
        let question = question_name(step, &lock(self.history).effect(step).content);
        Ok(match call.checkpoint.verdict(&question).await? {
            Verdict::Decided(decision) if decision.approved => Some(decision),
            _ => None,
        })
    }

    /// Withdraws the open or approved questions that this call's takes the place of. Otherwise a person
    /// could approve one effect twice, or have an approval outlast their rejection of its rewording.
    async fn withdraw_replaced(&self, call: &Call<'_>) -> Result<(), CheckpointError> {
        let planned = call.planned;
        let earlier = lock(self.history).asked.get(planned.call.name()).cloned();
        for (step, (asked, turn)) in earlier.unwrap_or_default() {
            let asked = self.toolbox.plan(asked);
            let is_same_effect = asked.family == planned.family && asked.content != planned.content;
            let is_reworded =
                planned.terms.effect_name.is_none() && self.may_replace(&asked, &turn);
            if (is_same_effect || is_reworded) && !self.has_call(&asked) {
                call.checkpoint.withdraw(&step).await?;
            }
        }
        Ok(())
    }

    /// Whether this turn's calls may stand for one that was `asked` about in `turn`.
    fn may_replace(&self, asked: &Planned, turn: &str) -> bool {
        (turn == self.origin.turn && !self.has_call(asked))
            || lock(self.history).has_lost(&asked.content, turn, &self.origin)
    }

    fn has_call(&self, planned: &Planned) -> bool {
        self.calls.iter().any(|it| it.content == planned.content)
    }
}
