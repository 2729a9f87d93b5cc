//! The same jobs and faults, for an `Agent`.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use serde_json::{Value, json};
use tower::{Layer, service_fn};
use tower_belay::Run;
use tower_belay_agent::{Agent, Format, JobStatus, ToolCall};
use tower_belay_http::{Body, ClientLayer, Dialect, Endpoint, Replay, Upstream};

use super::model::{self, Conversation};
use super::store::{Fault, Simulated};
use super::{CALM_PROCESSES, Kept, RUN, Trial, on_paused_clock, require};

/// The runner's requests are real ones, and cost about so many times the other programs'.
const SCALE: u64 = 60;
const OUTPUT: u64 = 20;

impl Trial<'_> {
    pub(super) fn run_with_runner(&self) -> Kept {
        let (job, mut rejected) = (self.job, HashSet::new());
        let has_one_owner = job.faults.iter().flatten().all(|it| it.1 != Fault::LosesLock);
        for (number, fault) in
            job.faults.iter().copied().chain([None; 2 * CALM_PROCESSES]).enumerate()
        {
            self.world.facts().is_lax = number >= job.lax_from;
            self.store.server().fault = fault;
            let done_before = self.world.facts().effects.len();
            let status = on_paused_clock(self.workers(2 * number as u32, fault.map(|it| it.1)));
            self.store.server().fault = None;

            self.check_effects(done_before, &rejected)?;
            require(
                !self.world.facts().has_bought_again || job.loses_writes() || !has_one_owner,
                "a saved reply was bought again",
            )?;
            require(
                self.world.facts().tokens <= job.max_tokens * SCALE || job.loses_writes(),
                "the budget was overspent",
            )?;
            let had_work =
                on_paused_clock(self.operate(&mut rejected)).map_err(|it| it.to_string())?;
            if !had_work && number >= job.faults.len() {
                return match status {
                    Some(JobStatus::Answered(_)) => require(
                        job.loses_writes() || !has_one_owner || self.is_all_settled(&rejected),
                        "an effect never happened",
                    ),
                    Some(JobStatus::WrappedUp(..)) => Ok(()),
                    Some(JobStatus::Failed(it)) if it.limit().is_some() => {
                        require(job.has_a_tight_budget(), "an ample budget ended the job")
                    }
                    other => Err(format!("the job is stuck: {other:?}")),
                };
            }
        }
        Err("the job never ended".into())
    }

    async fn workers(&self, number: u32, fault: Option<Fault>) -> Option<JobStatus> {
        let store = self.store.for_process(number);
        let mut first = Box::pin(self.worker(store.clone(), number));
        tokio::select! {
            biased;
            status = &mut first => status,
            () = store.struck.notified() => {
                if fault == Some(Fault::LosesLock) {
                    return tokio::join!(first, self.worker(store.for_process(number + 1), number + 1)).1;
                } else if self.job.has_power_cuts {
                    store.server().keep_only_durable();
                }
                None
            }
        }
    }

    async fn worker(&self, store: Simulated, number: u32) -> Option<JobStatus> {
        let (job, world, rows) = (Arc::new(self.job.clone()), self.world.clone(), store.clone());
        let transport = service_fn(move |request: Request<Replay>| {
            let body = request.body().bytes().expect("it is held");
            let request: Value = serde_json::from_slice(body).expect("JSON");
            let input = body.len() as u64 / 4;
            let output = request["max_completion_tokens"].as_u64().unwrap_or(OUTPUT).min(OUTPUT);
            world.facts().tokens += input + output;
            let messages = request["messages"].as_array().expect("messages");
            let saved =
                rows.server().rows.values().filter(|it| it.1.contains("\"replied\"")).count();
            world.facts().has_bought_again |=
                saved > messages.iter().filter(|it| it["role"] == "assistant").count();
            rows.server().go_back_if_due();
            let calls = model::reply(&job, &conversation(messages), number);
            let calls = Vec::from_iter(calls.iter().map(|it| it.to_json(Format::OpenAi)));
            let choice = json!({ "message": { "content": "Done.", "tool_calls": calls }, "finish_reason": "stop" });
            let answer = json!({ "choices": [choice], "usage": { "prompt_tokens": input, "completion_tokens": output } });
            std::future::ready(
                Response::builder()
                    .header("content-type", "application/json")
                    .body(Body::from(answer.to_string())),
            )
        });
        let upstream = Upstream::new("model", Dialect::openai())
            .endpoint(Endpoint::new("http://model/v1").expect("a URL"));
        let agent = Agent::new(
            ClientLayer::new(upstream).layer(transport),
            self.world.toolbox(&self.job.intents),
        );
        let agent = agent.field("stream", false).store(store);
        let run = Run::builder().max_tokens(self.job.max_tokens * SCALE).build().expect("a limit");
        let end = async { Some(agent.start(RUN, "Go.", &run).await.ok()?.end().await.status) };
        tokio::time::timeout(Duration::from_secs(600), end).await.ok()?
    }
}

/// The model learns nothing from a result that was cut to make room for a last answer.
fn conversation(messages: &[Value]) -> Conversation {
    let parsed =
        |text: &Value| serde_json::from_str::<Value>(text.as_str().expect("text")).expect("JSON");
    let calls = messages
        .iter()
        .flat_map(ToolCall::all_in)
        .map(|it| ToolCall::new(it.id(), it.name(), parsed(it.arguments())));
    let results = messages.iter().filter(|it| it["role"] == "tool").map(|it| &it["content"]);
    calls
        .zip(results)
        .filter(|(_, result)| !result.as_str().is_some_and(|it| it.ends_with(" [cut]")))
        .map(|(call, result)| (call, serde_json::from_value(parsed(result)).expect("a result")))
        .collect()
}
