//! Passes every answer on, and says what is wrong with it.

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tower::ServiceExt;
use tower_belay::event::{Event, What};
use tower_belay::{Failure, Provenance};

use super::CheckLayer;
use super::rejecting::{Rejected, Withheld};
use crate::conversation::heard::{Heard, State};
use crate::model::Report;
use crate::repair::{Answered, causes, expected, label};
use crate::wire::framing::{Format, server_sent};
use crate::wire::{Body, HttpService, Replay};

pub(super) async fn flag(
    layer: CheckLayer,
    inner: HttpService,
    request: Request<Replay>,
) -> Answered {
    let has_terms =
        expected(&request).map(|it| it.request.tools.is_some() || it.request.format.is_some());
    let kept = has_terms.filter(|it| *it).map(|_| without_head(&request));
    let mut response = match inner.oneshot(request).await {
        Ok(response) => response,
        Err(failure) => Rejected::first_in(&failure, &layer.events).await.ok_or(failure)?,
    };
    let passed_over = response.extensions().get::<Provenance>().map(Provenance::passed_over);
    if passed_over
        .into_iter()
        .flatten()
        .flat_map(causes)
        .any(|it| it.find_source::<Rejected>().is_some())
    {
        label(&mut response, "reply", &layer.events);
    }
    let is_stream = Format::of(response.headers()) == Some(Format::ServerSent);
    let (mut head, body) = response.into_parts();
    let report = head.extensions.get_or_insert_default::<Report>();
    let mut watch = kept.and_then(|request| {
        let heard = expected(&request).map(|it| Heard::new(it.api, it.request.format.is_some()))?;
        Some(Watch {
            layer: layer.clone(),
            request,
            heard,
            is_limited: report.output_limit().is_some(),
        })
    });
    let body = match body.into_whole() {
        Ok(whole) => {
            let found = watch
                .and_then(|it| Watch { heard: it.heard.whole(&whole, is_stream), ..it }.flaw());
            found.iter().for_each(|it| report.note_flaw(it.kind()));
            let flaw = report
                .flaw()
                .map(|kind| found.filter(|it| it.kind() == kind).unwrap_or(kind.into()));
            flaw.iter()
                .for_each(|it| layer.events.report(Event::new(What::Flawed).with_failure(it)));
            whole.into()
        }
        Err(body) => match watch.take_if(|_| is_stream) {
            Some(watch) => follow(body, watch),
            None => body,
        },
    };
    Ok(Response::from_parts(head, body))
}

/// All that judging needs, at less cost than a clone.
fn without_head(request: &Request<Replay>) -> Request<Replay> {
    let mut bare = Request::new(request.body().clone());
    (*bare.method_mut(), *bare.uri_mut()) = (request.method().clone(), request.uri().clone());
    bare
}

struct Watch {
    layer: CheckLayer,
    request: Request<Replay>,
    heard: Heard,
    is_limited: bool,
}

impl Watch {
    fn flaw(&self) -> Option<Failure> {
        Some(
            self.layer
                .schemas
                .judge(expected(&self.request)?, &self.heard, self.is_limited)?
                .failure(),
        )
    }

    /// The headers have gone. SDKs stop reading at the last event, so the comment goes before `events`.
    fn conclude(&self, events: Bytes) -> Bytes {
        let Some(flaw) = self.flaw() else { return events };
        self.layer.events.report(Event::new(What::Flawed).with_failure(&flaw));
        [format!(": x-belay-flaw: {}\n\n", flaw.kind()).as_bytes(), &events].concat().into()
    }
}

fn follow(body: Body, watch: Watch) -> Body {
    Body::from_frames(stream::try_unfold((body, Some(watch)), async |(mut body, mut watch)| {
        let events = match body.frame().await {
            Some(Err(failure)) => {
                body = Body::default();
                Some(failure.find_source::<Withheld>().map(|it| it.events.clone()).ok_or(failure)?)
            }
            frame => frame.transpose()?.map(|it| it.into_data().unwrap_or_default()),
        };
        match (&mut watch, &events) {
            (Some(watch), Some(events)) => server_sent(events).for_each(|it| watch.heard.push(it)),
            (Some(watch), None) => watch.heard.end(),
            (None, _) => {}
        }
        let events = match watch.take_if(|it| it.heard.state != State::Going) {
            Some(watch) => Some(watch.conclude(events.unwrap_or_default())),
            None => events,
        };
        Ok(events.map(|it| (Frame::data(it), (body, watch))))
    }))
}
