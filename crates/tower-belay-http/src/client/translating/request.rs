//! Rewrites a request for its backend: in another API, or without what other backends left in it.

use std::borrow::Cow;
use std::fmt::Display;

use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, Uri};
use tower_belay::{Delivery, Failure, Kind};

use super::TranslateLayer;
use super::response::Plan;
use crate::client::endpoint::NeedsUsage;
use crate::client::recall::Recall;
use crate::conversation::{Codec, LATER_SYSTEM, Target};
use crate::inspect::Ceiling;
use crate::model::items::is_ours;
use crate::model::{Dropped, ModelRequest, Need};
use crate::translate::items::{self, Origin};
use crate::translate::{Translated, foreign, translate};
use crate::wire::json::Json;
use crate::wire::{Buffer, BufferLimit, Replay};

/// In a request's extensions, it says that its last turn is to be continued.
#[derive(Clone, Copy)]
pub(in crate::client) struct IsPrefill;

/// In a request's extensions, it says to leave out what only some models take.
#[derive(Clone, Copy)]
pub(super) struct Plainly;

pub(super) struct Rewritten {
    api: Codec,
    pub(super) body: Vec<u8>,
    plan: Plan,
}

fn unsent(why: impl Display) -> Failure {
    Failure::new(Kind::InvalidRequest)
        .with_message(format!("{why}"))
        .with_delivery(Delivery::NotSent)
}

impl TranslateLayer {
    /// The API that `request` has to be translated into, if any. This reads only its path.
    pub(in crate::client) fn needs(
        &self,
        request: &Request<Replay>,
    ) -> Result<Option<Codec>, Failure> {
        let lacks = |why| {
            Failure::new(Kind::NotFound)
                .with_message(format!("{why}"))
                .with_delivery(Delivery::NotSent)
        };
        self.target.needs(request.uri().path()).map_err(lacks)
    }

    /// Why the backend cannot be sent `request`. This translates it.
    pub(in crate::client) fn refusal(&self, request: &Request<Replay>) -> Option<Failure> {
        self.rewrite(request).err()
    }

    /// Changes `request`, and says what to do with its answer.
    pub(super) fn prepare(&self, request: &mut Request<Replay>) -> Result<Plan, Failure> {
        self.target.max_tokens.map(|most| request.extensions_mut().insert(Ceiling(most)));
        let Some(Rewritten { api, body, plan }) = self.rewrite(request)? else {
            return Ok(Plan::default());
        };
        if plan.way_back.is_some() {
            readdress(request, api);
        }
        let mut counted = Buffer::new(request.extensions().get().cloned());
        counted.try_extend(&body).then_some(()).ok_or_else(BufferLimit::exhausted)?;
        request.headers_mut().remove(CONTENT_LENGTH);
        *request.body_mut() = counted.take().into();
        Ok(plan)
    }

    /// `None` if it goes as it is.
    pub(super) fn rewrite(&self, request: &Request<Replay>) -> Result<Option<Rewritten>, Failure> {
        let (to, asked_in) = (self.needs(request)?, Codec::of_turn(request.uri().path()));
        let held = || request.body().bytes().filter(|_| request.method() == Method::POST);
        let Some((from, original)) = asked_in.and_then(|api| Some((api, held()?))) else {
            return to.map_or(Ok(None), |_| {
                Err(unsent("only a POST that is small enough to hold is translated"))
            });
        };
        let mut is_prefill = request.extensions().get::<IsPrefill>().is_some();
        let fitted = match from {
            Codec::Responses => self.fit_items(request, original, to.is_none()),
            Codec::Chat | Codec::Messages if to.is_some() => None,
            Codec::Chat | Codec::Messages => {
                foreign::remove(from, original, &self.target_for(request))
            }
        };
        let (mut body, plan) = match (to, fitted) {
            (Some(to), fitted) => {
                let body = fitted.as_ref().map_or(&**original, |it| &it.0);
                let Translated { body, dropped, way_back, is_prefill: ends_open } =
                    translate(body, [from, to], &self.target_for(request)).map_err(unsent)?;
                is_prefill = ends_open;
                (body, Plan { dropped, way_back: Some(way_back) })
            }
            (None, Some((body, dropped))) => (body, Plan { dropped, way_back: None }),
            (None, None) if is_prefill => (original.to_vec(), Plan::default()),
            (None, None) => return Ok(None),
        };
        let api = to.unwrap_or(from);
        if let Some(Ok(chat)) = (is_prefill && api == Codec::Chat).then(|| Json::parse(&body)) {
            body = self.target.quirks.ask_to_continue(chat);
        }
        Ok(Some(Rewritten { api, body, plan }))
    }

    fn target_for(&self, request: &Request<Replay>) -> Cow<'_, Target> {
        let mut target = Cow::Borrowed(&*self.target);
        if request.extensions().get::<Plainly>().is_some() {
            target
                .to_mut()
                .refuses
                .extend([LATER_SYSTEM, foreign::SIGNED_THINKING, "effort"].map(Into::into));
        }
        target
    }

    /// An item that we do not remember is taken to be the first backend's.
    fn fit_items(
        &self,
        request: &Request<Replay>,
        body: &[u8],
        is_native: bool,
    ) -> Option<(Vec<u8>, Dropped)> {
        let (recall, is_plain) =
            (request.extensions().get::<Recall>(), request.extensions().get::<Plainly>().is_some());
        let is_first =
            recall.zip(self.member.as_ref()).is_none_or(|(it, member)| it.is_first(member));
        let origin = |id: &str| match recall.and_then(|it| it.find(id)) {
            Some(item) => {
                Origin { is_own: !is_plain && item.author == self.member, text: item.text }
            }
            None => Origin { is_own: !is_plain && is_first && !is_ours(id), text: None },
        };
        let mut ids = ModelRequest::of(request.body())?.references().all();
        let may_change = match is_native {
            true => {
                is_plain
                    || !is_first
                    || ids.any(|(id, _)| !origin(id).is_own)
                    || items::is_marked(body)
            }
            false => ids.any(|(_, need)| need == Need::Item),
        };
        may_change.then(|| items::fit(body, is_native, origin))?
    }
}

fn readdress(request: &mut Request<Replay>, to: Codec) {
    let mut uri = request.uri().clone().into_parts();
    uri.path_and_query = to.path().parse().ok();
    *request.uri_mut() = Uri::from_parts(uri).expect("only the path has changed");
    request.extensions_mut().insert(NeedsUsage);
    let headers = request.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    for name in ["anthropic-beta", "anthropic-version", "openai-beta"] {
        headers.remove(name);
    }
    if to == Codec::Messages {
        headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
    }
}
