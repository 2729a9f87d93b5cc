//! Remembers the items that a Responses caller is given, and which backend wrote them.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::Either;
use futures_util::{TryFutureExt, TryStreamExt};
use http::header::CONTENT_LENGTH;
use http::{Request, Response};
use http_body::Body as _;
use http_body_util::BodyStream;
use memchr::memmem;
use tower::{ServiceExt, service_fn};
use tower_belay::Provenance;

use super::resuming::{REPAIRED, RESUMED};
use super::roster::Roster;
use super::unstored;
use crate::conversation::Codec;
use crate::model::items::{Item, RecentItems, is_ours};
use crate::model::{ModelRequest, Owner};
use crate::wire::framing::{Event, Format, server_sent};
use crate::wire::json::{Cursor, Json};
use crate::wire::{Body, HttpService, Replay};

/// No answer has so many items.
const MOST_ITEMS: usize = 4_096;

/// One caller's view of the items. It travels in a request's extensions.
#[derive(Clone)]
pub(super) struct Recall {
    items: Arc<RecentItems>,
    roster: Arc<Roster>,
    owner: Option<Owner>,
}

impl Recall {
    pub(super) fn find(&self, id: &str) -> Option<Item> {
        self.items.find(self.owner.as_ref(), id)
    }

    /// Whether it is the chain's first backend, or in that pool.
    pub(super) fn is_first(&self, member: &str) -> bool {
        let entries = &self.roster.0;
        entries.iter().any(|it| *it.member == *member && it.backend == entries[0].backend)
    }
}

pub(super) fn around(
    chain: HttpService,
    items: Arc<RecentItems>,
    roster: Arc<Roster>,
) -> HttpService {
    HttpService::new(service_fn(move |mut request: Request<Replay>| {
        if Codec::of_turn(request.uri().path()) != Some(Codec::Responses) {
            return Either::Left(chain.clone().oneshot(request));
        }
        let recall = Recall {
            items: items.clone(),
            roster: roster.clone(),
            owner: request.extensions().get().cloned(),
        };
        let is_continued = ModelRequest::of(request.body()).is_some_and(|it| it.is_continued);
        let body = request.body().bytes().filter(|_| is_continued);
        if let Some(whole) = body.and_then(|it| unstored::unfold(it, |id| recall.find(id)?.text)) {
            *request.body_mut() = Bytes::from(whole).into();
            request.headers_mut().remove(CONTENT_LENGTH);
        }
        let is_kept = ModelRequest::of(request.body()).is_some_and(|it| !it.is_unkept);
        let kept = is_kept.then(|| request.body().clone());
        request.extensions_mut().insert(recall.clone());
        let notes = Notes { recall, request: kept, author: None, ids: Vec::new() };
        Either::Right(chain.clone().oneshot(request).map_ok(|response| notes.follow(response)))
    }))
}

struct Notes {
    recall: Recall,
    /// Unless it has asked for nothing to be stored.
    request: Option<Replay>,
    author: Option<Arc<str>>,
    /// Of the response and its items so far.
    ids: Vec<String>,
}

impl Notes {
    fn follow(mut self, response: Response<Body>) -> Response<Body> {
        self.author = response.extensions().get::<Provenance>().map(|it| it.source().into());
        let is_stream = Format::of(response.headers()) == Some(Format::ServerSent);
        response.map(|body| match body.into_whole() {
            Ok(whole) => {
                if is_stream {
                    self.read_events(&whole)
                } else {
                    self.read_whole(&whole)
                }
                whole.into()
            }
            Err(body) if is_stream => {
                let length = body.size_hint().exact();
                let frames = BodyStream::new(body).inspect_ok(move |frame| {
                    frame.data_ref().into_iter().for_each(|it| self.read_events(it));
                });
                Body::from_frames(frames).with_length(length)
            }
            Err(body) => body,
        })
    }

    fn read_whole(&mut self, response: &[u8]) {
        let response = Cursor::trusting_strings(response).value().unwrap_or_default();
        response.first("output").elements(|item| self.keep(item));
        self.keep_if_unstored(response);
    }

    fn keep_if_unstored(&self, response: Json<'_>) {
        let [id, output] = response.pick(["id", "output"]);
        let request = self.request.as_ref().filter(|_| self.is_unstored(id.word()));
        if let Some(text) = request.and_then(|it| unstored::turns(it.bytes()?, output)) {
            self.recall.items.keep(
                self.recall.owner.as_ref(),
                id.word(),
                Item { author: None, text: Some(text) },
            );
        }
    }

    fn is_unstored(&self, id: &str) -> bool {
        self.author.is_none() || is_ours(id)
    }

    fn read_events(&mut self, events: &[u8]) {
        if [RESUMED, REPAIRED].iter().any(|it| events.starts_with(it.as_bytes())) {
            return self.disown();
        }
        let has = |words: &[u8]| memmem::find(events, words).is_some();
        let may_end = |id: &str| self.is_unstored(id) && has(b"\"output\"");
        if self.ids.first().is_some_and(|id| !has(b"output_item.done") && !may_end(id)) {
            return;
        }
        for raw in server_sent(events) {
            let data = Event::parse(Format::ServerSent, raw).data;
            let event = Cursor::trusting_strings(&data).value().unwrap_or_default();
            match event.first("type").word() {
                "response.created" if self.ids.is_empty() => {
                    self.ids.push(event.first("response").first("id").word().into())
                }
                "response.output_item.done" => self.keep(event.first("item")),
                "response.completed" | "response.incomplete" => {
                    self.keep_if_unstored(event.first("response"))
                }
                _ => {}
            }
        }
    }

    fn keep(&mut self, item: Json<'_>) {
        let id = item.first("id").word();
        if !id.is_empty() && self.ids.len() < MOST_ITEMS {
            let author = self.author.clone().filter(|_| !is_ours(id));
            let text = self.request.is_some().then(|| Bytes::copy_from_slice(item.text()));
            self.recall.items.keep(self.recall.owner.as_ref(), id, Item { author, text });
            self.ids.push(id.into());
        }
    }

    /// No backend has stored an answer that was joined from several.
    fn disown(&mut self) {
        self.author = None;
        for id in &self.ids {
            let text = self.recall.find(id).and_then(|it| it.text);
            self.recall.items.keep(self.recall.owner.as_ref(), id, Item { author: None, text });
        }
    }
}
