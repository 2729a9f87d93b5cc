//! Layers that rescue a conversation from useless answers, histories that are refused, and loops.

mod check;
mod last_resort;
mod loops;
mod unstick;

use futures_util::FutureExt;
use http::header::CONTENT_LENGTH;
use http::{Method, Request, Response};
use tower::{Service, service_fn};
use tower_belay::event::{Event, What};
use tower_belay::{Events, Failure};

pub use self::check::CheckLayer;
pub(crate) use self::check::{Withheld, ask_again};
pub use self::last_resort::LastResortLayer;
pub use self::loops::LoopLayer;
pub use self::unstick::UnstickLayer;
pub(crate) use self::unstick::with_lower_limit;
use crate::conversation::Codec;
use crate::conversation::expected::Expected;
use crate::model::{ModelRequest, Report};
use crate::wire::splice::Edit;
use crate::wire::{Body, Buffer, HttpService, Replay};

type Answered = Result<Response<Body>, Failure>;

/// A service that these layers can wrap, such as an [`Inspect`](crate::Inspect) with anything around it.
pub trait Inspected:
    Service<Request<Replay>, Response = Response<Body>, Error = Failure, Future: Send>
    + Clone
    + Send
    + Sync
    + 'static
{
}

impl<S> Inspected for S where
    S: Service<Request<Replay>, Response = Response<Body>, Error = Failure, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static
{
}

/// A service that does `work` for each request, and waits for `inner` there.
fn around<L, F>(
    layer: &L,
    inner: impl Inspected,
    work: fn(L, HttpService, Request<Replay>) -> F,
) -> HttpService
where
    L: Clone + Send + Sync + 'static,
    F: Future<Output = Answered> + Send + 'static,
{
    let (layer, inner) = (layer.clone(), HttpService::new(inner));
    HttpService::new(service_fn(move |request| work(layer.clone(), inner.clone(), request).boxed()))
}

/// `None` unless `request` asks for one answer to a conversation, and is held whole.
fn expected(request: &Request<Replay>) -> Option<Expected<'_>> {
    let api = Codec::of_turn(request.uri().path()).filter(|_| request.method() == Method::POST)?;
    let read =
        ModelRequest::of(request.body()).filter(|it| it.output.answers() == 1 && !it.background)?;
    Some(Expected {
        api,
        request: read,
        body: request.body().original().filter(|_| !request.body().is_edited())?,
    })
}

/// A new request, which the layers below read afresh. `None` if there is no memory for it.
fn edited(request: &Request<Replay>, edits: Vec<Edit>) -> Option<Request<Replay>> {
    let (mut edited, mut counted) =
        (request.clone(), Buffer::new(request.extensions().get().cloned()));
    counted.try_extend(request.body().clone().edited(edits).bytes()?).then_some(())?;
    edited.headers_mut().remove(CONTENT_LENGTH);
    *edited.body_mut() = counted.take().into();
    Some(edited)
}

/// Names a change, in the response's report and in an event.
fn label(response: &mut Response<Body>, change: &str, events: &Events) {
    let report = response.extensions_mut().get_or_insert_default::<Report>();
    if report.repairs().all(|it| it != change) {
        report.note_repair(change);
        events.report(Event::new(What::Repaired).with_message(change));
    }
}

/// The failure and those before it, oldest first.
fn causes(failure: &Failure) -> Vec<&Failure> {
    failure.earlier().iter().flat_map(causes).chain([failure]).collect()
}
