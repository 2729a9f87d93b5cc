//! Summarises a text through a primary model, its backups, and a default.

use std::sync::Arc;

use anyhow::Context;
use http::Request;
use serde_json::{Value, json};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_belay::{
    BudgetLayer, Effect, Events, Failure, FallbackLayer, Kind, Meter, Outcome, RepairLayer, Stack,
    Usage,
};
use tower_belay_http::{Dialect, Endpoint, Hold, InspectLayer, Report, Reqwest};

use crate::timing::Timing;

const INSTRUCTION: &str = "Summarise the user's document in two sentences of plain text.";
const LONGEST_SUMMARY: u64 = 200;
/// The instruction, and what a chat template adds, in tokens.
const OVERHEAD: u64 = 100;

pub(crate) type Summariser<T = Outcome<Summary>> = BoxCloneSyncService<Arc<str>, T, Failure>;

#[derive(Clone)]
pub(crate) struct Llm {
    pub(crate) name: String,
    pub(crate) endpoint: Endpoint,
}

pub(crate) struct Summary {
    pub(crate) text: String,
    usage: Option<Usage>,
}

pub(crate) fn protected(
    llms: &[Llm],
    timing: &Timing,
    events: Events,
) -> anyhow::Result<Summariser> {
    // No token is shorter than a byte, so the reservation is a true bound.
    let bound = |text: &Arc<str>| Usage::new(text.len() as u64 + OVERHEAD, LONGEST_SUMMARY);
    let standard =
        (timing.apply(Stack::llm(Effect::Repeatable)).dedicated().events(events.clone()))
            .meter(Meter::tokens(bound, |summary: &Summary| summary.usage))
            .repair(RepairLayer::new(|text: &Arc<str>, _| Some(text.clone())));

    let (primary, backups) = llms.split_first().context("no model was given")?;
    let mut fallback = FallbackLayer::new(Effect::Repeatable, &*primary.name)
        .events(events)
        .or_default(|_, _| Summary { text: "[no summary]".into(), usage: None });
    for llm in backups {
        fallback = fallback.then(&*llm.name, standard.named(&*llm.name).layer(bare(llm)?));
    }
    let stack = ServiceBuilder::new().layer(BudgetLayer::new()).layer(fallback);
    Ok(Summariser::new(stack.layer(standard.named(&*primary.name)).service(bare(primary)?)))
}

/// One request to one model.
pub(crate) fn bare(llm: &Llm) -> anyhow::Result<Summariser<Summary>> {
    let unusable = [Kind::Empty, Kind::Refusal, Kind::ContentFilter];
    let inspect = InspectLayer::new(Dialect::compatible()).hold(Hold::Whole).reject(unusable);
    let (http, endpoint) = (inspect.layer(Reqwest::new()?), llm.endpoint.clone());
    Ok(Summariser::new(service_fn(move |text: Arc<str>| {
        let (http, request) = (http.clone(), endpoint.address(chat_request(&text)));
        async move {
            let (head, body) = http.oneshot(request?).await?.into_parts();
            summary_in(&body.bytes().await?, head.extensions.get().copied().unwrap_or_default())
        }
    })))
}

fn chat_request(text: &str) -> Request<tower_belay_http::Replay> {
    let messages = [("system", INSTRUCTION), ("user", text)];
    let messages = messages.map(|(role, content)| json!({ "role": role, "content": content }));
    Request::post("/chat/completions")
        .header("content-type", "application/json")
        .body(json!({ "messages": messages, "max_tokens": LONGEST_SUMMARY }).to_string().into())
        .expect("the path and the header are valid")
}

fn summary_in(body: &[u8], report: Report) -> Result<Summary, Failure> {
    let answer: Value = serde_json::from_slice(body).unwrap_or_default();
    let text = answer["choices"][0]["message"]["content"].as_str().unwrap_or_default().trim();
    if text.is_empty() {
        let failure = Failure::new(Kind::Empty).with_message("the answer has no text");
        return Err(report.usage().into_iter().fold(failure, Failure::with_usage));
    }
    // The start of a summary is still worth having, as long as it says what it is.
    let mark = if report.flaw() == Some(Kind::Truncated) { " [cut short]" } else { "" };
    Ok(Summary { text: format!("{text}{mark}"), usage: report.usage() })
}
