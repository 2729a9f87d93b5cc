//! Publishes this node's breaker news, and applies its peers'.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use redis::Script;
use serde::Serialize;
use tower_belay::breaker::{BreakerChanges, BreakerHandle, State};

use crate::lock;
use crate::node::Node;

static EXCHANGE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("exchange.lua")));

const EVERY: Duration = Duration::from_millis(250);
/// How far past its due time a probe is held back. Without Redis, that is when a node acts alone.
const HOLD: Duration = Duration::from_secs(3);
/// Lua has only floating-point numbers.
const LONGEST: Duration = Duration::from_hours(24);

pub(crate) struct Advice {
    id: String,
    reporters: u32,
    breakers: Mutex<Vec<BreakerHandle>>,
}

/// [`BreakerChanges`], as the script reads it: a field that is absent is false.
#[derive(Default, Serialize)]
struct Sent {
    #[serde(skip_serializing_if = "Option::is_none")]
    opened: Option<u128>,
    #[serde(skip_serializing_if = "Option::is_none")]
    paused: Option<u128>,
    closed: bool,
    probing: bool,
    turned_away: bool,
}

/// A breaker's position, one of its keys, how long until a probe is due or -1, and the pause.
type Told = (usize, String, i64, u64);

impl Advice {
    pub(crate) fn new(reporters: u32) -> Self {
        Self {
            id: format!("{:016x}", rand::random::<u64>()),
            reporters,
            breakers: Mutex::default(),
        }
    }

    pub(crate) fn add(&self, breaker: BreakerHandle) {
        lock(&self.breakers).push(breaker);
    }

    pub(crate) fn clear(&self) {
        lock(&self.breakers).clear();
    }

    pub(crate) async fn exchange_for_ever(self: Arc<Self>, node: Arc<Node>) {
        let mut held = BTreeSet::new();
        loop {
            tokio::time::sleep(EVERY).await;
            let breakers = lock(&self.breakers).clone();
            if breakers.is_empty() && node.link.is_up() {
                continue;
            }
            let mut script = EXCHANGE.prepare_invoke();
            script.arg(&self.id).arg(self.reporters);
            for breaker in &breakers {
                script.key(node.link.key("breaker", breaker.name())).arg(news_of(breaker));
            }
            // A change that is lost here comes again with the next failed probe.
            if let Ok(advice) = node.link.run::<Vec<Told>>(&script).await {
                held = apply(&breakers, advice, &held);
            }
        }
    }
}

fn news_of(breaker: &BreakerHandle) -> String {
    let millis = |wait: Duration| wait.min(LONGEST).as_millis();
    let circuits = breaker.keys().into_iter().chain([(String::new(), breaker.clone())]);
    let news = circuits
        .map(|(key, handle)| (key, handle.take_changes()))
        .filter(|(_, news)| *news != BreakerChanges::default());
    let sent =
        news.map(|(key, BreakerChanges { opened, paused, closed, probing, turned_away, .. })| {
            (
                key,
                Sent {
                    opened: opened.map(millis),
                    paused: paused.map(millis),
                    closed,
                    probing,
                    turned_away,
                },
            )
        });
    serde_json::to_string(&sent.collect::<BTreeMap<_, _>>()).expect("the keys are strings")
}

/// Gives the circuits that are now held open. Those that no longer are may probe at once.
fn apply(
    breakers: &[BreakerHandle],
    advice: Vec<Told>,
    held: &BTreeSet<(usize, String)>,
) -> BTreeSet<(usize, String)> {
    let circuit = |index: usize, key: &str| {
        breakers
            .get(index)
            .map(|breaker| if key.is_empty() { breaker.clone() } else { breaker.key(key) })
    };
    let mut still_held = BTreeSet::new();
    for (index, key, due_in, paused) in advice {
        let Some(circuit) = circuit(index, &key) else { continue };
        if paused > 0 {
            circuit.pause_for(Duration::from_millis(paused));
        }
        if let Ok(due_in) = u64::try_from(due_in) {
            circuit.open_for(Duration::from_millis(due_in) + HOLD);
            still_held.insert((index, key));
        }
    }
    let released = held.difference(&still_held).filter_map(|(index, key)| circuit(*index, key));
    released.filter(|it| it.state() == State::Open).for_each(|it| it.open_for(Duration::ZERO));
    still_held
}
