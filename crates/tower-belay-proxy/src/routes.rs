//! Finds the route for a model's name, and lists the names.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use serde_json::{Value, json};
use wildmatch::WildMatchPattern;

use crate::chains::Chain;
use crate::guard::{Caller, Refusal};

/// A route or a tool.
pub(crate) struct Route {
    pub(crate) name: Arc<str>,
    pub(crate) chain: Chain,
    /// The path that a tool is served under.
    pub(crate) prefix: Option<String>,
    /// How often to show life while it holds a stream.
    pub(crate) keep_alive: Option<Duration>,
    /// Its first backend is known to speak the Responses API.
    pub(crate) stores_responses: bool,
}

impl Route {
    pub(crate) fn for_caller(&self, caller: &Caller) -> Result<&Self, Refusal> {
        let refusal = || {
            (
                StatusCode::FORBIDDEN,
                "forbidden_route",
                format!("this client may not use {}", self.name),
            )
        };
        caller.may_use(&self.name).then_some(self).ok_or_else(refusal)
    }
}

/// In the order of their names.
pub(crate) struct Routes(pub(crate) Vec<Route>);

impl Routes {
    /// An exact name wins, and then the pattern that spells out most.
    pub(crate) fn for_model(&self, model: &str, caller: &Caller) -> Result<&Route, Refusal> {
        let by_pattern = || {
            let matching = self.0.iter().filter(|it| matches(&it.name, model));
            matching.min_by_key(|it| Reverse(it.name.len() - it.name.matches('*').count()))
        };
        let route =
            self.0.iter().find(|it| *it.name == *model).or_else(by_pattern).ok_or_else(|| {
                let known: Vec<_> = self.usable(caller).map(|it| &*it.name).collect();
                let why = format!("no route has that model name; there are: {}", known.join(", "));
                (StatusCode::NOT_FOUND, "model_not_found", why)
            });
        route?.for_caller(caller)
    }

    /// The route that has the backend that stored `id`, or else the likeliest.
    pub(crate) fn for_stored(&self, id: &str, caller: &Caller) -> Result<&Route, Refusal> {
        let rank = |it: &&Route| (!it.chain.has_stored(id), !it.stores_responses);
        let none =
            || (StatusCode::NOT_FOUND, "not_found", "no route could have stored that".into());
        self.0.iter().filter(|it| caller.may_use(&it.name)).min_by_key(rank).ok_or_else(none)
    }

    pub(crate) fn list(&self, caller: &Caller) -> Value {
        let names: Vec<_> =
            self.usable(caller).map(|it| &*it.name).filter(|it| !it.contains('*')).collect();
        let data: Vec<_> = names.iter().copied().map(describe).collect();
        json!({ "object": "list", "data": data, "has_more": false, "first_id": names.first(), "last_id": names.last() })
    }

    fn usable(&self, caller: &Caller) -> impl Iterator<Item = &Route> {
        self.0.iter().filter(|it| caller.may_use(&it.name))
    }
}

/// With the fields that OpenAI's SDKs want, and those that Anthropic's do.
pub(crate) fn describe(model: &str) -> Value {
    json!({
        "id": model, "object": "model", "created": 0, "owned_by": "belay",
        "type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z",
    })
}

/// Each `*` stands for any text.
fn matches(pattern: &str, model: &str) -> bool {
    WildMatchPattern::<'*', '\0'>::new(pattern).matches(model)
}
