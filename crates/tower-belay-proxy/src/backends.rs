//! Turns one backend's settings into an upstream.

use std::time::Duration;

use anyhow::Context;
use tower_belay::{
    AdmissionPolicy, BreakerPolicy, InvalidSetting, Meter, Price, RetryPolicy, Speed, Stack,
};
use tower_belay_http::{Dialect, Endpoint, Upstream, strict_token_meter, token_meter};

use crate::config::{Backend, Config, Defaults, Money, PriceFactors, Secret, read_key};

/// For one of the keys of the backend called `name`. `usual` is its dialect, unless it has its own.
pub(crate) fn upstream(
    config: &Config,
    name: &str,
    (member, endpoint): (&str, Endpoint),
    usual: Dialect,
) -> anyhow::Result<Upstream> {
    let (backend, Config { budget, limits, .. }) = (&config.backends[name], config);
    let (settings, dialect) =
        (backend.settings(&config.defaults), backend.dialect.clone().unwrap_or(usual));
    let price =
        token_price(backend).or(backend.call_price.map(|Money(call)| Price::per_call(call)));
    let token_meter = if budget.strict_estimates { strict_token_meter } else { token_meter };
    let meter = match dialect.is_model() {
        true => Some(
            price
                .into_iter()
                .fold(token_meter(budget.assumed_output_tokens.unwrap_or(1_024)), Meter::price),
        ),
        false => backend.call_price.map(|Money(call)| Meter::per_call(call)),
    };
    let (policies, timeout) =
        (Policies::of(backend, &settings)?, timeout(&settings, dialect.is_model()));
    Ok(Upstream::new(member, dialect)
        .endpoint(endpoint)
        .stack(|stack| policies.apply(stack).timeout(timeout))
        .stack(|stack| meter.into_iter().fold(stack, |stack, meter| stack.meter(meter)))
        .inspect(|it| {
            it.idle_timeout(settings.idle_timeout.0).content_timeout(settings.content_timeout.0)
        })
        .inspect(|it| {
            it.max_held(limits.max_held_bytes.get())
                .max_event(limits.max_event_bytes.get())
                .limit_names("limits.max_held_bytes", "limits.max_event_bytes")
        })
        .inspect(|inspect| {
            settings
                .first_token_timeout
                .iter()
                .fold(inspect, |it, limit| it.first_token_timeout(limit.0))
        }))
}

/// What any backend's stack is given, whatever its protocol.
pub(crate) struct Policies {
    admission: Option<AdmissionPolicy>,
    retry: RetryPolicy,
    breaker: BreakerPolicy,
    rivals: Option<bool>,
}

impl Policies {
    pub(crate) fn of(backend: &Backend, settings: &Defaults) -> Result<Self, InvalidSetting> {
        let (retry, breaker) = (retry_policy(settings)?, breaker_policy(settings)?);
        Ok(Self { admission: admission_policy(backend)?, retry, breaker, rivals: settings.rivals })
    }

    pub(crate) fn apply<Req, Res>(self, stack: Stack<Req, Res>) -> Stack<Req, Res> {
        let stack = self.admission.into_iter().fold(stack, Stack::admission);
        self.rivals.into_iter().fold(stack, Stack::rivals).retry(self.retry).breaker(self.breaker)
    }
}

fn token_price(backend: &Backend) -> Option<Price> {
    let (Money(input), Money(output)) = backend.input_price.zip(backend.output_price)?;
    let [read, write] =
        [backend.cache_read_price, backend.cache_write_price].map(|it| it.map_or(input, |it| it.0));
    let price = Price::per_million_tokens(input, output).with_cache(read, write);
    let price =
        backend.hour_cache_write_price.iter().fold(price, |it, hour| it.with_hour_cache(hour.0));
    let price = backend.search_price.iter().fold(price, |it, each| it.with_search(each.0));
    let price = backend
        .long_context
        .iter()
        .fold(price, |it, long| it.above(long.above, long.input_price.0, long.output_price.0));
    let PriceFactors { fast, priority, flex } = backend.price_factors;
    let factors = [(Speed::Fast, fast), (Speed::Priority, priority), (Speed::Flex, flex)];
    Some(
        factors
            .into_iter()
            .fold(price, |it, (speed, factor)| factor.map_or(it, |by| it.at_speed(speed, by.0))),
    )
}

pub(crate) fn endpoint(
    config: &Config,
    name: &str,
    key: Option<&Secret>,
) -> anyhow::Result<Endpoint> {
    let backend = &config.backends[name];
    let mut endpoint =
        backend.model.iter().fold(backend.url.endpoint.clone(), |it, model| it.model(&**model));
    if config.needs_usage() || backend.tokens_per_minute.is_some() {
        endpoint = endpoint.ask_for_usage();
    }
    endpoint = endpoint.speaks(backend.speaks.iter().copied()).translate(|layer| {
        let layer = backend.refuses.iter().fold(layer, |it, field| it.refuses(field));
        let layer =
            backend.sets.iter().fold(layer, |it, (field, value)| it.sets(field, value.clone()));
        let layer = backend
            .max_output_tokens
            .iter()
            .fold(layer, |it, most| it.max_output_tokens(most.get()));
        let layer = backend
            .default_output_tokens
            .iter()
            .fold(layer, |it, usual| it.default_output_tokens(usual.get()));
        if backend.prefill { layer.prefill() } else { layer }
    });
    for (header, value) in &backend.headers {
        let with_header = endpoint.plain_header(header, value);
        endpoint = with_header.with_context(|| format!("backends.{name}.headers"))?;
    }
    for header in &backend.pass_headers {
        endpoint = endpoint
            .pass_header(header)
            .with_context(|| format!("backends.{name}.pass_headers"))?;
    }
    let header = backend.api_key_header.as_deref();
    if let Some(file) = backend.api_key_file.clone() {
        let read = move || std::future::ready(read_key(&file).map(|key| key.value));
        endpoint = match header {
            Some(header) => endpoint
                .header_from(header, read)
                .with_context(|| format!("backends.{name}.api_key_header"))?,
            None => endpoint.key_from(read),
        };
    }
    let keyed = match (key, header) {
        (Some(key), Some(header)) => endpoint.header(header, &key.value),
        (Some(key), None) => endpoint.key(&key.value),
        (None, _) => Ok(endpoint),
    };
    keyed.with_context(|| format!("backends.{name}.api_key_env"))
}

/// A model or an MCP server `may_be_slow`.
pub(crate) fn timeout(settings: &Defaults, may_be_slow: bool) -> Duration {
    settings.timeout.map_or(Duration::from_secs(if may_be_slow { 600 } else { 120 }), |it| it.0)
}

pub(crate) fn retry_policy(settings: &Defaults) -> Result<RetryPolicy, InvalidSetting> {
    let policy = RetryPolicy::builder();
    let policy = settings.attempts.iter().fold(policy, |it, most| it.attempts(most.get().into()));
    settings
        .max_wait_with_backup
        .iter()
        .fold(policy, |it, most| it.max_wait_with_backup(most.0))
        .build()
}

/// An operator who gives either number gets the classic breaker, which does exactly what it says.
fn breaker_policy(settings: &Defaults) -> Result<BreakerPolicy, InvalidSetting> {
    let (policy, failures, cooldown) =
        (BreakerPolicy::builder(), settings.breaker_failures, settings.breaker_cooldown);
    let policy = if failures.is_none() && cooldown.is_none() { policy.adaptive() } else { policy };
    let policy = failures.iter().fold(policy, |it, failures| it.failures_in_a_row(failures.get()));
    cooldown.iter().fold(policy, |it, cooldown| it.cooldown(cooldown.0)).build()
}

fn admission_policy(backend: &Backend) -> Result<Option<AdmissionPolicy>, InvalidSetting> {
    let policy = AdmissionPolicy::builder();
    let policy =
        backend.max_concurrent.iter().fold(policy, |it, most| it.max_concurrent(most.get()));
    let policy = backend
        .requests_per_minute
        .iter()
        .fold(policy, |it, most| it.requests_per_minute(most.get()));
    let policy =
        backend.tokens_per_minute.iter().fold(policy, |it, most| it.tokens_per_minute(most.get()));
    let usual = backend.dialect.as_ref().is_none_or(Dialect::counts_cache_reads);
    let counts_cache_reads =
        backend.tokens_per_minute.is_none() || backend.count_cache_reads.unwrap_or(usual);
    let policy = policy.count_cache_reads(counts_cache_reads);
    let policy = backend.max_queue.iter().fold(policy, |it, most| it.max_queue(*most));
    let policy =
        backend.max_queue_wait.iter().fold(policy, |it, most| it.max_queue_wait(most.0)).build()?;
    Ok(Some(policy).filter(|it| *it != AdmissionPolicy::default()))
}
