//! Answers from an earlier answer, or with the operator's words, when no backend does.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response};
use http_body_util::BodyStream;
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_belay::event::What;
use tower_belay::fallback::Memory;
use tower_belay::{Category, Effect, Events, Failure, FallbackLayer, Kind, Kinds};

use super::check::fits_as_text;
use super::{Answered, Inspected, around, expected};
use crate::conversation::heard::{Heard, State};
use crate::model::records::digest;
use crate::model::{Owner, Report};
use crate::wire::cache::Cache;
use crate::wire::framing::{Format, server_sent};
use crate::wire::json::Json;
use crate::wire::secrets::is_credential_header;
use crate::wire::{Body, HttpService, Replay};

const LONGEST_ANSWER: usize = 256 << 10;
const MOST_BYTES: usize = 64 << 20;

type Key = [u8; 16];

/// Stands in for a model when every backend has failed, in the caller's API, and streamed if it asked.
///
/// A request that is itself at fault keeps its error, so that its caller can shorten or correct it. So
/// does one whose side effect is in doubt.
///
/// - **Readiness**: it is always ready, and waits for the inner service in its future.
/// - **Cloning** is needed of the service. Clones share their answers.
/// - **Cancellation** is the inner service's.
/// - **Cost**, with [`last_good`](Self::last_good), is a digest of the request and up to 64 MiB of answers.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LastResortLayer {
    answers: Arc<Answers>,
    max_age: Option<Duration>,
    default: Option<Arc<str>>,
    never_on: Kinds,
    events: Events,
}

type Answers = Cache<Key, (Arc<str>, Instant), MOST_BYTES>;

struct Recall(Option<(Arc<str>, Duration)>);

impl LastResortLayer {
    /// Stands in with nothing, until it is given something.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a request its own earlier answer, if that is no older than `max_age` and is only text.
    ///
    /// It must have the same [`Owner`], credentials and body, apart from whether it streams. The answer
    /// is labelled as degraded, from `"cache"`, with its age.
    pub fn last_good(self, max_age: Duration) -> Self {
        Self { max_age: Some(max_age), ..self }
    }

    /// Failing that, answers with `text`, labelled as minimal, from `"default"`. A request that forces a
    /// tool, or whose schema the text does not fit, keeps its error.
    pub fn default_answer(self, text: impl Into<Arc<str>>) -> Self {
        Self { default: Some(text.into()), ..self }
    }

    /// Also leaves failures of `kinds` as they are.
    pub fn never_on(self, kinds: impl Into<Kinds>) -> Self {
        Self { never_on: kinds.into(), ..self }
    }

    /// Says where to report an answer that stands in.
    pub fn events(self, events: Events) -> Self {
        Self { events: events.except(What::Unanswered), ..self }
    }

    async fn stand_in(
        &self,
        request: &Request<Replay>,
        key: Option<Key>,
        failure: Failure,
    ) -> Answered {
        let Some(asked) = expected(request).filter(|it| it.can_do_without_storing()) else {
            return Err(failure);
        };
        let kept = key.and_then(|key| self.answers.get(&key));
        let kept =
            kept.map(|(text, at)| (text, at.elapsed())).filter(|it| Some(it.1) <= self.max_age);
        let chain = FallbackLayer::new(Effect::Repeatable, "").events(self.events.clone());
        let chain =
            chain.never_on(Category::Request).never_on(self.never_on).or_recall(Recall(kept));
        // A model or an earlier answer that is not found is most often the caller's mistake.
        let chain = chain.never_on(Kind::NotFound);
        let default = self.default.clone().filter(|text| fits_as_text(asked, text));
        let chain =
            default.into_iter().fold(chain, |it, text| it.or_default(move |(), _| text.clone()));
        // A spent budget is for the caller to hear of, or its agent would go on for ever.
        let failed = service_fn(async |()| Err::<Arc<str>, _>(failure.clone()));
        let Ok(outcome) = chain.never_on(Kind::BudgetExhausted).layer(failed).oneshot(()).await
        else {
            return Err(failure);
        };
        let is_stream = crate::model::asks_for_stream(request);
        let mut response =
            Response::new(asked.api.answer_with(asked.body, &outcome.value, is_stream).into());
        let media = if is_stream { "text/event-stream" } else { "application/json" };
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media));
        response.extensions_mut().insert(outcome.provenance);
        response.extensions_mut().get_or_insert_default::<Report>().attempts = failure.attempts();
        Ok(response)
    }
}

impl<S: Inspected> Layer<S> for LastResortLayer {
    type Service = HttpService;

    fn layer(&self, inner: S) -> HttpService {
        around(self, inner, answer)
    }
}

async fn answer(layer: LastResortLayer, inner: HttpService, request: Request<Replay>) -> Answered {
    let Some(asked) = expected(&request) else { return inner.oneshot(request).await };
    let key =
        layer.max_age.filter(|_| !asked.request.is_appended).map(|_| key(&request, asked.body));
    let response = match inner.oneshot(request.clone()).await {
        Ok(response) => response,
        Err(failure) => return layer.stand_in(&request, key, failure).await,
    };
    let has_flaw = response.extensions().get().copied().and_then(Report::flaw).is_some();
    let Some(key) = key.filter(|_| !has_flaw) else { return Ok(response) };
    let is_stream = Format::of(response.headers()) == Some(Format::ServerSent);
    let mut heard = Heard::new(asked.api, true);
    let keep = move |heard: &Heard| {
        let is_text = heard.calls.is_empty() && !heard.claims_calls() && !heard.is_refused;
        let text =
            heard.text().filter(|it| is_text && heard.has_words() && it.len() <= LONGEST_ANSWER);
        let text = text.filter(|it| {
            !heard.has_other_output()
                && expected(&request).is_some_and(|asked| fits_as_text(asked, it))
        });
        text.filter(|_| heard.state == State::Done)
            .into_iter()
            .for_each(|it| layer.answers.insert(key, (Arc::from(&*it), Instant::now()), it.len()));
    };
    Ok(response.map(|body| match body.into_whole() {
        Ok(whole) => {
            keep(&heard.whole(&whole, is_stream));
            whole.into()
        }
        Err(body) if is_stream => {
            Body::from_frames(BodyStream::new(body).inspect_ok(move |frame| {
                if heard.state == State::Going {
                    frame
                        .data_ref()
                        .into_iter()
                        .flat_map(|it| server_sent(it))
                        .for_each(|it| heard.push(it));
                    (heard.state == State::Done).then(|| keep(&heard));
                }
            }))
        }
        Err(body) => body,
    }))
}

fn key(request: &Request<Replay>, body: &[u8]) -> Key {
    let owner = request.extensions().get().map(Owner::name);
    let keys = Vec::from_iter(
        request.headers().iter().filter(|(name, value)| is_credential_header(name, value)),
    );
    let keys = Vec::from_iter(keys.iter().map(|(_, value)| value.as_bytes()));
    let mut parts = vec![digest(&[format!("{owner:?} {keys:?} {}", request.uri()).as_bytes()])];
    Json::trusted(body.trim_ascii()).fields(|name, value| {
        parts.extend(
            (name != b"stream" && name != b"stream_options")
                .then(|| digest(&[name, b":", value.text()])),
        );
    });
    parts[1..].sort_unstable();
    digest(&[parts.as_flattened()])
}

impl Memory<(), Arc<str>> for Recall {
    fn keep(&self, (): &(), _: &Arc<str>) {}

    fn recall(&self, (): &()) -> Option<(Arc<str>, Duration)> {
        self.0.clone()
    }
}
