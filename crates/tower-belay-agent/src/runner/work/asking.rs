//! Asks the model for its next reply, or near a limit for its last.

use std::time::Duration;

use futures_util::TryStreamExt;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};
use tower_belay::{Category, Effect, Failure, Kind, Limit, Outcome};
use tower_belay_http::Piece;

use super::Work;
use crate::checkpoint::{CheckpointError, StepError};
use crate::runner::log::{Entry, Reply, step_name};
use crate::runner::room::Room;
use crate::runner::{Answer, Update};
use crate::status::will_pass;
use crate::util::cut;
use crate::{Format, ToolCall};

const WRAP_UP: &str = "[This job has reached one of its limits, and no more tools can be used. Give your best answer from what you have, and say what is left undone.]";
/// For a stream that breaks off. The client has already retried any other failure.
const MOST_TRIES: usize = 3;
/// How long a job that was picked up waits for its model, and the waits between its tries.
const PATIENCE: Duration = Duration::from_secs(5 * 60);
const SHORTEST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// In bytes, where tools' results have to be cut for a last answer to fit.
const RESULT_LENGTHS: [usize; 6] = [16_384, 4_096, 1_024, 256, 64, 0];

#[derive(Serialize)]
struct Request<'a> {
    #[serde(flatten)]
    fields: &'a Map<String, Value>,
    messages: Vec<&'a RawValue>,
}

impl Work {
    /// `limit` is one that a tool has met.
    pub(super) async fn ask(&mut self, limit: Option<Limit>) -> Result<(), CheckpointError> {
        let (name, before, start) =
            (step_name(self.log.0.len()), self.log.last_id(), Instant::now());
        let spent = self.room.spent_tokens();
        let work =
            async { Ok(Outcome::from(self.log.link(Entry::Replied(self.reply(limit).await?)))) };
        let link = self.checkpoint.step(&name, &before, Effect::Repeatable, Box::pin(work)).await;
        let cost = self.room.spent_tokens().saturating_sub(spent);
        match link {
            Ok(link) => {
                let bytes = self.messages.iter().map(|it| it.get().len()).sum();
                self.room.note_reply(start.elapsed(), cost, bytes);
                self.failing_since = None;
                self.add(link.value);
            }
            Err(StepError::Failed(failure)) => match self.wait_after(&failure, cost, start) {
                Some(wait) => sleep(wait).await,
                None => self.save(Entry::Failed(failure)).await?,
            },
            Err(StepError::Checkpoint(error)) => return Err(error),
        }
        Ok(())
    }

    /// How long to wait before asking again, unless the job is to fail.
    ///
    /// A job that was picked up has no caller to post it again. And after a restart, the client does not
    /// wait out an outage, since its backend has never answered.
    fn wait_after(&mut self, failure: &Failure, cost: u64, asked_at: Instant) -> Option<Duration> {
        let failing_for = self.failing_since.get_or_insert(asked_at).elapsed();
        let wait = failing_for.clamp(SHORTEST_WAIT, LONGEST_WAIT);
        let wait = wait.mul_f64(rand::random_range(0.5..1.0));
        let wait = wait.max(failure.retry_after().unwrap_or_default());
        let is_worth_it = self.picked_up.is_some() && will_pass(failure) && cost == 0;
        let has_time = wait < PATIENCE.saturating_sub(failing_for) && self.room.has_time_for(wait);
        (is_worth_it && has_time).then_some(wait)
    }

    async fn reply(&self, limit: Option<Limit>) -> Result<Reply, Failure> {
        let mut fields = self.fields();
        let bytes = |fields: &Map<_, _>, messages: &[Box<RawValue>]| {
            let system = self.agent.settings.system.as_ref().map_or(0, String::len);
            system
                + json!(fields).to_string().len()
                + messages.iter().map(|it| it.get().len()).sum::<usize>()
        };
        let limit =
            match limit.map_or_else(|| self.room.for_a_turn(bytes(&fields, &self.messages)), Err) {
                Err(limit) => limit,
                Ok(turn) => match (
                    turn.scope(self.listen(&fields, &self.messages)).await,
                    Room::used_up(&turn),
                ) {
                    (Ok(reply), Some(limit)) if reply.answer.flaw == Some(Kind::Truncated) => {
                        self.tell(Update::Retracted);
                        limit
                    }
                    (Err(failure), Some(limit)) if failure.kind() == Kind::Truncated => limit,
                    (Err(failure), _) => {
                        failure.limit().filter(|it| *it != Limit::Time).ok_or(failure)?
                    }
                    (reply, _) => return reply,
                },
            };

        // Some providers refuse a history with calls unless the tools are still listed.
        fields.extend(fields.contains_key("tools").then(|| ("tool_choice".into(), "none".into())));
        let mut messages = self.messages.clone();
        messages.extend(to_raw_value(&json!({ "role": "user", "content": WRAP_UP })));
        for length in RESULT_LENGTHS {
            if !self.room.fits_a_last_answer(bytes(&fields, &messages)) {
                messages.iter_mut().for_each(|it| shorten_result(it, length));
            }
        }
        let last = self.room.for_a_last_answer(bytes(&fields, &messages));
        let reply = last.scope(self.listen(&fields, &messages)).await;
        let mut reply = reply.map_err(|it| self.room.explain(it))?;
        reply.message.as_object_mut().map(|it| it.remove("tool_calls"));
        match reply.answer.text.trim().is_empty() {
            true => Err(limit.reached().with_message(format!(
                "the job is at its limit on {limit}, and the model gave no last answer"
            ))),
            false => Ok(Reply { calls: Vec::new(), limit: Some(limit), ..reply }),
        }
    }

    /// All of a request but its messages.
    fn fields(&self) -> Map<String, Value> {
        let (settings, mut fields) = (&self.agent.settings, Map::new());
        let tools = settings.toolbox.definitions(Format::OpenAi);
        fields.extend([("model".into(), "default".into()), ("stream".into(), true.into())]);
        fields.extend((!tools.is_empty()).then(|| ("tools".into(), tools.into())));
        fields.extend(settings.fields.clone());
        fields.remove("messages");
        if fields["stream"] == true {
            fields.entry("stream_options").or_insert_with(|| json!({ "include_usage": true }));
        }
        fields.retain(|_, it| !it.is_null());
        fields
    }

    async fn listen(
        &self,
        fields: &Map<String, Value>,
        messages: &[Box<RawValue>],
    ) -> Result<Reply, Failure> {
        let system = self.agent.settings.system.as_ref();
        let system =
            system.and_then(|it| to_raw_value(&json!({ "role": "system", "content": it })).ok());
        let request =
            Request { fields, messages: system.iter().chain(messages).map(|it| &**it).collect() };
        let mut tries = 1..;
        loop {
            let Outcome { value: mut pieces, provenance, .. } =
                self.agent.settings.model.stream(&request).await?;
            let answer = Answer { text: String::new(), provenance, flaw: None };
            let mut reply = Reply { message: Value::Null, answer, calls: Vec::new(), limit: None };
            let failure = loop {
                match pieces.try_next().await {
                    Ok(Some(piece)) => self.hear(piece, &mut reply),
                    Ok(None) if reply.calls.is_empty() && reply.answer.text.trim().is_empty() => {
                        let kind = reply.answer.flaw.unwrap_or(Kind::Empty);
                        break Failure::new(kind)
                            .with_message("the model's reply has no text and no call");
                    }
                    Ok(None) => return Ok(reply),
                    Err(failure) => break failure,
                }
            };
            if !reply.answer.text.is_empty() {
                self.tell(Update::Retracted);
            }
            if failure.category() != Category::Transient || tries.next() == Some(MOST_TRIES) {
                return Err(failure);
            }
        }
    }

    fn hear(&self, piece: Piece, reply: &mut Reply) {
        match piece {
            Piece::Text(text) => {
                reply.answer.text += &text;
                self.tell(Update::Text(text));
            }
            Piece::Call { id, name, arguments } => {
                let parsed = serde_json::from_str(&arguments).ok().filter(Value::is_object);
                reply.calls.push(ToolCall::new(id, name, parsed.unwrap_or(arguments.into())));
            }
            Piece::End { mut messages, flaw } => {
                (reply.message, reply.answer.flaw) = (messages.pop().unwrap_or_default(), flaw)
            }
            _ => {}
        }
    }

    fn tell(&self, update: Update) {
        self.feed.send_modify(|it| it.updates.push(update));
    }
}

fn shorten_result(raw: &mut Box<RawValue>, length: usize) {
    let mut message: Value = serde_json::from_str(raw.get()).unwrap_or_default();
    if message["role"] == "tool"
        && let Value::String(content) = &mut message["content"]
        && cut(content, length)
    {
        *content += " [cut]";
        *raw = to_raw_value(&message).expect("it is JSON");
    }
}
