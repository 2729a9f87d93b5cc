//! Reads the numbers in a provider's complaint about an overflow. Any of them may be missing.

use http::Request;
use tower_belay::Failure;

use crate::repair::expected;
use crate::wire::Replay;

/// What comes just before the size of the context, in the providers' messages.
const BEFORE_CAPACITY: &[&str] = &[
    "context length is",
    "context length of",
    "context length (",
    "context size (",
    "context size of",
    "context window of",
    "model length of",
    "prompt length is",
    "tokens allowed (",
    "number of tokens (",
    "token limit:",
    "limit of",
    ": limit",
    "<=",
    ">",
];
/// An answer needs this much room, or in a small context this share of it.
const LEAST_ROOM: u64 = 1_024;
const LEAST_SHARE: u64 = 16;
/// Providers count a few tokens of their own.
const MARGIN: u64 = 16;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Overflow {
    pub(super) capacity: Option<u64>,
    pub(super) input: Option<u64>,
    /// The request's limit on output, if the provider counts that too.
    pub(super) output: u64,
}

impl Overflow {
    pub(super) fn of(refusal: &Failure, request: &Request<Replay>) -> Self {
        let limit = expected(request).and_then(|it| it.request.output.largest());
        Self::read(refusal.message().unwrap_or_default(), limit)
    }

    fn read(message: &str, limit: Option<u64>) -> Self {
        let message = message.to_lowercase();
        let after =
            |words: &&str| number(message.split_once(words)?.1.trim_start().split(' ').next()?);
        let Some(capacity) = BEFORE_CAPACITY.iter().find_map(after) else { return Self::default() };
        let mut numbers = Vec::from_iter(message.split([' ', '(']).filter_map(number));
        let mut take =
            |number| numbers.iter().position(|it| *it == number).map(|at| numbers.remove(at));
        let output = take(capacity).and(limit).and_then(take).unwrap_or(0);
        let total = numbers
            .iter()
            .copied()
            .filter(|it| *it != capacity)
            .max()
            .filter(|it| it + output > capacity);
        let is_total = total.is_some_and(|it| {
            ["requested", "about", "total of"]
                .iter()
                .any(|word| message.contains(&format!("{word} {it}")))
        });
        let input = total.map(|it| if is_total { it.saturating_sub(output) } else { it });
        Self { capacity: Some(capacity), input, output }
    }

    /// The limit on output that would fit, if that leaves enough for an answer.
    pub(super) fn room(&self) -> Option<u64> {
        let (capacity, input) = self.capacity.zip(self.input).filter(|_| self.output > 0)?;
        let room = capacity.checked_sub(input + MARGIN)?;
        (room >= LEAST_ROOM.min(capacity / LEAST_SHARE)).then_some(room)
    }
}

fn number(word: &str) -> Option<u64> {
    let digits = word.trim_end_matches([',', '.', ')', ';', ':']).replace(',', "");
    digits.parse().ok().filter(|it| *it < u64::from(u32::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_providers_numbers_are_read() {
        for (message, input, room) in [
            (
                "input length and `max_tokens` exceed context limit: 6000 + 4000 > 8192, decrease it",
                Some(6_000),
                Some(2_176),
            ),
            (
                "maximum context length is 8192 tokens. However, you requested 10000 tokens (6000 in the messages, 4000 in the completion).",
                Some(6_000),
                Some(2_176),
            ),
            (
                "maximum context length is 8192 tokens. However, you requested about 10000 tokens (5000 of text input, 1000 of tool input, 4000 in the output).",
                Some(6_000),
                Some(2_176),
            ),
            (
                "'max_tokens' is too large: 4000. This model's maximum context length is 8192 tokens and your request has 6000 input tokens (4000 > 8192 - 6000).",
                Some(6_000),
                Some(2_176),
            ),
            (
                "`inputs` tokens + `max_new_tokens` must be <= 8192. Given: 6000 `inputs` tokens and 4000 `max_new_tokens`",
                Some(6_000),
                Some(2_176),
            ),
            ("exceed context limit: 8000 + 4000 > 8192", Some(8_000), None),
            ("prompt is too long: 9,000 tokens > 8,192 maximum", Some(9_000), None),
            (
                "request (9000 tokens) exceeds the available context size (8192 tokens)",
                Some(9_000),
                None,
            ),
            ("Your input exceeds the context window of this model.", None, None),
        ] {
            let overflow = Overflow::read(message, Some(4_000));
            assert_eq!((overflow.input, overflow.room()), (input, room), "{message}");
        }
    }
}
