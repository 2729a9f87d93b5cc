/// The tokens of one attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    input: u64,
    output: u64,
    cache_read: u64,
    cache_write: u64,
    hour_cache_write: u64,
    searches: u32,
    speed: Speed,
    has_extras: bool,
    is_estimate: bool,
    has_hidden_output: bool,
}

/// How fast a provider was asked to answer, which changes its price.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speed {
    /// The usual service.
    #[default]
    Standard,
    /// Anthropic's fast mode.
    Fast,
    /// The `priority` service tier.
    Priority,
    /// The `flex` service tier, which is slower and cheaper.
    Flex,
}

impl Usage {
    /// `input` includes cached tokens, and `output` includes reasoning.
    pub const fn new(input: u64, output: u64) -> Self {
        Self {
            input,
            output,
            cache_read: 0,
            cache_write: 0,
            hour_cache_write: 0,
            searches: 0,
            speed: Speed::Standard,
            has_extras: false,
            is_estimate: false,
            has_hidden_output: false,
        }
    }

    /// Says how much of the input was read from, and written to, the provider's prompt cache.
    #[must_use]
    pub fn with_cache(self, read: u64, write: u64) -> Self {
        let cache_read = read.min(self.input);
        Self { cache_read, cache_write: write.min(self.input - cache_read), ..self }
    }

    /// Says how much of what was written to the cache is kept for an hour.
    #[must_use]
    pub const fn with_hour_cache(self, write: u64) -> Self {
        Self { hour_cache_write: write, ..self }
    }

    /// Says how many web searches the provider ran.
    #[must_use]
    pub const fn with_searches(self, searches: u32) -> Self {
        Self { searches, ..self }
    }

    /// Says at which speed it was served.
    #[must_use]
    pub const fn at_speed(self, speed: Speed) -> Self {
        Self { speed, ..self }
    }

    /// Says that the provider also bills something that a [`Price`](crate::Price) has no place for.
    #[must_use]
    pub const fn with_extras(self) -> Self {
        Self { has_extras: true, ..self }
    }

    /// Says that the backend did not report these counts. If the input is 0, the meter's estimate is charged for it.
    #[must_use]
    pub const fn estimated(self) -> Self {
        Self { is_estimate: true, ..self }
    }

    /// Says that the model also reasoned out of sight, so that it is charged at least what an answer is likely to take.
    #[must_use]
    pub const fn with_hidden_output(self) -> Self {
        Self { has_hidden_output: true, ..self.estimated() }
    }

    /// Whether it is [`estimated`](Self::estimated).
    pub const fn is_estimate(self) -> bool {
        self.is_estimate
    }

    /// The part of the cache's writes that is kept for an hour.
    pub fn hour_cache_write(self) -> u64 {
        self.hour_cache_write.min(self.cache_write)
    }

    /// The web searches that the provider ran.
    pub const fn searches(self) -> u32 {
        self.searches
    }

    /// The speed at which it was served.
    pub const fn speed(self) -> Speed {
        self.speed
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

    pub(super) const fn has_extras(self) -> bool {
        self.has_extras
    }

    pub(crate) const fn with_output(self, output: u64) -> Self {
        Self { output, ..self }
    }

    /// Takes from `estimate` what nobody has counted.
    pub(crate) fn completed_by(self, estimate: Self) -> Self {
        let input = if self.is_estimate && self.input == 0 { estimate.input } else { self.input };
        let output = self.output.max(if self.has_hidden_output { estimate.output } else { 0 });
        Self { input, output, ..self }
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
