//! A plain turn outside any step. It is not saved, but what its run's checkpoints have saved binds it.

use tower_belay::Run;

use crate::Toolbox;
use crate::checkpoint::{Checkpoint, CheckpointError, Decision, Verdict};
use crate::toolbox::effects::{Planned, Settled};
use crate::util::lock;

impl Toolbox {
    pub(in crate::toolbox) async fn settled_in_checkpoints(
        &self,
        run: &Run,
        planned: &Planned,
    ) -> Result<Option<Settled>, CheckpointError> {
        for checkpoint in Checkpoint::all_in(run) {
            for family in planned.family_as_spelt().iter().chain([&planned.family]) {
                match checkpoint.is_effect_done(family).await? {
                    Some(false) => return Ok(Some(Settled::InDoubt)),
                    Some(true) if planned.terms.effect_name.is_some() => {
                        return Ok(Some(Settled::Done));
                    }
                    _ => {}
                }
            }
            let history = checkpoint.history().await?;
            let questions = lock(history).questions.get(planned.call.name()).cloned();
            for (step, (asked, _)) in questions.unwrap_or_default() {
                let is_about_it = self.plan(asked).family == planned.family;
                if is_about_it && !allows(&checkpoint.verdict(&step).await?) {
                    return Ok(Some(Settled::Unapproved));
                }
            }
        }
        Ok(None)
    }
}

fn allows(verdict: &Verdict) -> bool {
    matches!(
        verdict,
        Verdict::NotAsked | Verdict::Decided(Decision { approved: true, arguments: None, .. })
    )
}
