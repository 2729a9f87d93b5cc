//! An answer as far as it has come, for judging it. It can also be written out again as plain text.

use tower_belay::Usage;

use super::Codec;
use super::answer::{Answer, Caller, Ending, Event, Head, Listener, Signs, Stop};
use super::calls::BROKEN_CALL;
use crate::model::items::new_id;
use crate::wire::framing::{self, Format};
use crate::wire::json::{Cursor, Json, Text, Write, object};

const MOST_BYTES: usize = 8 << 20;

pub(crate) struct Heard {
    listener: Box<dyn Listener>,
    /// `None` unless the text is wanted.
    text: Option<Text>,
    pub(crate) model: String,
    has_words: bool,
    has_thought: bool,
    pub(crate) is_refused: bool,
    /// Each one's name and arguments.
    pub(crate) calls: Vec<(String, String)>,
    bytes: usize,
    pub(crate) state: State,
    pub(crate) usage: Option<Usage>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum State {
    Going,
    Done,
    /// It has reached a limit on its length.
    Cut,
    /// It has stopped for some other reason, such as a filter or a pause.
    Stopped,
    /// It has a call that cannot be read, for this reason.
    Broken(&'static str),
    /// It is too large, or in no shape that we know.
    Unknown,
}

impl Heard {
    pub(crate) fn new(api: Codec, keeps_text: bool) -> Self {
        let (has_words, has_thought, is_refused, calls, bytes, usage) = Default::default();
        let (listener, text, state) =
            (api.listener(), keeps_text.then(Text::default), State::Going);
        Self {
            listener,
            text,
            model: String::new(),
            has_words,
            has_thought,
            is_refused,
            calls,
            bytes,
            state,
            usage,
        }
    }

    /// Takes in a body that is all here, which may be a stream.
    pub(crate) fn whole(mut self, body: &[u8], is_stream: bool) -> Self {
        match is_stream {
            true => framing::server_sent(body).for_each(|event| self.push(event)),
            false => self.take(|it, events| it.whole(value(body), events).map(|()| true)),
        }
        self.end();
        self
    }

    /// Takes in one server-sent event.
    pub(crate) fn push(&mut self, raw: &[u8]) {
        let data = framing::Event::parse(Format::ServerSent, raw).data;
        self.take(|it, events| Ok(*data == *b"[DONE]" || it.hear(value(&data), events)?));
    }

    pub(crate) fn end(&mut self) {
        self.take(|_, _| Ok(true));
    }

    fn take(
        &mut self,
        read: impl FnOnce(&mut dyn Listener, &mut Vec<Event>) -> Result<bool, tower_belay::Failure>,
    ) {
        if self.state != State::Going {
            return;
        }
        let mut events = Vec::new();
        let result = read(&mut *self.listener, &mut events);
        let result = result
            .and_then(|is_over| if is_over { self.listener.end(&mut events) } else { Ok(()) });
        events.into_iter().for_each(|event| self.note(event));
        match result {
            Err(failure) if failure.message() == Some(BROKEN_CALL) => {
                self.state = State::Broken(BROKEN_CALL)
            }
            Ok(()) if self.bytes <= MOST_BYTES => {}
            _ => self.state = State::Unknown,
        }
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::Text(more) => {
                self.has_words = self.has_words || !more.is_blank();
                if let Some(text) = &mut self.text {
                    self.bytes += more.bytes();
                    text.append("", &more);
                }
            }
            Event::Refusal(_) => self.is_refused = true,
            Event::Thinking(_) => self.has_thought = true,
            Event::Call(call) => {
                self.bytes +=
                    call.name.len() + call.arguments.len() + size_of::<(String, String)>();
                self.calls.push((call.name, call.arguments));
            }
            Event::End(Ending { stop, usage }) => {
                self.usage = usage;
                self.state = match stop {
                    Stop::Done => State::Done,
                    Stop::Length => State::Cut,
                    Stop::Sequence(_) | Stop::Filtered | Stop::Other(_) => State::Stopped,
                };
            }
            Event::Begin(head) => self.model = head.model,
            Event::Sealed(_) => {}
        }
    }

    pub(crate) fn signs(&self) -> Signs {
        self.listener.signs()
    }

    pub(crate) fn claims_calls(&self) -> bool {
        self.signs().claims_calls
    }

    pub(crate) fn has_other_output(&self) -> bool {
        self.signs().has_other_output
    }

    pub(crate) fn has_words(&self) -> bool {
        self.has_words
    }

    /// Whether a person would have something to read by now.
    pub(crate) fn has_shown_anything(&self) -> bool {
        self.has_words || self.has_thought || self.is_refused
    }

    pub(crate) fn text(&self) -> Option<String> {
        self.text.as_ref()?.decoded()
    }
}

fn value(text: &[u8]) -> Json<'_> {
    Cursor::trusting_strings(text).value().unwrap_or_default()
}

impl Codec {
    /// Where a whole answer has its text.
    pub(crate) fn text_path(self) -> &'static str {
        match self {
            Self::Chat => "choices/*/message/content",
            Self::Messages => "content/*/text",
            Self::Responses => "output/*/content/*/text",
        }
    }

    /// An answer to `request` that is just `text`, and has used no tokens.
    pub(crate) fn answer_with(self, request: &[u8], text: &str, is_stream: bool) -> Vec<u8> {
        let [model, options] = value(request).pick(["model", "stream_options"]);
        let bare = object! { "model": model, "stream_options": options }.to_json();
        let asked = self.read(value(request)).or_else(|_| self.read(value(&bare)));
        let caller = asked.map_or_else(|_| Caller::default(), |it| it.caller);
        let id = new_id(match self {
            Self::Chat => "chatcmpl",
            Self::Messages => "msg",
            Self::Responses => "resp",
        });
        let head = Head::of(value(&object! { "id": id, "model": model }.to_json()));
        let ending = Ending { stop: Stop::Done, usage: Some(Usage::default()) };
        let events = [Event::Begin(head), Event::Text(text.into()), Event::End(ending)];
        if !is_stream {
            return self.write_answer(Answer::from_iter(events), caller).to_json();
        }
        let (mut speaker, mut out) = (self.speaker(caller), Vec::new());
        events.into_iter().for_each(|event| _ = speaker.say(event, &mut out));
        out
    }
}
