//! Translates a request into another API, and its answer back. There is no I/O here.

pub(crate) mod foreign;
pub(crate) mod items;
#[cfg(test)]
mod tests;

use tower_belay::Failure;

use crate::conversation::ids::ToolNames;
use crate::conversation::{
    Answer, Caller, Codec, Draft, Event, Listener, Speaker, Target, Unsupported, malformed,
    unsupported,
};
use crate::model::Dropped;
use crate::wire::framing::{self, Format, server_sent};
use crate::wire::json::{Cursor, Json, Write};

/// Each takes several times its size in the neutral form, and no model's context holds so many.
const MOST_OBJECTS: usize = 500_000;

pub(crate) struct Translated {
    pub(crate) body: Vec<u8>,
    pub(crate) dropped: Dropped,
    /// It ends in an assistant's turn that is to be continued.
    pub(crate) is_prefill: bool,
    pub(crate) way_back: WayBack,
}

pub(crate) fn translate(
    body: &[u8],
    [from, to]: [Codec; 2],
    target: &Target,
) -> Result<Translated, Unsupported> {
    let mut cursor = Cursor::trusting_strings(body);
    let request = cursor.value().ok().filter(|it| it.is_object() && cursor.end().is_ok());
    let request = request.map_or_else(|| unsupported("a body that is not a JSON object"), Ok)?;
    if body.len() > MOST_OBJECTS && memchr::memchr_iter(b'{', body).count() > MOST_OBJECTS {
        return unsupported("a request with over 500,000 objects");
    }
    let asked = from.read(request)?;
    let mut draft = Draft::new(&asked, target);
    to.write(&asked, &mut draft)?;
    let (body, Draft { dropped, names, ids, is_prefill, .. }) = (draft.finish()?, draft);
    let mut caller = asked.caller;
    (caller.tag, caller.ids) = (target.tag.clone(), ids);
    let hearing = Hearing { listener: to.listener(), names, has_ended: false };
    Ok(Translated { body, dropped, is_prefill, way_back: WayBack { api: from, hearing, caller } })
}

/// What translating an answer needs to know of its request.
pub(crate) struct WayBack {
    /// The caller's.
    pub(crate) api: Codec,
    hearing: Hearing,
    caller: Caller,
}

struct Hearing {
    listener: Box<dyn Listener>,
    names: ToolNames,
    has_ended: bool,
}

impl Hearing {
    /// The events that `read` finds, and those of the ending if it says that the answer is over.
    fn events(
        &mut self,
        read: impl FnOnce(&mut dyn Listener, &mut Vec<Event>) -> Result<bool, Failure>,
    ) -> Result<Vec<Event>, Failure> {
        let mut events = Vec::new();
        if !self.has_ended && read(&mut *self.listener, &mut events)? {
            self.has_ended = true;
            self.listener.end(&mut events)?;
        }
        for event in &mut events {
            if let Event::Call(call) = event {
                call.name = self.names.decode(&call.name).into();
            }
        }
        Ok(events)
    }
}

impl WayBack {
    /// A whole answer, in the caller's API.
    pub(crate) fn whole(mut self, answer: &[u8]) -> Result<Vec<u8>, Failure> {
        let answer = Json::parse(answer).map_err(|_| malformed("the answer is not JSON"))?;
        let events = self.hearing.events(|it, events| it.whole(answer, events).map(|()| true))?;
        Ok(self.api.write_answer(Answer::from_iter(events), self.caller).to_json())
    }

    pub(crate) fn stream(self) -> Stream {
        Stream { hearing: self.hearing, speaker: self.api.speaker(self.caller) }
    }
}

/// Translates one stream.
pub(crate) struct Stream {
    hearing: Hearing,
    speaker: Box<dyn Speaker>,
}

impl Stream {
    /// What whole `events` become.
    pub(crate) fn push(&mut self, events: &[u8]) -> Result<Vec<u8>, Failure> {
        let mut out = Vec::new();
        for raw in server_sent(events) {
            let data = framing::Event::parse(Format::ServerSent, raw).data;
            let heard = self.hearing.events(|listener, events| match Json::parse(&data) {
                Ok(event) => listener.hear(event, events),
                Err(_) => Ok(*data == *b"[DONE]"),
            })?;
            heard.into_iter().try_for_each(|it| self.speaker.say(it, &mut out))?;
        }
        Ok(out)
    }

    /// What is left when the backend's stream has ended well.
    pub(crate) fn end(&mut self) -> Result<Vec<u8>, Failure> {
        self.push(b"data: [DONE]\n\n")
    }
}
