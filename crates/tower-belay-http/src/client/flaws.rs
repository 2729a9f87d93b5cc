//! Sends a flawed answer's request on to the next backend, while there is one.

use std::sync::Arc;

use http::Request;
use tower_belay::{Kind, Kinds};

use crate::inspect::AlsoRejected;
use crate::wire::Replay;

/// What a 200 can amount to.
const FLAWS: [Kind; 4] = [Kind::ContentFilter, Kind::Refusal, Kind::Empty, Kind::Truncated];

/// It travels in a request's extensions, since a backend is built before it is known to be the last.
#[derive(Clone, Debug)]
pub(super) struct Flaws {
    rejected: Kinds,
    pub(super) last: Arc<str>,
}

impl Flaws {
    pub(super) fn none(last: Arc<str>) -> Self {
        Self { rejected: Kinds::default(), last }
    }

    pub(super) fn add(&mut self, kinds: Kinds) {
        let all = Kinds::from([self.rejected, kinds]);
        self.rejected = FLAWS.into_iter().filter(|it| all.contains(*it)).collect();
    }

    pub(super) fn label(&self, request: &mut Request<Replay>) {
        if self.rejected != Kinds::default() {
            request.extensions_mut().insert(self.clone());
        }
    }

    pub(super) fn apply(backend: &str, mut request: Request<Replay>) -> Request<Replay> {
        let flaws = request.extensions_mut().remove::<Self>().filter(|it| *it.last != *backend);
        flaws.map(|it| request.extensions_mut().insert(AlsoRejected(it.rejected)));
        request
    }
}
