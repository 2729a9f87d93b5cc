//! A chat completion's answer, as a message.

use tower_belay::Failure;

use super::calls::{Call, OpenCalls};
use super::{Context, Direction, malformed, usage_in, write_event};
use crate::model::usage::Tokens;
use crate::translate::{ModelApi, reasoning};
use crate::wire::json::{Array, Json, NULL, Object, Text, Write, object};

/// What a whole answer and a stream have in common.
struct Message {
    context: Context,
    tokens: Tokens,
    finish_reason: String,
    /// vLLM says which stop sequence it met.
    stop_sequence: Option<String>,
    has_thought: bool,
    has_called: bool,
    has_refused: bool,
}

/// A choice's message, or a piece of it.
struct Said<'a> {
    reasoning: Option<Json<'a>>,
    text: Option<Text>,
    calls: Json<'a>,
}

impl Message {
    fn new(context: Context) -> Self {
        let (tokens, finish_reason) = Default::default();
        Self {
            context,
            tokens,
            finish_reason,
            stop_sequence: None,
            has_thought: false,
            has_called: false,
            has_refused: false,
        }
    }

    fn read<'a>(&mut self, answer: Json<'a>, field: &str) -> Said<'a> {
        let [choices, usage, groq] = answer.pick(["choices", "usage", "x_groq"]);
        let choice = choices.find("*", Some).unwrap_or(Json::NULL);
        let [said, finish, stop, own_usage] =
            choice.pick([field, "finish_reason", "stop_reason", "usage"]);
        [usage, own_usage, groq.get("usage")]
            .into_iter()
            .for_each(|usage| self.tokens.absorb(usage));
        if finish.has_text() {
            (self.finish_reason, self.stop_sequence) =
                (finish.word().into(), stop.as_str().map(Into::into));
        }
        let [content, refusal, thought, other_thought, calls] =
            said.pick(["content", "refusal", "reasoning_content", "reasoning", "tool_calls"]);
        let mut text = Text::default();
        text.push("", content);
        content.each("*/text", &mut |part| text.push("", part));
        text.push("", refusal);
        let reasoning = [thought, other_thought]
            .into_iter()
            .find(|it| it.has_text() && self.context.shows_reasoning);
        self.has_thought |= reasoning.is_some();
        self.has_refused |= refusal.has_text();
        Said { reasoning, text: text.non_empty(), calls }
    }

    fn signature(&self, extra: &str) -> String {
        reasoning::mark(&self.context.tag, extra)
    }

    /// The signature of a thinking block that has to come first, the call's block, and its input.
    fn call<'a>(
        &mut self,
        call: &'a Call,
    ) -> Result<Option<(Option<String>, Object, Json<'a>)>, Failure> {
        let Some(input) = call.input(self.stop_reason() == "max_tokens")? else { return Ok(None) };
        let needs_block = !call.extra.is_empty() || (self.context.must_think && !self.has_thought);
        (self.has_thought, self.has_called) = (self.has_thought || needs_block, true);
        let id = self.context.ids.next(&call.id);
        let block =
            object! { "type": "tool_use", "id": id, "name": self.context.names.decode(&call.name) };
        Ok(Some((needs_block.then(|| self.signature(&call.extra)), block, input)))
    }

    /// A reason that we do not know is passed on as it is.
    fn stop_reason(&self) -> &str {
        match &*self.finish_reason {
            "length" | "model_length" | "max_tokens" => "max_tokens",
            "content_filter" => "refusal",
            reason @ "function_call" if !self.has_called => reason,
            "" | "stop" | "eos" | "end_turn" | "tool_calls" | "function_call" => match () {
                () if self.has_called => "tool_use",
                () if self.has_refused => "refusal",
                () if self.stop_sequence.is_some() => "stop_sequence",
                () => "end_turn",
            },
            unknown => unknown,
        }
    }

    fn with_ending(&self, message: Object) -> Object {
        let message = message.with("stop_reason", self.stop_reason());
        match &self.stop_sequence {
            Some(sequence) => message.with("stop_sequence", sequence),
            None => message.with("stop_sequence", NULL),
        }
    }

    fn usage(&self) -> Object {
        usage_in(ModelApi::Messages, self.tokens.usage().unwrap_or_default())
    }

    fn head(&self, answer: Json<'_>, content: Array) -> Object {
        let [id, model] = answer.pick(["id", "model"]).map(|it| it.as_str().unwrap_or_default());
        object! { "id": id, "type": "message", "role": "assistant", "model": model, "content": content, "usage": self.usage() }
    }
}

fn thinking(words: impl Write, signature: &str) -> Object {
    object! { "type": "thinking", "thinking": words, "signature": signature }
}

pub(super) fn whole(answer: Json<'_>, context: Context) -> Result<Object, Failure> {
    if !answer.get("choices").is_array() {
        return Err(malformed("the answer is not a chat completion"));
    }
    let (mut message, mut content) = (Message::new(context), Array::default());
    let said = message.read(answer, "message");
    content.push(said.reasoning.map(|words| thinking(words, &message.signature(""))));
    content.push(said.text.map(|text| object! { "type": "text", "text": text }));
    said.calls.try_elements(|written| {
        let mut call = Call::default();
        call.extend(written);
        if let Some((signature, block, input)) = message.call(&call)? {
            content.push(signature.map(|signature| thinking("", &signature)));
            content.push(block.with("input", input));
        }
        Ok::<_, Failure>(())
    })?;
    Ok(message.with_ending(message.head(answer, content)))
}

pub(super) struct Events {
    message: Message,
    calls: OpenCalls,
    open: Option<Block>,
    /// How many blocks have been closed.
    index: usize,
    has_begun: bool,
    has_ended: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Thinking,
    Text,
}

fn emit(out: &mut Vec<u8>, name: &str, fields: Object) {
    write_event(out, Some(name), fields.with("type", name));
}

impl Events {
    pub(super) fn new(context: Context) -> Self {
        let (message, calls) = (Message::new(context), OpenCalls::default());
        Self { message, calls, open: None, index: 0, has_begun: false, has_ended: false }
    }

    fn start(&self, block: Object, out: &mut Vec<u8>) {
        emit(out, "content_block_start", object! { "index": self.index, "content_block": block });
    }

    fn delta(&self, delta: Object, out: &mut Vec<u8>) {
        emit(out, "content_block_delta", object! { "index": self.index, "delta": delta });
    }

    fn stop(&mut self, signature: Option<String>, out: &mut Vec<u8>) {
        if let Some(signature) = signature {
            self.delta(object! { "type": "signature_delta", "signature": signature }, out);
        }
        emit(out, "content_block_stop", object! { "index": self.index });
        self.index += 1;
    }

    fn switch_to(&mut self, block: Option<Block>, out: &mut Vec<u8>) {
        match std::mem::replace(&mut self.open, block) {
            open if open == block => return,
            Some(open) => {
                self.stop((open == Block::Thinking).then(|| self.message.signature("")), out)
            }
            None => {}
        }
        match block {
            Some(Block::Thinking) => self.start(thinking("", ""), out),
            Some(Block::Text) => self.start(object! { "type": "text", "text": "" }, out),
            None => {}
        }
    }

    fn write_calls(
        &mut self,
        calls: impl IntoIterator<Item = Call>,
        out: &mut Vec<u8>,
    ) -> Result<(), Failure> {
        for call in calls {
            let Some((signature, block, input)) = self.message.call(&call)? else { continue };
            self.switch_to(None, out);
            if signature.is_some() {
                self.start(thinking("", ""), out);
                self.stop(signature, out);
            }
            self.start(block.with("input", Object::default()), out);
            let input = String::from_utf8_lossy(input.text());
            self.delta(object! { "type": "input_json_delta", "partial_json": input }, out);
            self.stop(None, out);
        }
        Ok(())
    }
}

impl Direction for Events {
    fn read(&mut self, chunk: Json<'_>, out: &mut Vec<u8>) -> Result<(), Failure> {
        let said = self.message.read(chunk, "delta");
        // Azure's first chunk has no id, and no choices.
        if !self.has_begun && chunk.find("choices/*", Some).is_some() {
            self.has_begun = true;
            let message = self
                .message
                .head(chunk, Array::default())
                .with("stop_reason", NULL)
                .with("stop_sequence", NULL);
            emit(out, "message_start", object! { "message": message });
        }
        if let Some(words) = said.reasoning {
            self.switch_to(Some(Block::Thinking), out);
            self.delta(object! { "type": "thinking_delta", "thinking": words }, out);
        }
        if let Some(text) = said.text {
            self.switch_to(Some(Block::Text), out);
            self.delta(object! { "type": "text_delta", "text": text }, out);
        }
        said.calls.try_elements(|piece| {
            let over = self.calls.push(piece)?;
            self.write_calls(over, out)
        })
    }

    /// The ending waits until here, because usage comes after the finish reason.
    fn end(&mut self, out: &mut Vec<u8>) -> Result<(), Failure> {
        if std::mem::replace(&mut self.has_ended, true) {
            return Ok(());
        }
        if !self.has_begun {
            return Err(malformed("the stream is not a chat completion"));
        }
        let calls = self.calls.take();
        self.write_calls(calls, out)?;
        self.switch_to(None, out);
        let ending = self.message.with_ending(Object::default());
        emit(out, "message_delta", object! { "delta": ending, "usage": self.message.usage() });
        emit(out, "message_stop", Object::default());
        Ok(())
    }
}
