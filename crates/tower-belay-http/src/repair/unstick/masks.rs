//! Replaces a conversation's oldest tool results, and remembers how many.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hashlink::LruCache;
use http::Request;

use super::overflow::Overflow;
use crate::conversation::history::{History, Speaker, ToolResult};
use crate::model::Owner;
use crate::model::records::digest;
use crate::repair::{edited, expected};
use crate::wire::{Replay, lock};

const NOTE: &str = "[This result has been removed to save space. The call did run, so do not repeat an action to see it.]";
/// Once results have to go, so many go that the request is at this percentage of what fits. The
/// provider's cache then serves many turns before the next change.
const AIM: usize = 70;
/// The percentage of a refused request that is taken to fit, if the provider gives no numbers.
const GUESS: usize = 85;
/// Bytes are only a rough measure of tokens.
const SURE: u64 = 92;

pub(super) struct Masks {
    by_conversation: Mutex<LruCache<[u8; 16], Masking>>,
    /// No smaller request needs looking into.
    least_bytes: AtomicUsize,
}

#[derive(Clone, Copy)]
pub(super) struct Masking {
    conversation: [u8; 16],
    /// How many of the oldest results are replaced.
    results: usize,
    most_bytes: usize,
    /// The size of the smallest request that has overflowed.
    refused_bytes: usize,
}

impl Default for Masks {
    fn default() -> Self {
        Self { by_conversation: Mutex::new(LruCache::new(10_000)), least_bytes: usize::MAX.into() }
    }
}

impl std::fmt::Debug for Masks {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Masks").finish_non_exhaustive()
    }
}

impl Masks {
    /// A conversation that its client has shortened needs none.
    pub(super) fn recall(&self, request: &Request<Replay>) -> Option<Masking> {
        let bytes = request.body().original()?.len();
        let conversation =
            (bytes >= self.least_bytes.load(Relaxed)).then(|| Masking::of(request))??.conversation;
        lock(&self.by_conversation)
            .get(&conversation)
            .copied()
            .filter(|it| bytes >= it.refused_bytes)
    }

    pub(super) fn keep(&self, masking: Masking) {
        self.least_bytes.fetch_min(masking.refused_bytes, Relaxed);
        lock(&self.by_conversation).insert(masking.conversation, masking);
    }
}

impl Masking {
    /// A conversation is known by its owner, its model, its first words and its first result.
    pub(super) fn of(request: &Request<Replay>) -> Option<Self> {
        let asked = expected(request)?;
        let (history, owner) = (asked.history()?, request.extensions().get().map(Owner::name));
        let first = history.results().next()?;
        let opening = history
            .turns
            .iter()
            .find(|it| it.speaker == Speaker::User)
            .map(|it| it.json.get("content"));
        let opening = ToolResult { content: opening.unwrap_or_default(), ..*first };
        let whose = format!("{owner:?} {:?}", asked.request.model);
        let conversation =
            digest(&[whose.as_bytes(), &opening.words(), first.id.text(), &first.words()]);
        Some(Self { conversation, results: 0, most_bytes: usize::MAX, refused_bytes: usize::MAX })
    }

    /// After `sent`, which was `request` under this masking, has overflowed. `None` if no more can go.
    pub(super) fn tighter(
        self,
        request: &Request<Replay>,
        sent: &Request<Replay>,
        overflow: &Overflow,
    ) -> Option<Self> {
        let refused = sent.body().original()?.len();
        let fits = overflow.capacity.zip(overflow.input).map(|(capacity, input)| {
            let room = capacity - overflow.output.min(capacity / 4);
            (refused as u64).saturating_mul(room) / input.max(1) * SURE / 100
        });
        // A further refusal lowers the guess by more, so that a few tries reach any size.
        let guess = refused / 100 * if self.results == 0 { GUESS } else { GUESS * 3 / 4 };
        let most_bytes = fits.map_or(guess, |it| (it as usize).min(refused - refused / 10));
        let refused_bytes = self.refused_bytes.min(request.body().original()?.len());
        (maskable(&expected(request)?.history()?).count() > self.results).then_some(Self {
            most_bytes,
            refused_bytes,
            ..self
        })
    }

    /// `None` if there is nothing to replace.
    pub(super) fn apply(&mut self, request: &Request<Replay>) -> Option<Request<Replay>> {
        let asked = expected(request)?;
        let (history, mut bytes) = (asked.history()?, asked.body.len());
        let saving = |it: &ToolResult<'_>| it.content.text().len() - NOTE.len() - 2;
        bytes -= maskable(&history).take(self.results).map(saving).sum::<usize>();
        if bytes > self.most_bytes {
            for result in maskable(&history).skip(self.results) {
                (bytes, self.results) = (bytes - saving(result), self.results + 1);
                if bytes <= self.most_bytes / 100 * AIM {
                    break;
                }
            }
        }
        let edits = Vec::from_iter(
            maskable(&history).take(self.results).map(|it| history.replace(it.content, NOTE)),
        );
        (!edits.is_empty()).then(|| edited(request, edits))?
    }
}

/// Oldest first. The newest is what the model is about to use.
fn maskable<'a>(history: &'a History<'a>) -> impl Iterator<Item = &'a ToolResult<'a>> {
    let mut results = history.results();
    results.next_back();
    results.filter(|it| it.content.text().len() > NOTE.len() + 2 && !it.loads_tools())
}
