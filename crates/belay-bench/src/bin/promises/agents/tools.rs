//! The agent's tools, and the record of what they have really done.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use serde_json::{Map, Value};
use tower_belay::{Attempt, Effect, Failure};
use tower_belay_agent::{Tool, Toolbox};

use super::job::{Intent, Kind, Luck};
use super::model::intent_of;

type Arguments = Map<String, Value>;

#[derive(Clone, Default)]
pub(super) struct World(Arc<Mutex<Facts>>);

#[derive(Default)]
pub(super) struct Facts {
    /// An intent for each effect that has happened.
    pub(super) effects: Vec<usize>,
    requests: Vec<usize>,
    keys: HashSet<String>,
    pub(super) is_lax: bool,
    pub(super) tokens: u64,
    pub(super) has_bought_again: bool,
}

impl World {
    pub(super) fn facts(&self) -> MutexGuard<'_, Facts> {
        self.0.lock().expect("no holder panics")
    }

    pub(super) fn toolbox(&self, intents: &[Intent]) -> Toolbox {
        let kinds = Kind::ALL.into_iter().filter(|kind| intents.iter().any(|it| it.tool == *kind));
        kinds
            .fold(Toolbox::builder(), |all, kind| all.tool(self.tool(kind, intents.into())))
            .build()
            .expect("valid tools")
    }

    fn tool(&self, kind: Kind, intents: Arc<[Intent]>) -> Tool<Arguments, ()> {
        let number = |arguments: &Arguments| intent_of(&arguments.clone().into());
        let effect = move |_: &Arguments| match kind {
            Kind::Read => Effect::Repeatable,
            Kind::Mail | Kind::Refund => Effect::Once,
            Kind::Charge => Effect::keyed(rand::random::<u64>().to_string()),
        };
        let (world, all) = (self.clone(), intents.clone());
        let act = move |it: Arguments| world.clone().act(number(&it), all[number(&it)]);
        let world = self.clone();
        let tool = Tool::from_fn(&format!("{kind:?}"), "", effect, act).needs_approval(move |it| {
            intents[number(it)].approval.is_some() && !world.facts().is_lax
        });
        if kind == Kind::Refund {
            tool.same_effect(move |it| format!("intent{}", number(it)))
        } else {
            tool
        }
    }

    async fn act(self, number: usize, intent: Intent) -> Result<(), Failure> {
        let luck = {
            let facts = &mut *self.facts();
            let luck = if facts.requests.contains(&number) { Luck::Fine } else { intent.luck };
            facts.requests.push(number);
            let is_new = |keys: &mut HashSet<_>| {
                Attempt::current().idempotency_key().is_none_or(|it| keys.insert(it.to_owned()))
            };
            if luck != Luck::RequestLost && intent.tool != Kind::Read && is_new(&mut facts.keys) {
                facts.effects.push(number);
            }
            luck
        };
        tokio::time::sleep(Duration::from_millis(20)).await;
        if luck == Luck::Fine { Ok(()) } else { Err(tower_belay::Kind::Timeout.into()) }
    }
}
