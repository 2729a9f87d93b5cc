//! Agents on a toolbox and a checkpoint, through crashes, approvals, second owners and lost writes.

mod job;
mod model;
mod panics;
mod runner;
mod store;
mod tools;

use std::collections::HashSet;
use std::time::Duration;

use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_belay::{Effect, Failure, Meter, Run, SpendLayer, Usage};
use tower_belay_agent::checkpoint::{self, Checkpoint};
use tower_belay_agent::{Status, ToolCall, ToolResult, Toolbox, Turn};

pub(crate) use self::job::Job;
use self::job::Kind;
use self::model::{Conversation, intent_in, intent_of};
use self::panics::forbidding_panics;
use self::store::{Fault, Simulated};
use self::tools::World;

const RUN: &str = "job";
const TOKENS: u64 = 10;
/// After the faults, so many more processes may be needed for approvals and doubts.
const CALM_PROCESSES: usize = 12;

type Kept = Result<(), String>;

struct Trial<'a> {
    job: &'a Job,
    world: World,
    toolbox: Toolbox,
    store: Simulated,
}

/// The effects that happened, or the promise that was broken.
pub(crate) fn check(job: &Job) -> Result<usize, String> {
    let world = World::default();
    let trial =
        Trial { job, toolbox: world.toolbox(&job.intents), world, store: Simulated::default() };
    let kept = forbidding_panics(|| {
        if job.uses_runner { trial.run_with_runner() } else { on_paused_clock(trial.run()) }
    });
    let rows = || {
        Vec::from_iter(
            trial.store.server().rows.iter().map(|(step, row)| format!("{step}: {row:?}")),
        )
        .join("\n")
    };
    kept.map(|()| trial.world.facts().effects.len())
        .map_err(|promise| format!("{promise}\n\n{}", rows()))
}

/// Any tasks that `work` has started end with it, as in a crash.
fn on_paused_clock<F: Future>(work: F) -> F::Output {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(work)
}

fn require(holds: bool, promise: &str) -> Kept {
    holds.then_some(()).ok_or_else(|| promise.into())
}

impl Trial<'_> {
    async fn run(&self) -> Kept {
        let (job, mut rejected) = (self.job, HashSet::new());
        let faults = job.faults.iter().copied().chain([None; CALM_PROCESSES]);
        for (number, fault) in faults.enumerate() {
            self.world.facts().is_lax = number >= job.lax_from;
            self.store.server().fault = fault;
            let done_before = self.world.facts().effects.len();
            let has_ended = self.processes(2 * number as u32, fault.map(|it| it.1)).await?;
            self.store.server().fault = None;
            self.store.server().has_witness = false;

            self.check_effects(done_before, &rejected)?;
            let tokens = self.world.facts().tokens;
            require(tokens <= job.max_tokens || job.loses_writes(), "the budget was overspent")?;
            let had_work = self.operate(&mut rejected).await.map_err(|it| it.to_string())?;
            if !had_work && number >= job.faults.len() {
                if !has_ended {
                    return require(job.has_a_tight_budget(), "the job is stuck");
                }
                // A model that has changed its way may have been told of an effect that then proved not to have happened.
                let may_drop = job.model.rewords || job.model.regroups || job.model.repeats;
                return require(
                    may_drop || self.is_all_settled(&rejected),
                    "an effect never happened",
                );
            }
        }
        require(job.model.rewords || job.model.regroups, "the job never ended")
    }

    /// `done_before` is how many effects had happened when the `rejected` intents were last added to.
    fn check_effects(&self, done_before: usize, rejected: &HashSet<usize>) -> Kept {
        let effects = &self.world.facts().effects;
        require(
            effects.iter().collect::<HashSet<_>>().len() == effects.len(),
            "an effect happened twice",
        )?;
        require(
            !effects[done_before..].iter().any(|it| rejected.contains(it)),
            "a rejected call was run",
        )
    }

    fn is_all_settled(&self, rejected: &HashSet<usize>) -> bool {
        let effects = &self.world.facts().effects;
        let mut intents = self.job.intents.iter().enumerate();
        intents.all(|(at, it)| {
            it.tool == Kind::Read || effects.contains(&at) || rejected.contains(&at)
        })
    }

    /// One process, and a second if the first loses its lock. It says whether the job came to its end.
    async fn processes(&self, number: u32, fault: Option<Fault>) -> Result<bool, String> {
        let store = self.store.for_process(number);
        let mut first = Box::pin(self.process(store.clone(), number));
        tokio::select! {
            biased;
            ending = &mut first => ending,
            () = store.struck.notified() => match fault {
                Some(Fault::LosesLock) => {
                    let (first, second) = tokio::join!(first, self.process(store.for_process(number + 1), number + 1));
                    Ok(first? | second?)
                }
                _ if self.job.has_power_cuts => {
                    store.server().keep_only_durable();
                    Ok(false)
                }
                _ => Ok(false),
            },
        }
    }

    async fn process(&self, store: Simulated, number: u32) -> Result<bool, String> {
        let run = Run::builder().max_tokens(self.job.max_tokens).build().expect("valid limits");
        let Ok(checkpoint) = Checkpoint::open(store.clone(), RUN, &run).await else {
            return Ok(false);
        };
        store.server().has_witness = true;
        let mut conversation = Conversation::new();
        let has_ended =
            self.converse(&checkpoint, &mut conversation, number).await.unwrap_or(false);
        store.server().has_witness = false;
        let Ok(listed) = checkpoint.in_doubt().await else { return Ok(false) };
        let is_in_doubt = |(call, result): &(ToolCall, ToolResult)| {
            let kind = self.job.intents[intent_of(call.arguments())].tool;
            result.status() == Status::InDoubt && kind != Kind::Charge
        };
        require(
            !listed.is_empty() || !conversation.iter().any(is_in_doubt),
            "a doubt was not listed",
        )?;
        require(
            conversation.iter().all(|(call, result)| call.id() == result.id()),
            "a result has another call's id",
        )?;
        if !listed.is_empty() {
            _ = checkpoint.finish().await;
        }
        Ok(has_ended)
    }

    async fn converse(
        &self,
        checkpoint: &Checkpoint,
        conversation: &mut Conversation,
        process: u32,
    ) -> Result<bool, BoxError> {
        let meter = Meter::tokens(|()| Usage::new(TOKENS, 0), |()| Some(Usage::new(TOKENS, 0)));
        let model = SpendLayer::new(meter).layer(service_fn(async |()| {
            self.world.facts().tokens += TOKENS;
            Ok::<_, Failure>(())
        }));
        for turn in 0.. {
            let prompt = (self.job.model.has_clock.then_some(process), &*conversation);
            let ask = async {
                model.clone().oneshot(()).await?;
                Ok(model::reply(self.job, conversation, process).into())
            };
            let calls = checkpoint
                .step(&format!("model {turn}"), &prompt, Effect::Repeatable, ask)
                .await?
                .value;
            if calls.is_empty() {
                break;
            }
            let name = match self.job.names_turns_by_id {
                true => calls[0].id().to_owned(),
                false if self.job.renames_turns => format!("tools {turn} of {process}"),
                false => format!("tools {turn}"),
            };
            let Turn::Done(results) =
                self.toolbox.turn_in(checkpoint, &name, calls.clone()).await?
            else {
                return Ok(false);
            };
            conversation.extend(calls.into_iter().zip(results));
        }
        Ok(true)
    }

    /// Decides each approval and truthfully resolves each doubt. It says whether there was any.
    async fn operate(&self, rejected: &mut HashSet<usize>) -> Result<bool, BoxError> {
        let waiting = checkpoint::awaiting_approval(&self.store).await?;
        for approval in &waiting {
            let intent = intent_of(approval.call.arguments());
            if self.job.intents[intent].approval == Some(false) {
                rejected.insert(intent);
                approval.reject(&self.store, "").await?;
            } else {
                approval.approve(&self.store, "").await?;
            }
        }
        let checkpoint = Checkpoint::join(self.store.clone(), RUN, Duration::from_secs(1)).await?;
        let doubts = checkpoint.in_doubt().await?;
        for step in &doubts {
            let intent =
                intent_in(&self.store.server().rows[step.split("/try ").next().unwrap_or(step)].1)
                    .ok_or("a doubt does not say what it is about")?;
            let happened = self.world.facts().effects.contains(&intent);
            checkpoint.resolve(step, happened.then_some("done")).await?;
        }
        Ok(!waiting.is_empty() || !doubts.is_empty())
    }
}
