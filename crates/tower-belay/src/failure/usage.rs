/// The tokens of one attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    input: u64,
    output: u64,
    cache_read: u64,
    cache_write: u64,
}

impl Usage {
    /// `input` includes cached tokens, and `output` includes reasoning.
    pub const fn new(input: u64, output: u64) -> Self {
        Self { input, output, cache_read: 0, cache_write: 0 }
    }

    /// Says how much of the input was read from, and written to, the provider's prompt cache.
    #[must_use]
    pub fn with_cache(self, read: u64, write: u64) -> Self {
        let cache_read = read.min(self.input);
        Self { cache_read, cache_write: write.min(self.input - cache_read), ..self }
    }

    /// Input tokens, cached or not.
    pub const fn input(self) -> u64 {
        self.input
    }

    /// Output tokens.
    pub const fn output(self) -> u64 {
        self.output
    }

    /// The part of the input that was read from the cache.
    pub const fn cache_read(self) -> u64 {
        self.cache_read
    }

    /// The part of the input that was written to the cache.
    pub const fn cache_write(self) -> u64 {
        self.cache_write
    }

    /// Input and output together: what a token limit counts.
    pub const fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        Self::new(self.input.saturating_add(other.input), self.output.saturating_add(other.output))
    }

    /// The tokens that it has more than `part`.
    pub(crate) fn beyond(self, part: Self) -> Self {
        let more = self.total().saturating_sub(part.total());
        let output = self.output.saturating_sub(part.output).min(more);
        Self::new(more - output, output)
    }
}

/// What a backend charges, in whole units of your choice. Costs round up.
///
/// ```
/// use tower_belay::{Price, Usage};
///
/// // In millionths of a dollar: $2.50 and $10 for a million tokens in and out.
/// let price = Price::per_million_tokens(2_500_000, 10_000_000);
/// assert_eq!(price.cost(Usage::new(1_000, 100)), 3_500);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Price {
    call: u64,
    input: u64,
    output: u64,
    cache_read: u64,
    cache_write: u64,
}

impl Price {
    /// A backend that costs nothing, such as a local model.
    pub const FREE: Self = Self::per_call(0);

    /// A price by the token. Cached input costs the same as other input.
    pub const fn per_million_tokens(input: u64, output: u64) -> Self {
        Self { call: 0, input, output, cache_read: input, cache_write: input }
    }

    /// A flat price for each request that the backend may have executed.
    pub const fn per_call(call: u64) -> Self {
        Self { call, ..Self::per_million_tokens(0, 0) }
    }

    /// Sets the price of a million tokens read from, and written to, the prompt cache.
    #[must_use]
    pub const fn with_cache(self, read: u64, write: u64) -> Self {
        Self { cache_read: read, cache_write: write, ..self }
    }

    /// The cost of one attempt.
    pub fn cost(self, usage: Usage) -> u64 {
        let millionths = [
            (usage.input - usage.cache_read - usage.cache_write, self.input),
            (usage.cache_read, self.cache_read),
            (usage.cache_write, self.cache_write),
            (usage.output, self.output),
        ]
        .map(|(tokens, rate)| u128::from(tokens) * u128::from(rate))
        .into_iter()
        .fold(0, u128::saturating_add);
        u64::try_from(millionths.div_ceil(1_000_000)).unwrap_or(u64::MAX).saturating_add(self.call)
    }

    /// The most that `estimate` can cost, whatever the cache does.
    pub(crate) fn bound(self, estimate: Usage) -> u64 {
        let input = self.input.max(self.cache_read).max(self.cache_write);
        Self { input, ..self }.cost(Usage::new(estimate.input, estimate.output))
    }
}
