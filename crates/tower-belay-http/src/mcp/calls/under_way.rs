//! The calls that are being sent, with equal ones side by side.

use std::collections::HashMap;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::mcp::session::Flight;
use crate::model::doubt::TOGETHER;

pub(super) type Digest = [u8; 16];

#[derive(Default)]
pub(super) struct UnderWay(HashMap<Digest, Vec<Equal>>);

impl UnderWay {
    pub(super) fn equals(&self, call: &Digest) -> &[Equal] {
        self.0.get(call).map_or(&[], Vec::as_slice)
    }

    pub(super) fn add(&mut self, call: Digest, flight: Arc<Flight>, session: u64) {
        let equals = self.0.entry(call).or_default();
        equals.iter_mut().for_each(|it| it.is_alone = false);
        let (is_alone, ended) = (equals.is_empty(), CancellationToken::new());
        equals.push(Equal { flight, session, is_alone, ended });
    }

    pub(super) fn remove(&mut self, call: Digest, flight: &Arc<Flight>) {
        let mut others = self.0.remove(&call).unwrap_or_default();
        let ours = others.extract_if(.., |it| Arc::ptr_eq(&it.flight, flight));
        ours.for_each(|it| it.ended.cancel());
        self.0.extend((!others.is_empty()).then_some((call, others)));
    }
}

/// One of the equal calls that are under way.
pub(super) struct Equal {
    pub(super) flight: Arc<Flight>,
    session: u64,
    /// No equal call has been sent beside it.
    is_alone: bool,
    pub(super) ended: CancellationToken,
}

impl Equal {
    /// Some clients call again without cancelling, when they time out or a stream ends.
    pub(super) fn is_given_up_by(&self, session: u64) -> bool {
        let is_overdue = self.is_alone && self.flight.age() >= TOGETHER;
        session != 0 && self.session == session && (is_overdue || self.flight.is_interrupted())
    }
}
