//! A server's tools as a toolbox offers them, and how they follow its list.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rmcp::model::{CallToolRequestParams, CallToolResult, Tool};
use serde_json::Value;
use tokio::time::{Instant, timeout};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::breaker::BreakerHandle;
use tower_belay::event::{Event, What};
use tower_belay::{Effect, EffectOf, Events, Failure, FallbackLayer, InvalidSetting};

use super::calling::{self, Limits};
use super::connection::Connection;
use super::{McpServer, McpTool, Settings, ending};
use crate::schema::Schema;
use crate::toolbox::builder::{LONGEST_NAME, fits_in_name, invalid};
use crate::toolbox::effects::Terms;
use crate::toolbox::tool::{Calling, Entry};
use crate::util::{digest, lock};

const LIST_LASTS: Duration = Duration::from_mins(1);
const TIME_TO_LIST: Duration = Duration::from_secs(5);

pub(in crate::toolbox) struct Imported {
    settings: Settings,
    connection: Arc<Connection>,
    server: BoxCloneSyncService<CallToolRequestParams, CallToolResult, Failure>,
    pub(in crate::toolbox) breaker: BreakerHandle,
    events: Events,
    /// The names of the tools that may be repeated.
    harmless: Arc<Mutex<HashSet<String>>>,
    effect: EffectOf<CallToolRequestParams>,
    listing: Mutex<Listing>,
}

struct Listing {
    tools: Vec<Tool>,
    entries: Vec<Arc<Entry>>,
    at: Instant,
}

impl Imported {
    pub(in crate::toolbox) fn new(
        server: McpServer,
        events: &Events,
    ) -> Result<Self, InvalidSetting> {
        let McpServer { connection, tools, stack, max_time, settings } = server;
        if let Some(name) =
            settings.by_tool.keys().find(|name| tools.iter().all(|it| it.name != **name))
        {
            return Err(invalid(
                name,
                &format!("the server {:?} offers no such tool", settings.name),
            ));
        }
        let (connection, harmless) =
            (Arc::new(connection), Arc::<Mutex<HashSet<String>>>::default());
        let (known, connected) = (harmless.clone(), connection.clone());
        let effect = EffectOf::from(move |call: &CallToolRequestParams| {
            if lock(&known).contains(&*call.name) { Effect::Repeatable } else { Effect::Once }
        });
        let silence = stack.attempt_timeout();
        let limits = Limits { silence, whole: max_time.max(silence) };
        let stack = stack.effect(effect.clone()).timeout(limits.whole);
        let stack = stack.events(events.clone().tool(&*settings.name)).named(&*settings.name);
        let server =
            stack.layer(service_fn(move |call| calling::send(connected.clone(), call, limits)));
        let listing = Listing { tools: Vec::new(), entries: Vec::new(), at: Instant::now() };
        let imported = Self {
            settings,
            connection,
            server: BoxCloneSyncService::new(server),
            breaker: stack.breaker(),
            events: events.clone(),
            harmless,
            effect,
            listing: Mutex::new(listing),
        };
        imported.offer(tools);
        Ok(imported)
    }

    pub(in crate::toolbox) fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.listing).entries.clone()
    }

    pub(in crate::toolbox) fn is_stale(&self) -> bool {
        lock(&self.listing).at.elapsed() >= LIST_LASTS
    }

    /// Lists the tools again, if the server says that they can change. Until it answers, the old ones stay.
    pub(in crate::toolbox) async fn refresh(&self) {
        lock(&self.listing).at = Instant::now();
        let list = async {
            let peer = self.connection.peer_if_open().await?;
            let can_change = peer.peer_info()?.capabilities.tools.as_ref()?.list_changed?;
            can_change.then(|| peer.list_all_tools())?.await.ok()
        };
        if let Ok(Some(tools)) = timeout(TIME_TO_LIST, list).await {
            self.offer(tools);
        }
    }

    fn offer(&self, mut tools: Vec<Tool>) {
        let (Settings { prefix, wanted, trust, by_tool, .. }, mut seen) =
            (&self.settings, HashSet::new());
        tools.retain(|it| {
            wanted.as_ref().is_none_or(|all| all.contains(&*it.name))
                && seen.insert(it.name.clone())
        });
        let mut listing = lock(&self.listing);
        if listing.tools == tools {
            return;
        }
        let is_harmless = |tool: &&Tool| {
            let hints = tool.annotations.as_ref().map(|it| (it.read_only_hint, it.idempotent_hint));
            let (read_only, idempotent) = hints.unwrap_or_default();
            let hinted = trust.effect(read_only == Some(true), idempotent == Some(true));
            by_tool.get(&*tool.name).and_then(|it| it.effect.clone()).unwrap_or(hinted)
                == Effect::Repeatable
        };
        *lock(&self.harmless) =
            tools.iter().filter(is_harmless).map(|it| it.name.to_string()).collect();
        let names =
            offered_names(&Vec::from_iter(tools.iter().map(|it| format!("{prefix}{}", it.name))));
        listing.entries =
            tools.iter().zip(names).map(|(tool, name)| self.entry(tool, name).into()).collect();
        listing.tools = tools;
    }

    fn entry(&self, tool: &Tool, (name, is_disguised): (String, bool)) -> Entry {
        let McpTool { effect_name, needs_approval, may_repeat, .. } =
            self.settings.by_tool.get(&*tool.name).cloned().unwrap_or_default();
        let (events, own_name) = (self.events.clone().tool(&*name), tool.name.clone());
        let labelled = FallbackLayer::new(self.effect.clone(), &*self.settings.name);
        let labelled = labelled.events(events.clone()).layer(self.server.clone());
        let is_once = !lock(&self.harmless).contains(&*own_name);
        let call = move |arguments: Value| -> Calling {
            let mut call = CallToolRequestParams::new(own_name.clone());
            call.arguments = serde_json::from_value(arguments).ok();
            let (outcome, events) = (labelled.clone().oneshot(call), events.clone());
            Box::pin(async move {
                let outcome = outcome.await?.map(ending::output);
                outcome.value.is_error.then(|| events.report(Event::new(What::ToolError)));
                Ok(outcome)
            })
        };
        let terms = move |arguments: Value| Terms {
            is_once,
            key: None,
            effect_name: effect_name.as_ref().map(|it| it(&arguments)),
            needs_approval: needs_approval.as_ref().is_some_and(|it| it(&arguments)),
        };
        let described = tool.description.as_deref().unwrap_or_default();
        Entry {
            name,
            description: if is_disguised {
                format!("{}: {described}", tool.name)
            } else {
                described.into()
            },
            schema: Schema::foreign((*tool.input_schema).clone()),
            call: Box::new(call),
            terms: Box::new(terms),
            breakers: vec![self.breaker.clone()],
            may_repeat,
        }
    }
}

/// Names that every provider takes, and whether each has lost too much to be understood alone.
fn offered_names(names: &[String]) -> Vec<(String, bool)> {
    let (plain, mut uses) =
        (|name: &str| name.replace(|it| !fits_in_name(it), "_"), HashMap::new());
    names.iter().for_each(|name| *uses.entry(plain(name)).or_insert(0) += 1);
    let offered = |name: &String| {
        let mut plain = plain(name);
        let is_clear = *name == plain || (name.is_ascii() && uses[&plain] == 1);
        if is_clear && (1..=LONGEST_NAME).contains(&plain.len()) {
            return (plain, false);
        }
        plain.truncate(LONGEST_NAME - 9);
        (format!("{plain}_{}", &digest(name)[..8]), true)
    };
    names.iter().map(offered).collect()
}
