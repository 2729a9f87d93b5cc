//! What a server has said of its tools, as its lists pass by.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, timeout};
use tower_belay::{Failure, Kind};

use super::exchange::Response;
use super::message::RpcMessage;
use crate::wire::json::Json;
use crate::wire::lock;

const MOST_TOOLS: usize = 100_000;
const MOST_PAGES: usize = 100;
pub(super) const TIME_TO_LIST: Duration = Duration::from_secs(15);
/// After a list that took this long to fail, new calls do not wait for another for a while.
const SLOW_FAILURE: Duration = Duration::from_secs(4);
const AFTER_A_FAILED_LIST: Duration = Duration::from_mins(1);
const DEEPEST_PARAMETER: usize = 16;

#[derive(Clone, Default)]
pub(super) struct Listed {
    pub(super) is_read_only: bool,
    pub(super) is_idempotent: bool,
    pub(super) mirrored: Arc<[Mirrored]>,
    /// How many changes there had been when its list was asked for.
    changes: u64,
}

/// An argument that the modern era repeats in a header.
#[derive(Clone)]
pub(super) struct Mirrored {
    pub(super) header: String,
    pub(super) path: Vec<String>,
}

#[derive(Default)]
pub(super) struct Tools {
    state: Mutex<State>,
    /// Held while we ask for the list ourselves.
    listing: tokio::sync::Mutex<()>,
}

/// How often the tools may have changed, up to some moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Changes {
    /// Those that the server has announced, and its restarts, as those may bring another version.
    all: u64,
    /// That count after the latest announcement.
    announced: u64,
}

#[derive(Default)]
struct State {
    tools: HashMap<String, Listed>,
    changes: Changes,
    /// When our latest attempt at a list failed slowly.
    failed_at: Option<Instant>,
}

impl Tools {
    pub(super) fn changes(&self) -> Changes {
        lock(&self.state).changes
    }

    pub(super) fn note_change(&self) {
        let changes = &mut lock(&self.state).changes;
        changes.all += 1;
        changes.announced = changes.all;
    }

    pub(super) fn note_restart(&self) {
        let state = &mut *lock(&self.state);
        (state.changes.all, state.failed_at) = (state.changes.all + 1, None);
    }

    pub(super) fn has_just_failed_to_list(&self) -> bool {
        lock(&self.state).failed_at.is_some_and(|at| at.elapsed() < AFTER_A_FAILED_LIST)
    }

    /// `page` was asked for after so many `changes`.
    pub(super) fn learn(&self, page: Json<'_>, Changes { all: changes, .. }: Changes) {
        let tools = &mut lock(&self.state).tools;
        page.get("tools").elements(|tool| {
            let [name, hints, schema] = tool.pick(["name", "annotations", "inputSchema"]);
            let Some(name) = name.as_str() else { return };
            if tools.get(&*name).map_or(tools.len() < MOST_TOOLS, |it| it.changes <= changes) {
                let [is_read_only, is_idempotent] =
                    hints.pick(["readOnlyHint", "idempotentHint"]).map(Json::is_true);
                let mut mirrored = Vec::new();
                find_mirrored(schema, &[], &mut mirrored);
                let mirrored = mirrored.into();
                let listed = Listed { is_read_only, is_idempotent, mirrored, changes };
                tools.insert(name.into(), listed);
            }
        });
    }

    /// Lists the tools, unless what is known of the one called `name` takes in so many `changes`.
    /// Later ones are not waited for, as a server may announce them faster than it can list.
    pub(super) async fn refresh<F: Future<Output = Result<Response, Failure>>>(
        &self,
        name: &str,
        changes: Changes,
        call: &RpcMessage,
        ask: impl Fn(RpcMessage) -> F,
    ) -> Result<(), Failure> {
        let is_stale = || self.get(name, changes).is_some_and(|(_, is_stale)| is_stale);
        if !is_stale() {
            return Ok(());
        }
        let began = Instant::now();
        let lists = async {
            let _listing = self.listing.lock().await;
            if is_stale() { self.list(call, &ask).await } else { Ok(()) }
        };
        let listed =
            timeout(TIME_TO_LIST, lists).await.unwrap_or_else(|_| Err(Kind::Timeout.into()));
        let was_costly = listed.is_err() && began.elapsed() >= SLOW_FAILURE;
        lock(&self.state).failed_at = was_costly.then(Instant::now);
        listed
    }

    /// Asks for every page, in the protocol version of `call`.
    pub(super) async fn list<F: Future<Output = Result<Response, Failure>>>(
        &self,
        call: &RpcMessage,
        ask: impl Fn(RpcMessage) -> F,
    ) -> Result<(), Failure> {
        let (changes, mut params) = (self.changes(), json!({}));
        if call.modern_version().is_some()
            && let Ok(Value::Object(mut meta)) = serde_json::from_slice(call.get("_meta").text())
        {
            meta.remove("progressToken");
            params["_meta"] = meta.into();
        }
        for _ in 0..MOST_PAGES {
            let response = ask(RpcMessage::request("tools/list", &params)).await?;
            let page = response.message().filter(|it| !it.is_error());
            let page = page.ok_or_else(|| unusable("the server answered with an error"))?;
            self.learn(page.body(), changes);
            let Some(cursor) = page.get("nextCursor").as_str().filter(|it| !it.is_empty()) else {
                lock(&self.state).tools.retain(|_, it| it.changes >= changes.all);
                return Ok(());
            };
            params["cursor"] = Value::from(cursor);
        }
        Err(unusable("the list has no end"))
    }

    /// Also says whether it was listed before some of these `changes`. After a restart, only a hint is in question.
    pub(super) fn get(&self, name: &str, changes: Changes) -> Option<(Listed, bool)> {
        let tool = lock(&self.state).tools.get(name)?.clone();
        let has_hint = tool.is_read_only || tool.is_idempotent;
        let is_stale = tool.changes < if has_hint { changes.all } else { changes.announced };
        Some((tool, is_stale))
    }
}

fn unusable(why: &str) -> Failure {
    Failure::new(Kind::ServerError).with_message(why.to_owned())
}

fn find_mirrored(schema: Json<'_>, path: &[String], found: &mut Vec<Mirrored>) {
    let [header, properties] = schema.pick(["x-mcp-header", "properties"]);
    found.extend(header.as_str().map(|it| Mirrored { header: it.into(), path: path.into() }));
    if path.len() < DEEPEST_PARAMETER {
        properties.fields(|name, property| {
            let path = [path, &[String::from_utf8_lossy(name).into()]].concat();
            find_mirrored(property, &path, found);
        });
    }
}

#[test]
fn a_list_from_before_a_restart_does_not_bring_a_hint_back() {
    let read = br#"{"tools":[{"name":"x","annotations":{"readOnlyHint":true}}]}"#;
    let (read, write) = (Json::trusted(read), Json::trusted(br#"{"tools":[{"name":"x"}]}"#));
    let tools = Tools::default();
    let known =
        || tools.get("x", tools.changes()).map(|(it, is_stale)| (it.is_read_only, is_stale));
    let before = tools.changes();
    tools.note_restart();
    tools.learn(read, before);
    assert_eq!(known(), Some((true, true)));
    tools.learn(write, tools.changes());
    tools.learn(read, before);
    assert_eq!(known(), Some((false, false)));
}
