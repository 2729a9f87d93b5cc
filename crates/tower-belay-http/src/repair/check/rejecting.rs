//! Keeps a flawed answer from the caller, and asks for it again.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::{Backend, Effect, Events, Failure, FallbackLayer, Kind, RepairLayer};

use super::CheckLayer;
use super::verdict::{Defect, Remedy};
use crate::conversation::expected::Forced;
use crate::conversation::heard::{Heard, State};
use crate::model::Report;
use crate::repair::{Answered, causes, edited, expected, label};
use crate::wire::framing::{Format, server_sent};
use crate::wire::json::{Json, Write};
use crate::wire::{Body, Buffer, HttpService, Replay};

const MOST_ROUNDS: u32 = 2;
const MOST_HELD: usize = 8 << 20;
/// Of a rejected answer, which the model is shown.
const LONGEST_SHOWN: usize = 4 << 10;

/// In a request's extensions: how often its answer has been asked for again.
#[derive(Clone, Copy)]
struct Round(u32);

/// An answer that the caller has not seen. It is the source of its failure.
#[derive(thiserror::Error)]
#[error("the answer was rejected")]
pub(super) struct Rejected {
    head: Parts,
    body: Bytes,
    backend: Arc<Backend>,
    /// The text of structured output.
    text: Option<String>,
    round: u32,
}

/// The end of a stream whose beginning the caller has. It is the source of the stream's failure.
#[derive(thiserror::Error)]
#[error("the end of the answer was rejected")]
pub(crate) struct Withheld {
    pub(crate) events: Bytes,
}

pub(super) async fn repair(
    layer: CheckLayer,
    inner: HttpService,
    request: Request<Replay>,
) -> Answered {
    if expected(&request).is_none_or(|it| it.request.is_appended) {
        return inner.oneshot(request).await;
    }
    let rounds = RepairLayer::new(|request: &Request<Replay>, flaw: &Failure| {
        ask_again(request, flaw, None)
    });
    let rounds = rounds.rounds(MOST_ROUNDS).events(layer.events.clone());
    rounds.layer(service_fn(move |it| ask(layer.clone(), inner.clone(), it))).oneshot(request).await
}

/// The request, with the complaint. `delivered` is what the caller has of the answer, which has to stand.
pub(crate) fn ask_again(
    request: &Request<Replay>,
    flaw: &Failure,
    delivered: Option<&str>,
) -> Option<Request<Replay>> {
    let (rejected, asked) = (flaw.find_source::<Rejected>(), expected(request)?);
    // The rest of a stream is joined to its beginning, and no backend stores the whole.
    let is_joined = delivered.is_some() || flaw.find_source::<Withheld>().is_some();
    (!is_joined || asked.can_do_without_storing()).then_some(())?;
    let round =
        rejected.map_or(request.extensions().get().map_or(0, |it: &Round| it.0), |it| it.round);
    let shown = rejected.and_then(|it| it.text.as_deref()).filter(|it| it.len() <= LONGEST_SHOWN);
    let why = flaw.message().unwrap_or(flaw.kind().as_str());
    let words = match (delivered, asked.format()) {
        (Some(_), _) if flaw.kind() == Kind::Truncated => {
            "Your answer was cut off. Go on from where it stops.".into()
        }
        (Some(_), _) => format!(
            "The rest of that answer could not be used: {why}. Do not repeat the text above. None of its tool calls was run. Go on from there, and make each of them again."
        ),
        (None, Some(schema)) if !matches!(asked.forced(), Forced::Tool(_)) && shown.is_some() => {
            // A backend that does not enforce the schema may not have shown it to the model either.
            let schema = Some(schema)
                .filter(|it| it.is_object())
                .map(|it| String::from_utf8_lossy(it.text()));
            let fitting = schema
                .map(|it| format!(", in a form that fits this schema: {it}"))
                .unwrap_or(".".into());
            format!("That answer could not be used: {why}. Reply with the JSON only{fitting}")
        }
        (None, _) => format!(
            "Your last try at this answer could not be used, and has been discarded: {why}. Answer again, and repeat no call that already has its result."
        ),
    };
    let edit = asked.history()?.say(delivered.map(str::trim_end).or(shown), &words)?;
    let mut again = edited(request, vec![edit]).filter(|_| round < MOST_ROUNDS)?;
    again.extensions_mut().insert(Round(round + 1));
    Some(again)
}

async fn ask(layer: CheckLayer, inner: HttpService, request: Request<Replay>) -> Answered {
    let round = request.extensions().get().map_or(0, |it: &Round| it.0);
    let (mut head, body) = inner.oneshot(request.clone()).await?.into_parts();
    let (Some(asked), Some(backend)) = (expected(&request), layer.backend.clone()) else {
        return Ok(Response::from_parts(head, body));
    };
    let is_stream = Format::of(&head.headers) == Some(Format::ServerSent);
    let report = head.extensions.get::<Report>().copied().unwrap_or_default();
    let heard = Heard::new(asked.api, asked.format().is_some());
    let (whole, heard) = match body.into_whole() {
        Ok(whole) => (whole.clone(), heard.whole(&whole, is_stream)),
        Err(body) if !is_stream => return Ok(Response::from_parts(head, body)),
        Err(body) => {
            let holds_all =
                round > 0 || asked.format().is_some() || !matches!(asked.forced(), Forced::No);
            let held = Buffer::new(request.extensions().get().cloned());
            let mut live = Live { body, heard, held, unheld: Vec::new(), is_over: false };
            while !live.is_over && live.unheld.is_empty() {
                live.read(|it| !holds_all && it.has_shown_anything()).await?;
            }
            if !live.unheld.is_empty() {
                let judge = move |heard: &Heard| layer.defect(&request, heard, report);
                return Ok(Response::from_parts(head, live.go_on(judge)));
            }
            (live.held.take(), live.heard)
        }
    };
    let (body, change) = match layer.defect(&request, &heard, report) {
        None => (whole, None),
        Some(Defect { remedy: Remedy::Unwrap(json), .. })
            if let Some(plain) = with_text(&whole, asked.api.text_path(), &json) =>
        {
            head.headers.remove(CONTENT_LENGTH);
            (plain, Some("unwrapped_json"))
        }
        Some(defect) => {
            let text = heard.text().filter(|_| heard.has_words() && heard.calls.is_empty());
            head.extensions.get_or_insert_default::<Report>().note_flaw(defect.kind);
            return Err(defect.failure().with_source(Rejected {
                head,
                body: whole,
                backend,
                text,
                round,
            }));
        }
    };
    let mut response = Response::from_parts(head, body.into());
    change
        .into_iter()
        .chain((round > 0).then_some("reply"))
        .for_each(|it| label(&mut response, it, &layer.events));
    Ok(response)
}

impl CheckLayer {
    fn defect(&self, request: &Request<Replay>, heard: &Heard, report: Report) -> Option<Defect> {
        let defect = self.schemas.judge(expected(request)?, heard, report.output_limit().is_some());
        // A hosted tool, such as one that runs code, would run again.
        defect.filter(|it| !matches!(it.remedy, Remedy::None) && !heard.has_other_output())
    }
}

/// `None` unless the answer is JSON, and has just one string at `path`.
fn with_text(answer: &[u8], path: &str, text: &str) -> Option<Bytes> {
    let mut strings = Vec::new();
    Json::parse(answer).ok()?.each(path, &mut |it| strings.push(it));
    let [old] = strings[..] else { return None };
    let at = old.range_in(answer);
    old.is_string()
        .then(|| [&answer[..at.start], &text.to_json(), &answer[at.end..]].concat().into())
}

/// A stream, of which each event is either held or free to go to the caller.
struct Live {
    body: Body,
    heard: Heard,
    held: Buffer,
    unheld: Vec<u8>,
    is_over: bool,
}

impl Live {
    async fn read(&mut self, may_pass: impl Fn(&Heard) -> bool) -> Result<(), Failure> {
        let Some(frame) = self.body.frame().await.transpose()? else {
            self.heard.end();
            self.is_over = true;
            return Ok(());
        };
        for event in server_sent(&frame.into_data().unwrap_or_default()) {
            self.heard.push(event);
            let (signs, state) = (self.heard.signs(), self.heard.state);
            let is_ending = signs.has_begun_a_call || signs.has_stopped || state != State::Going;
            let holds = state != State::Unknown && (is_ending || !may_pass(&self.heard));
            if !(holds && self.held.len() < MOST_HELD && self.held.try_extend(event)) {
                self.unheld.extend_from_slice(&self.held.take());
                self.unheld.extend_from_slice(event);
                // What has gone to the caller cannot be taken back.
                self.heard.state = if holds { State::Unknown } else { state };
            }
        }
        Ok(())
    }

    fn go_on(self, judge: impl Fn(&Heard) -> Option<Defect> + Send + 'static) -> Body {
        Body::from_frames(stream::try_unfold(Some((self, judge)), async |state| {
            let Some((mut live, judge)) = state else { return Ok(None) };
            if live.unheld.is_empty() && live.is_over {
                let events = live.held.take();
                return match judge(&live.heard) {
                    Some(defect) => Err(defect.failure().with_source(Withheld { events })),
                    None => Ok(Some((Frame::data(events), None))),
                };
            }
            if live.unheld.is_empty() {
                live.read(|_| true).await?;
            }
            // The backend is at work, and the caller's own idle timeout should know.
            let events = Some(std::mem::take(&mut live.unheld)).filter(|it| !it.is_empty());
            Ok(Some((Frame::data(events.unwrap_or(b":\n\n".into()).into()), Some((live, judge)))))
        }))
    }
}

impl Rejected {
    /// The first answer that was rejected on the way to `failure`. It is better than none.
    pub(super) async fn first_in(failure: &Failure, events: &Events) -> Option<Response<Body>> {
        let Self { head, body, backend, .. } =
            causes(failure).into_iter().find_map(Failure::find_source)?;
        let answer = service_fn(async |()| Ok::<_, Failure>(()));
        let labelling =
            FallbackLayer::new(Effect::Repeatable, Backend::clone(backend)).events(events.clone());
        let mut response = Response::from_parts(head.clone(), body.clone().into());
        response
            .extensions_mut()
            .insert(labelling.layer(answer).oneshot(()).await.ok()?.provenance);
        Some(response)
    }
}

impl std::fmt::Debug for Rejected {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Rejected")
    }
}

impl std::fmt::Debug for Withheld {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Withheld")
    }
}
