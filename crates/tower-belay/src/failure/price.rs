use super::{Speed, Usage};

/// Above this, some providers charge more for the whole request.
const LONG_CONTEXT: u64 = 200_000;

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
    hour_cache_write: u64,
    search: Option<u64>,
    long_context: Option<LongContext>,
    /// A percentage for each speed.
    speeds: [Option<u16>; 4],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct LongContext {
    above: u64,
    input: u64,
    output: u64,
}

impl Price {
    /// A backend that costs nothing, such as a local model.
    pub const FREE: Self = Self::per_call(0);

    /// A price by the token. Cached input costs the same as other input, but twice as much if it is
    /// written for an hour.
    pub const fn per_million_tokens(input: u64, output: u64) -> Self {
        Self {
            call: 0,
            input,
            output,
            cache_read: input,
            cache_write: input,
            hour_cache_write: input.saturating_mul(2),
            search: None,
            long_context: None,
            speeds: [Some(100), None, None, None],
        }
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

    /// Sets the price of a million tokens that are written to the cache for an hour.
    #[must_use]
    pub const fn with_hour_cache(self, write: u64) -> Self {
        Self { hour_cache_write: write, ..self }
    }

    /// Sets the fee for each web search that the provider runs.
    #[must_use]
    pub const fn with_search(self, each: u64) -> Self {
        Self { search: Some(each), ..self }
    }

    /// Sets the prices of a million tokens in and out, for a request with more than `tokens` of
    /// input. The cache's prices rise in step with the input's.
    #[must_use]
    pub const fn above(self, tokens: u64, input: u64, output: u64) -> Self {
        Self { long_context: Some(LongContext { above: tokens, input, output }), ..self }
    }

    /// Says that tokens at this `speed` cost `percent` of their standard price.
    #[must_use]
    pub const fn at_speed(mut self, speed: Speed, percent: u16) -> Self {
        self.speeds[speed as usize] = Some(percent);
        self
    }

    /// The cost of one attempt.
    pub fn cost(self, usage: Usage) -> u64 {
        let (read, written, for_an_hour) =
            (usage.cache_read(), usage.cache_write(), usage.hour_cache_write());
        let times = |(tokens, rate): (u64, u64)| u128::from(tokens) * u128::from(rate);
        let input = [
            (usage.input() - read - written, self.input),
            (read, self.cache_read),
            (written - for_an_hour, self.cache_write),
            (for_an_hour, self.hour_cache_write),
        ];
        let mut input = input.map(times).into_iter().fold(0, u128::saturating_add);
        let mut output_rate = self.output;
        if let Some(long) = self.long_context.filter(|it| usage.input() > it.above) {
            input = input.saturating_mul(long.input.into()) / u128::from(self.input.max(1));
            output_rate = long.output;
        }
        let tokens = input.saturating_add(times((usage.output(), output_rate)));
        let percent = self.speeds[usage.speed() as usize].unwrap_or(100);
        let tokens = tokens.saturating_mul(percent.into()).div_ceil(100_000_000);
        let fees = self.search.unwrap_or(0).saturating_mul(usage.searches().into());
        u64::try_from(tokens).unwrap_or(u64::MAX).saturating_add(fees).saturating_add(self.call)
    }

    /// The most that `estimate` can cost, if at least `cached` of its input is read from the cache.
    pub(crate) fn bound(self, estimate: Usage, cached: u64) -> u64 {
        let dearest = self.input.max(self.cache_read).max(self.cache_write);
        let for_an_hour = if estimate.hour_cache_write() > 0 { u64::MAX } else { 0 };
        let usage = estimate.with_cache(cached, u64::MAX).with_hour_cache(for_an_hour);
        let hour_cache_write = self.hour_cache_write.max(dearest);
        Self { cache_write: dearest, hour_cache_write, ..self }.cost(usage)
    }

    /// The most output that `money` pays for, beside the input of `estimate`.
    pub(crate) fn output_for(self, money: u64, estimate: Usage, cached: u64) -> u64 {
        const MANY: u64 = 100_000_000;
        let cost = |output| self.bound(estimate.with_output(output), cached);
        let Some(left) = money.checked_sub(cost(0)) else { return 0 };
        let output =
            (u128::from(left) * u128::from(MANY)).checked_div((cost(MANY) - cost(0)).into());
        output.and_then(|it| it.try_into().ok()).unwrap_or(u64::MAX)
    }

    /// What to say of each kind of item, if `usage` has it and this price does not.
    pub(crate) fn missing_for(self, usage: Usage) -> [Option<&'static str>; 4] {
        [
            (
                usage.searches() > 0 && self.search.is_none(),
                "this backend bills web searches, which are not counted; give their price",
            ),
            (
                self.speeds[usage.speed() as usize].is_none(),
                "this backend answered at another speed or service tier, which is counted as standard; give its price",
            ),
            (
                usage.input() > LONG_CONTEXT && self.long_context.is_none(),
                "a prompt of over 200,000 tokens is counted at the usual price; if long ones cost more, give their price",
            ),
            (
                usage.has_extras(),
                "this backend bills audio, an advisor or hosted tools apart, and only their tokens are counted, at the usual price",
            ),
        ]
        .map(|(is_missing, message)| (is_missing && self.input.max(self.output) > 0).then_some(message))
    }
}
