//! Mends a history that the provider has refused, and that its client would send for ever.

mod masks;
mod overflow;
mod pairs;

use std::sync::Arc;

use http::Request;
use tower::{Layer, ServiceExt};
use tower_belay::{Delivery, Events, Failure, Kind};

use self::masks::{Masking, Masks};
use self::overflow::Overflow;
use super::{Answered, Inspected, around, causes, edited, expected, label};
use crate::dialect::Reply;
use crate::wire::{HttpService, Replay};

/// OpenAI names a stored turn's unanswered calls one at a time.
const MOST_MENDINGS: usize = 16;
/// To find how much fits.
const MOST_MASKINGS: usize = 5;

/// Mends a conversation after the provider has refused it. Put it around the fallback.
///
/// A tool call with no result gets one that says that its outcome is unknown, and a result with no call
/// is dropped. If the context overflows on every backend, the oldest results are replaced by a short
/// note. The same ones are replaced on the conversation's later turns, before they are sent.
///
/// - **Readiness**: it is always ready, and waits for the inner service in its future.
/// - **Cloning** is needed of the service. Clones share what they know of 10,000 conversations.
/// - **Cancellation** is the inner service's.
/// - **Cost** is a further pass over a request, if one of its size has overflowed.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct UnstickLayer {
    masks: Arc<Masks>,
    events: Events,
}

impl UnstickLayer {
    /// Knows of no conversation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Says where to report.
    pub fn events(self, events: Events) -> Self {
        Self { events, ..self }
    }
}

impl<S: Inspected> Layer<S> for UnstickLayer {
    type Service = HttpService;

    fn layer(&self, inner: S) -> HttpService {
        around(self, inner, unstick)
    }
}

async fn unstick(
    layer: UnstickLayer,
    inner: HttpService,
    mut request: Request<Replay>,
) -> Answered {
    if expected(&request).is_none() {
        return inner.oneshot(request).await;
    }
    let (mut masking, mut changes) = (layer.masks.recall(&request), Vec::new());
    let (mut first_failure, mut mendings, mut maskings) = (None, 0, 0);
    while maskings <= MOST_MASKINGS {
        let masked = masking.as_mut().and_then(|it| it.apply(&request));
        let sent = masked.clone().unwrap_or_else(|| request.clone());
        let failure = match inner.clone().oneshot(sent.clone()).await {
            Ok(mut response) => {
                changes.extend(masked.map(|_| "masked_results"));
                changes.iter().for_each(|it| label(&mut response, it, &layer.events));
                masking.into_iter().for_each(|it| layer.masks.keep(it));
                return Ok(response);
            }
            Err(failure) if failure.is_in_doubt() => return Err(failure),
            Err(failure) => failure,
        };
        // A translation refuses such a history on its provider's behalf.
        let untranslated =
            || causes(&failure).into_iter().find(|it| it.kind() == Kind::InvalidRequest);
        if let Some(refusal) = refusal(&failure, Kind::InvalidRequest)
            .or_else(untranslated)
            .filter(|_| mendings < MOST_MENDINGS)
            && let Some((mended, made)) =
                pairs::mend(&request, refusal.message().unwrap_or_default())
        {
            (request, mendings) = (mended, mendings + 1);
            changes.extend(made);
        } else if let Some(refusal) = refusal(&failure, Kind::ContextOverflow) {
            let overflow = Overflow::of(refusal, &sent);
            maskings += 1;
            masking = masking
                .or_else(|| Masking::of(&request))
                .and_then(|it| it.tighter(&request, &sent, &overflow));
            if masking.is_none() {
                return Err(first_failure
                    .filter(|it: &Failure| it.kind() == failure.kind())
                    .unwrap_or(failure));
            }
        } else {
            return Err(failure);
        }
        first_failure.get_or_insert(failure);
    }
    Err(first_failure.expect("there has been a try"))
}

/// The first refusal of this `kind` that came from a provider.
fn refusal(failure: &Failure, kind: Kind) -> Option<&Failure> {
    causes(failure).into_iter().find(|it| it.kind() == kind && it.find_source::<Reply>().is_some())
}

/// Asks one backend again with a lower limit on output, if that is all that overflows its context.
pub(crate) async fn with_lower_limit(
    inner: HttpService,
    request: Request<Replay>,
    events: Events,
) -> Answered {
    let failure = match inner.clone().oneshot(request.clone()).await {
        Err(it) if it.kind() == Kind::ContextOverflow && it.delivery() == Delivery::Rejected => it,
        answered => return answered,
    };
    let edits = expected(&request).zip(Overflow::of(&failure, &request).room());
    let edits =
        edits.map(|(asked, room)| asked.request.output.lower(room)).filter(|it| !it.is_empty());
    let Some(lowered) = edits.and_then(|it| edited(&request, it)) else { return Err(failure) };
    // A lower limit may be wrong in another way, as beside a budget for thinking.
    let is_ours = |it: &Failure| it.kind() == Kind::InvalidRequest;
    let mut response =
        inner.oneshot(lowered).await.map_err(|it| if is_ours(&it) { failure } else { it })?;
    label(&mut response, "output_limit", &events);
    Ok(response)
}
