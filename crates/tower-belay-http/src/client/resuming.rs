//! Goes on with a live stream that was cut, by calling the chain again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http::header::CONTENT_LENGTH;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::Instant;
use tower::{ServiceExt, service_fn};
use tower_belay::event::{Event, What};
use tower_belay::{Category, Effect, EffectOf, Events, Failure, Kind, Provenance, Run, Settlement};

use super::Upstream;
use super::prepared::Prepared;
use super::recall;
use super::roster::{Only, Roster};
use super::translating::IsPrefill;
#[cfg(feature = "repair")]
use crate::conversation::BROKEN_CALL;
use crate::conversation::Codec;
use crate::model::items::RecentItems;
use crate::model::{asks_for_stream, cut_short};
#[cfg(feature = "repair")]
use crate::repair::{Withheld, ask_again};
use crate::resume::{Asked, Diverged, Joiner, Method};
use crate::wire::framing::Format;
use crate::wire::{Body, HttpService, Replay};

const MOST_JOINS: usize = 2;
/// A stream that is cut after so long a silence had stalled.
const LONG_SILENCE: Duration = Duration::from_secs(10);
pub(super) const REPAIRED: &str = ": x-belay-repaired:";
pub(super) const RESUMED: &str = ": x-belay-resumed:";

/// What a chain needs in order to translate and to resume.
#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) roster: Arc<Roster>,
    /// The first backend's, which may be shared with other chains.
    pub(super) items: Option<Arc<RecentItems>>,
    pub(super) effect: EffectOf<Request<Replay>>,
    pub(super) resumes: bool,
    /// A stream whose end is rejected is asked for again from there.
    pub(super) repairs: bool,
    /// An answer may be one of our own, which no backend has stored.
    pub(super) stands_in: bool,
    pub(super) prompt: Option<Arc<str>>,
    pub(super) events: Events,
}

impl Settings {
    pub(super) fn new(primary: &Upstream) -> Self {
        let (effect, events) = (primary.effect.clone(), primary.events.clone());
        Self {
            roster: Arc::default(),
            items: None,
            effect,
            resumes: false,
            repairs: false,
            stands_in: false,
            prompt: None,
            events,
        }
    }

    pub(super) fn with(mut self, backend: &Prepared) -> Self {
        Arc::make_mut(&mut self.roster).add(backend);
        let issued = backend.members.iter().find_map(|it| it.issued.as_ref());
        self.items = self.items.or(issued.map(|it| it.ids.items.clone()));
        self
    }

    pub(super) fn resuming(&self, chain: HttpService) -> HttpService {
        if !self.resumes && !self.repairs {
            return chain;
        }
        let resumer = Arc::new(Resumer { chain, settings: self.clone() });
        HttpService::new(service_fn(move |request| resumer.clone().call(request)))
    }

    pub(super) fn recalling(&self, chain: HttpService) -> HttpService {
        let is_alone = matches!(&self.roster.0[..], [it] if it.translate.target.speaks.is_empty());
        match self
            .items
            .clone()
            .filter(|_| self.resumes || self.repairs || self.stands_in || !is_alone)
        {
            Some(items) => recall::around(chain, items, self.roster.clone()),
            None => chain,
        }
    }
}

struct Resumer {
    chain: HttpService,
    settings: Settings,
}

impl Resumer {
    async fn call(self: Arc<Self>, request: Request<Replay>) -> Result<Response<Body>, Failure> {
        let api = Codec::of_turn(request.uri().path())
            .filter(|_| {
                asks_for_stream(&request)
                    && self.settings.effect.get(&request) == Effect::Repeatable
            })
            .filter(|api| {
                request.body().bytes().is_some_and(|body| Asked::read(*api, body).is_some())
            });
        let kept = api.map(|api| (api, request.clone()));
        let response = self.chain.clone().oneshot(request).await?;
        let (Some((api, request)), Some(source)) = (kept, streamer(&response)) else {
            return Ok(response);
        };

        Ok(response.map(|body| {
            let body = match body.into_whole() {
                Ok(whole) => return whole.into(),
                Err(body) => body,
            };
            let stream = Joined {
                resumer: self,
                run: Run::current(),
                // The layers above hear of the whole stream's end, and not of a cut.
                settlement: Some(Settlement::defer()),
                joiner: Joiner::new(api),
                cuts: Vec::new(),
                has_stalled: false,
                heard: Instant::now(),
                api,
                request,
                body,
                source,
            };
            Body::from_frames(stream::try_unfold(stream, async |mut stream| {
                Ok(stream.next().await?.map(|bytes| (Frame::data(bytes), stream)))
            }))
        }))
    }
}

/// The backend that a stream of events comes from.
fn streamer(response: &Response<Body>) -> Option<Arc<str>> {
    let source = response.extensions().get::<Provenance>()?.source();
    (Format::of(response.headers()) == Some(Format::ServerSent)).then(|| source.into())
}

struct Joined {
    resumer: Arc<Resumer>,
    run: Option<Run>,
    /// Until the end.
    settlement: Option<Settlement>,
    api: Codec,
    request: Request<Replay>,
    joiner: Joiner,
    body: Body,
    source: Arc<str>,
    cuts: Vec<(Arc<str>, Failure)>,
    /// Whether the latest cut came after a silence, and when more than a comment last came.
    has_stalled: bool,
    heard: Instant,
}

impl Joined {
    async fn next(&mut self) -> Result<Option<Bytes>, Failure> {
        let passed = match self.body.frame().await {
            Some(Ok(frame)) => {
                let events = frame.into_data().unwrap_or_default();
                let is_ping = events.starts_with(b":") || events.starts_with(b"event: ping");
                self.heard = if is_ping { self.heard } else { Instant::now() };
                self.joiner.push(&events)
            }
            #[cfg(feature = "repair")]
            Some(Err(ref flaw)) if let Some(Withheld { events }) = flaw.find_source() => {
                self.body = events.clone().into();
                Ok(self.repair(flaw).await.unwrap_or_default())
            }
            // A translation stops at a call that it cannot put into the caller's API.
            #[cfg(feature = "repair")]
            Some(Err(flaw))
                if self.resumer.settings.repairs && flaw.message() == Some(BROKEN_CALL) =>
            {
                match self.repair(&flaw).await {
                    Some(comment) => Ok(comment),
                    None => self.resume(flaw).await,
                }
            }
            Some(Err(cut)) => self.resume(cut).await,
            None if let Some(rest) = self.joiner.end() => {
                let was_open = self.settlement.take().map(|it| it.succeed(None));
                return Ok(was_open.map(|()| rest.into()));
            }
            None => self.resume(cut_short()).await,
        };
        match passed {
            // The backend is at work, and the caller's own idle timeout should know.
            Ok(nothing) if nothing.is_empty() => Ok(Some(Bytes::from_static(b":\n\n"))),
            Ok(events) => Ok(Some(events.into())),
            Err(Diverged) => {
                let (_, first) = self.cuts.swap_remove(0);
                self.settlement.take().into_iter().for_each(|it| it.fail(&first));
                Err(first)
            }
        }
    }

    /// Starts a continuation, and gives the comment that says so.
    async fn resume(&mut self, cut: Failure) -> Result<Vec<u8>, Diverged> {
        let may_pass = cut.category() == Category::Transient || cut.kind() == Kind::Malformed;
        self.body = Body::default();
        self.has_stalled = cut.kind() == Kind::Timeout || self.heard.elapsed() >= LONG_SILENCE;
        self.cuts.push((self.source.clone(), cut.clone()));
        if !may_pass || !self.resumer.settings.resumes || self.cuts.len() > MOST_JOINS {
            return Err(Diverged);
        }
        for ((.., method), members) in self.candidates().ok_or(Diverged)? {
            if let Some((source, response)) =
                self.ask(self.continuation(method, &members).ok_or(Diverged)?).await
            {
                let resumed = Event::new(What::Resumed).with_backend(&source).with_failure(&cut);
                self.resumer.settings.events.report(resumed);
                self.joiner.join(method);
                let name = source.replace(char::is_control, " ");
                (self.source, self.body) = (source, response.into_body());
                return Ok(format!(
                    "{RESUMED} source={name} method={} after={}\n\n",
                    method.as_str(),
                    cut.kind()
                )
                .into());
            }
        }
        Err(Diverged)
    }

    /// Asks for an ending in place of one that was rejected, and gives the comment that says so.
    #[cfg(feature = "repair")]
    async fn repair(&mut self, flaw: &Failure) -> Option<Vec<u8>> {
        let delivered = Some(self.joiner.delivered()?.0).filter(|it| !it.trim().is_empty());
        let method = if delivered.is_some() { Method::Prompt } else { Method::Afresh };
        let request = ask_again(&self.request, flaw, delivered)?;
        self.resumer
            .settings
            .events
            .report(Event::new(What::Repairing).with_backend(&self.source).with_failure(flaw));
        let (source, response) = self.ask(request).await?;
        self.cuts.push((std::mem::replace(&mut self.source, source), flaw.clone()));
        self.joiner.join(method);
        self.body = response.into_body();
        Some(format!("{REPAIRED} reply\n\n").into())
    }

    /// A stream, and the backend that it comes from.
    fn ask(
        &self,
        request: Request<Replay>,
    ) -> impl Future<Output = Option<(Arc<str>, Response<Body>)>> + use<> {
        let (call, run) = (self.resumer.chain.clone().oneshot(request), self.run.clone());
        async move {
            let result = match run {
                Some(run) => run.scope(call).await,
                None => call.await,
            };
            result.ok().and_then(|it| Some((streamer(&it)?, it)))
        }
    }

    /// The members to ask, in groups that get the same request, best first.
    fn candidates(&self) -> Option<BTreeMap<(bool, bool, Method), Vec<Arc<str>>>> {
        let (asked, (delivered, _)) =
            (Asked::read(self.api, self.request.body().bytes()?)?, self.joiner.delivered()?);
        // One cut may be chance. A stall, or a second cut, is reason to try the others first.
        let is_suspect = |member| {
            (self.has_stalled || self.cuts.len() > 1)
                && self.cuts.iter().any(|(it, _)| it == member)
        };
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for entry in &self.resumer.settings.roster.0 {
            let method = asked.method(
                &entry.translate.target,
                delivered,
                self.resumer.settings.prompt.is_some(),
            );
            let rank = (method == Method::Afresh, is_suspect(&entry.member), method);
            groups.entry(rank).or_default().push(entry.member.clone());
        }
        Some(groups)
    }

    fn continuation(&self, method: Method, members: &[Arc<str>]) -> Option<Request<Replay>> {
        let mut request = self.request.clone();
        if method != Method::Afresh {
            let prompt =
                self.resumer.settings.prompt.as_deref().filter(|_| method == Method::Prompt);
            let asked = Asked::read(self.api, self.request.body().bytes()?)?;
            *request.body_mut() = asked.continued(self.joiner.delivered()?, prompt).into();
            request.headers_mut().remove(CONTENT_LENGTH);
        }
        if method == Method::Prefill {
            request.extensions_mut().insert(IsPrefill);
        }
        request.extensions_mut().insert(Only(members.to_vec()));
        Some(request)
    }
}

impl Drop for Joined {
    /// SDKs stop reading at the last event.
    fn drop(&mut self) {
        if let Some(settlement) =
            self.settlement.take().filter(|_| self.joiner.delivered().is_none())
        {
            settlement.succeed(None);
        }
    }
}
