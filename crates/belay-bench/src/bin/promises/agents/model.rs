//! A model that works through a job's intents, and believes what its results tell it.

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tower_belay_agent::{Status, ToolCall, ToolResult};

use super::job::Job;

pub(super) type Conversation = Vec<(ToolCall, ToolResult)>;

/// Its next calls, or none once it has nothing left to do.
pub(super) fn reply(job: &Job, conversation: &Conversation, process: u32) -> Vec<ToolCall> {
    let (habits, turn) = (job.model, conversation.len() as u64);
    let dice = |varies: bool| {
        SmallRng::seed_from_u64(
            job.seed << 16 | turn << 8 | if varies { process.into() } else { 0 },
        )
    };
    // A call can be taken for a rewording of each other effect in turn, and is held back each time.
    let most_repeats = job.intents.len().max(3);
    let mut due = Vec::new();
    for (number, intent) in job.intents.iter().enumerate() {
        let own = Vec::from_iter(
            conversation.iter().filter(|(call, _)| intent_of(call.arguments()) == number),
        );
        let was_done = conversation
            .iter()
            .any(|(_, it)| it.message().is_some_and(|it| it.contains(&label(number))));
        let arguments = match own.last() {
            _ if was_done || own.len() > most_repeats => continue,
            Some((call, result)) if was_not_run(result) => call.arguments().clone(),
            Some((call, result)) if habits.repeats && own.len() == 1 && !is_answer(result) => {
                call.arguments().clone()
            }
            Some(_) => continue,
            None => {
                json!({ "intent": label(number), "words": if habits.rewords { process } else { 0 } })
            }
        };
        due.push(ToolCall::new(
            format!("{process}-{turn}-{number}"),
            format!("{:?}", intent.tool),
            arguments,
        ));
    }
    if habits.regroups {
        due.shuffle(&mut dice(true));
    }
    due.truncate(dice(habits.regroups).random_range(1..4));
    if habits.reorders {
        due.shuffle(&mut dice(true));
    }
    due
}

fn is_answer(result: &ToolResult) -> bool {
    matches!(result.status(), Status::Succeeded | Status::Degraded)
}

fn was_not_run(result: &ToolResult) -> bool {
    result.message().is_some_and(|it| it.contains("This call was not run"))
}

fn label(intent: usize) -> String {
    format!("intent{intent}")
}

pub(super) fn intent_of(arguments: &Value) -> usize {
    intent_in(arguments["intent"].as_str().unwrap_or_default()).expect("each call has an intent")
}

/// The first intent that `text` names.
pub(super) fn intent_in(text: &str) -> Option<usize> {
    text.match_indices("intent")
        .find_map(|(at, word)| text.get(at + word.len()..)?.get(..1)?.parse().ok())
}
