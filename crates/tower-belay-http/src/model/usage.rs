//! Where each API reports its tokens, and how the counts add up.

use http::HeaderMap;
use tower_belay::{Speed, Usage};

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
    WrittenForAnHour,
    Output,
    Thoughts,
    Searches,
    /// Tokens that have a price of their own.
    Audio,
    Total,
}

use Count::*;

/// The objects that hold counts, and the counts in them. Moonshot and llama.cpp have their own places.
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
            ("cache_creation/ephemeral_1h_input_tokens", WrittenForAnHour),
            ("server_tool_use/web_search_requests", Searches),
            ("num_search_queries", Searches),
            ("prompt_tokens_details/audio_tokens", Audio),
            ("completion_tokens_details/audio_tokens", Audio),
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
    (&["timings"], &[("prompt_n", Input), ("cache_n", ExtraRead), ("predicted_n", Output)]),
    (&[""], &[("prompt_eval_count", Input), ("eval_count", Output)]),
];

/// Anthropic lists here each pass of an answer. Its other counts leave out compactions and advisors.
pub(super) const ITERATIONS: &str = "usage/iterations/*";
pub(super) const SPEEDS: &[&str] = &[
    "service_tier",
    "usage/service_tier",
    "usage/speed",
    "message/usage/service_tier",
    "message/usage/speed",
];
/// What the provider's own tools have done.
pub(super) const HOSTED_CALLS: &str = "output/*/type";
pub(super) const GOOGLE_SEARCHES: &str = "candidates/*/groundingMetadata/webSearchQueries/*";

/// `None` for the standard one.
pub(super) fn speed(name: Json<'_>) -> Option<Speed> {
    match name.inside_quotes()? {
        b"fast" => Some(Speed::Fast),
        b"priority" => Some(Speed::Priority),
        b"flex" => Some(Speed::Flex),
        _ => None,
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tokens {
    counts: [u64; Total as usize + 1],
    is_reported: bool,
    /// Of the passes that are part of the answer, and of the others: the input beside the cache, the
    /// output, and what was read from the cache, written to it, and written for an hour.
    passes: [[u64; 5]; 2],
    speed: Option<Speed>,
    has_extras: bool,
}

impl Tokens {
    pub(super) fn is_reported(&self) -> bool {
        self.is_reported
    }

    pub(super) fn has_total(&self) -> bool {
        self.counts[Total as usize] > 0
    }

    pub(super) fn set(&mut self, count: Count, value: Json<'_>) {
        if let Some(value) = value.as_u64() {
            self.counts[count as usize] = self.counts[count as usize].max(value);
            self.is_reported = true;
        }
    }

    pub(super) fn add_iteration(&mut self, iteration: Json<'_>) {
        let kind = iteration.find("type", Json::inside_quotes).unwrap_or_default();
        self.has_extras |= kind == b"advisor_message";
        let names = [
            "input_tokens",
            "output_tokens",
            "cache_read_input_tokens",
            "cache_creation_input_tokens",
            "cache_creation/ephemeral_1h_input_tokens",
        ];
        let is_apart = matches!(kind, b"compaction" | b"advisor_message");
        for (sum, name) in self.passes[usize::from(is_apart)].iter_mut().zip(names) {
            *sum = sum.saturating_add(iteration.find(name, Json::as_u64).unwrap_or(0));
        }
    }

    pub(super) fn add_search(&mut self) {
        self.counts[Searches as usize] += 1;
    }

    pub(super) fn add_hosted_call(&mut self, kind: Json<'_>) {
        match kind.inside_quotes().unwrap_or_default() {
            b"web_search_call" => self.add_search(),
            b"file_search_call" | b"code_interpreter_call" | b"image_generation_call" => {
                self.has_extras = true
            }
            _ => {}
        }
    }

    pub(super) fn set_speed(&mut self, name: Json<'_>) {
        self.speed = self.speed.or(speed(name));
    }

    /// Streams repeat running totals. Some leave a count out of a later event, or give it as zero.
    pub(super) fn update(&mut self, later: &Self) {
        let known = self.counts.iter_mut().chain(self.passes.as_flattened_mut());
        for (known, later) in known.zip(later.counts.iter().chain(later.passes.as_flattened())) {
            *known = if *later > 0 { *later } else { *known };
        }
        self.is_reported |= later.is_reported;
        self.has_extras |= later.has_extras;
        // A response may begin at the tier that was asked for, and end at the one that it got.
        self.speed = later.speed.or(self.speed.filter(|_| later.counts[Total as usize] == 0));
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
        let (read, written) =
            (sum(&[Read]).max(sum(&[ExtraRead])), sum(&[Written]).max(sum(&[ExtraWritten])));
        let with_cache = |[input, output, read, written, hour]: [u64; 5]| {
            [input.saturating_add(read).saturating_add(written), output, read, written, hour]
        };
        let [listed, apart] = self.passes.map(with_cache);
        // After a compaction, a stream's own input is still that of the pass which it began with.
        let own = match listed {
            [0, ..] => [input, output, read, written, sum(&[WrittenForAnHour])],
            [input, listed, read, written, hour] => {
                [input, listed.max(output), read, written, hour.max(sum(&[WrittenForAnHour]))]
            }
        };
        let [input, output, read, written, hour] =
            std::array::from_fn(|at| own[at].saturating_add(apart[at]));
        let usage = Usage::new(input, output).with_cache(read, written).with_hour_cache(hour);
        self.is_reported.then(|| self.with_items(usage))
    }

    /// Adds what is billed beside the tokens.
    pub(super) fn with_items(&self, usage: Usage) -> Usage {
        let searches = self.counts[Searches as usize].try_into().unwrap_or(u32::MAX);
        let usage = usage.with_searches(searches).at_speed(self.speed.unwrap_or_default());
        if self.has_extras || self.counts[Audio as usize] > 0 { usage.with_extras() } else { usage }
    }
}

/// Bedrock's InvokeModel reports tokens in headers.
pub(super) fn in_headers(headers: &HeaderMap) -> Option<Usage> {
    let count = |name| headers.get(name)?.to_str().ok()?.parse().ok();
    let input = count("x-amzn-bedrock-input-token-count")?;
    Some(Usage::new(input, count("x-amzn-bedrock-output-token-count").unwrap_or(0)))
}
