//! What a run remembers of its side effects, so that a model cannot have one repeated.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tower_belay::{Failure, Kind, Outcome, Role, Stop};

use super::result::Output;
use crate::util::{digest, lock};

/// What one call's arguments mean for how it is run.
#[derive(Default)]
pub(super) struct Terms {
    pub(super) is_once: bool,
    /// The name that the tool gives to the call's effect.
    pub(super) effect_name: Option<String>,
    pub(super) needs_approval: bool,
}

/// Calls with the same key are the same effect.
pub(super) struct Identity {
    pub(super) key: String,
    /// If the tool has named the effect, it is not repeated even after a success.
    pub(super) name: Option<String>,
}

impl Identity {
    /// For the name of a step. An operator has to be able to tell which effect is in doubt.
    pub(super) fn label(&self) -> String {
        let name = self.name.as_ref().filter(|name| name.len() <= 200);
        name.map_or_else(|| digest(&self.key), |name| name.escape_debug().to_string())
    }
}

type Known = Option<Result<Outcome<Output>, Failure>>;

#[derive(Default)]
pub(crate) struct EffectLog(Mutex<HashMap<String, Arc<futures_util::lock::Mutex<Known>>>>);

impl EffectLog {
    /// Runs `call`, unless its effect is in doubt or, if it is named, is done.
    pub(super) async fn guard(
        &self,
        identity: Identity,
        call: impl Future<Output = Result<Outcome<Output>, Failure>>,
    ) -> Result<Outcome<Output>, Failure> {
        let entry = lock(&self.0).entry(identity.key).or_default().clone();
        // A twin in the same turn waits here, to learn how the first one ended.
        let mut known = entry.lock().await;
        if let Some(earlier) = known.clone() {
            return earlier.map(|it| it.map(|output| Output { is_repeat: true, ..output }));
        }
        // This stands if the call is cancelled.
        *known = Some(Err(earlier_in_doubt()));
        let result = call.await;
        *known = match &result {
            Ok(it) if it.provenance.role() == Role::Default || it.value.is_error => None,
            Ok(outcome) => identity.name.is_some().then(|| Ok(outcome.clone())),
            Err(failure) => failure.is_in_doubt().then(|| Err(earlier_in_doubt())),
        };
        result
    }
}

fn earlier_in_doubt() -> Failure {
    let why = "an earlier call may have had this effect, so it was not run again";
    Failure::new(Kind::Unknown).with_message(why).with_stop(Stop::OutcomeUnknown)
}
