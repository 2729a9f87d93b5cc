//! The loop that every agent has: ask the model, run its calls, and save both.

mod follow;
mod limits;
mod log;
mod operator;
mod posting;
mod room;
#[cfg(feature = "axum")]
mod sse;
mod updates;
mod work;
mod worker;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use serde_json::{Map, Value};
use tokio::sync::{Semaphore, watch};
use tower_belay::budget::KeyedBudgets;
use tower_belay::{Budget, Delivery, Events, Failure, Kind, Run};
use tower_belay_http::{Client, JsonClient};

pub use self::operator::Waiting;
pub use self::posting::Message;
use self::updates::Feed;
pub use self::updates::{Answer, JobEnd, JobStatus, Update, Updates};
use crate::Toolbox;
use crate::checkpoint::queue::Queue;
use crate::checkpoint::{CheckpointError, MemoryStore, Store};
use crate::util::{lock, opaque_debug};

/// Each holds a lock, which on a database server is a connection.
const MOST_RECOVERED: usize = 16;

/// Runs jobs: conversations between a model and a [`Toolbox`], saved as they go. Clones share them.
///
/// The model is asked in chat completions, at each endpoint's `/chat/completions`. Its useless replies
/// are asked for again, and a conversation that outgrows its context is shortened: see
/// [`Client::rescuing`]. A job works in a task of its own, whether or not anybody follows it.
#[derive(Clone)]
#[must_use]
pub struct Agent {
    settings: Arc<Settings>,
    shared: Arc<Shared>,
}

opaque_debug!(Agent);

#[derive(Clone)]
struct Settings {
    name: String,
    model: JsonClient,
    toolbox: Toolbox,
    system: Option<String>,
    fields: Map<String, Value>,
    tenants: Option<KeyedBudgets>,
    events: Events,
}

struct Shared {
    store: Arc<dyn Store>,
    /// The jobs that this process is working on.
    feeds: Mutex<HashMap<String, watch::Receiver<Feed>>>,
    /// The jobs that it is trying to pick up, or has picked up, and whether each is to be tried once more.
    claimed: Mutex<HashMap<String, bool>>,
    /// For each job that it was given and that has not ended, the budgets around its run.
    budgets: Mutex<HashMap<String, Vec<Budget>>>,
    room: Semaphore,
    is_recovering: AtomicBool,
}

impl Shared {
    fn on(store: impl Store) -> Arc<Self> {
        let (feeds, claimed, budgets, is_recovering) = Default::default();
        Arc::new(Self {
            store: Arc::new(store),
            feeds,
            claimed,
            budgets,
            room: Semaphore::new(MOST_RECOVERED),
            is_recovering,
        })
    }
}

impl Agent {
    /// Keeps its jobs in memory, until it is given a [`store`](Self::store).
    pub fn new(model: Client, toolbox: Toolbox) -> Self {
        let (model, (system, fields, tenants)) =
            (model.rescuing().json("/chat/completions"), Default::default());
        let settings = Settings {
            name: "agent".into(),
            model,
            toolbox,
            system,
            fields,
            tenants,
            events: Events::new(),
        };
        Self { settings: settings.into(), shared: Shared::on(MemoryStore::new()) }
    }

    /// Sets the system prompt. It is not saved, so a job that resumes goes on under the new one.
    pub fn system(self, prompt: impl Into<String>) -> Self {
        self.with(|it| it.system = Some(prompt.into()))
    }

    /// Adds a field to every request, such as `max_tokens` or `temperature`.
    pub fn field(self, name: &str, value: impl Into<Value>) -> Self {
        self.with(|it| _ = it.fields.insert(name.into(), value.into()))
    }

    /// Says where to keep its jobs. Each is a checkpoint of the job's name.
    pub fn store(self, store: impl Store) -> Self {
        Self { shared: Shared::on(store), ..self }
    }

    /// Tells it from other agents on the same store. Only workers of one name share their jobs.
    pub fn named(self, name: impl Into<String>) -> Self {
        self.with(|it| it.name = name.into())
    }

    /// Puts each job within its [tenant's](tower_belay::Run::tenant) budget, in whichever process picks it up.
    pub fn tenants(self, budgets: KeyedBudgets) -> Self {
        self.with(|it| it.tenants = Some(budgets))
    }

    /// Says where to report a step that a crash has left in doubt.
    pub fn events(self, events: Events) -> Self {
        self.with(|it| it.events = events)
    }

    fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(Arc::make_mut(&mut self.settings));
        self
    }

    /// Keeps the job within `run`'s budgets when it goes on here. Their time passes while it waits, so that is left out.
    fn keep_budgets(&self, job: &str, run: &Run) {
        let lasting = run.budgets().map(Budget::without_deadline);
        lock(&self.shared.budgets).insert(job.into(), lasting.collect());
    }

    fn queue(&self) -> Queue {
        Queue::of(self.shared.store.clone(), &self.settings.name)
    }
}

fn refusal(why: impl Into<String>) -> Failure {
    Failure::new(Kind::InvalidRequest).with_message(why.into()).with_delivery(Delivery::NotSent)
}

fn trouble(error: CheckpointError) -> Failure {
    match error {
        CheckpointError::Unsuitable(why) => refusal(why),
        CheckpointError::Busy(_) | CheckpointError::Unavailable(_) => {
            Failure::new(Kind::Overloaded).with_source(error)
        }
        _ => error.into(),
    }
}
