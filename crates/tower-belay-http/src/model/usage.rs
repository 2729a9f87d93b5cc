//! Where each API reports its tokens, and how the counts add up.

use http::HeaderMap;
use tower_belay::Usage;

use crate::wire::json::Json;

#[derive(Clone, Copy)]
pub(super) enum Count {
    /// All the input, cached or not.
    Prompt,
    /// The input, less any that is reported as `ExtraRead` and `ExtraWritten`.
    Input,
    ExtraRead,
    ExtraWritten,
    ToolInput,
    /// Parts of the input.
    Read,
    Written,
    Output,
    Thoughts,
    Total,
}

use Count::*;

/// The objects that hold counts, and the counts in them. Groq and Moonshot have their own places.
pub(super) const PLACES: &[(&[&str], &[(&str, Count)])] = &[
    (
        &["usage", "choices/*/usage", "message/usage"],
        &[
            ("prompt_tokens", Prompt),
            ("completion_tokens", Output),
            ("total_tokens", Total),
            ("prompt_tokens_details/cached_tokens", Read),
            ("prompt_tokens_details/cache_write_tokens", Written),
            ("prompt_cache_hit_tokens", Read),
            ("input_tokens", Input),
            ("output_tokens", Output),
            ("input_tokens_details/cached_tokens", Read),
            ("input_tokens_details/cache_write_tokens", Written),
            ("cache_read_input_tokens", ExtraRead),
            ("cache_creation_input_tokens", ExtraWritten),
            ("inputTokens", Input),
            ("outputTokens", Output),
            ("cacheReadInputTokens", ExtraRead),
            ("cacheWriteInputTokens", ExtraWritten),
        ],
    ),
    (
        &["usageMetadata"],
        &[
            ("promptTokenCount", Input),
            ("toolUsePromptTokenCount", ToolInput),
            ("cachedContentTokenCount", Read),
            ("candidatesTokenCount", Output),
            ("thoughtsTokenCount", Thoughts),
        ],
    ),
    (&[""], &[("prompt_eval_count", Input), ("eval_count", Output)]),
];

/// Anthropic lists here each step of an answer. Its other counts leave out the compactions.
pub(super) const ITERATIONS: &str = "usage/iterations/*";

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tokens {
    counts: [u64; Total as usize + 1],
    is_reported: bool,
    /// Input, output, and the input that was read from and written to the cache.
    compactions: [u64; 4],
}

impl Tokens {
    pub(super) fn is_reported(&self) -> bool {
        self.is_reported
    }

    pub(super) fn set(&mut self, count: Count, value: Json<'_>) {
        if let Some(value) = value.as_u64() {
            self.counts[count as usize] = self.counts[count as usize].max(value);
            self.is_reported = true;
        }
    }

    pub(super) fn add_iteration(&mut self, iteration: Json<'_>) {
        if iteration.find("type", Json::inside_quotes) == Some(b"compaction") {
            let names = [
                "input_tokens",
                "output_tokens",
                "cache_read_input_tokens",
                "cache_creation_input_tokens",
            ];
            for (sum, name) in self.compactions.iter_mut().zip(names) {
                *sum = sum.saturating_add(iteration.find(name, Json::as_u64).unwrap_or(0));
            }
        }
    }

    /// Streams repeat running totals. Some leave a count out of a later event, or give it as zero.
    pub(super) fn update(&mut self, later: &Self) {
        let known = self.counts.iter_mut().chain(&mut self.compactions);
        for (known, later) in known.zip(later.counts.iter().chain(&later.compactions)) {
            *known = if *later > 0 { *later } else { *known };
        }
        self.is_reported |= later.is_reported;
    }

    /// Takes in a `usage` object of either chat API.
    #[cfg(feature = "translate")]
    pub(crate) fn absorb(&mut self, usage: Json<'_>) {
        if usage.is_object() {
            let mut later = Self::default();
            for (path, count) in PLACES[0].1 {
                usage.each(path, &mut |value| later.set(*count, value));
            }
            self.update(&later);
        }
    }

    pub(crate) fn usage(&self) -> Option<Usage> {
        let sum = |counts: &[Count]| {
            counts.iter().fold(0, |sum, it| self.counts[*it as usize].saturating_add(sum))
        };
        let input = match sum(&[Prompt]) {
            0 => sum(&[Input, ExtraRead, ExtraWritten, ToolInput]),
            prompt => prompt,
        };
        // xAI and Gemini's OpenAI-style endpoint count reasoning only in the total.
        let beyond_input = sum(&[Total]).saturating_sub(input);
        let (input, output) = match (input, sum(&[Output, Thoughts])) {
            // Embeddings and rerankers may give nothing else.
            (0, 0) => (beyond_input, 0),
            (input, output) => (input, output.max(beyond_input)),
        };
        let [more_input, more_output, more_read, more_written] = self.compactions;
        let input =
            [more_input, more_read, more_written].into_iter().fold(input, u64::saturating_add);
        let read = sum(&[Read]).max(sum(&[ExtraRead])).saturating_add(more_read);
        let written = sum(&[Written]).max(sum(&[ExtraWritten])).saturating_add(more_written);
        let usage = Usage::new(input, output.saturating_add(more_output));
        self.is_reported.then(|| usage.with_cache(read, written))
    }
}

/// Bedrock's InvokeModel reports tokens in headers.
pub(super) fn in_headers(headers: &HeaderMap) -> Option<Usage> {
    let count = |name| headers.get(name)?.to_str().ok()?.parse().ok();
    let input = count("x-amzn-bedrock-input-token-count")?;
    Some(Usage::new(input, count("x-amzn-bedrock-output-token-count").unwrap_or(0)))
}
