//! Turns the configuration's backends, routes and tools into protected clients.

use std::collections::HashMap;

use anyhow::Context;
use tower::Layer;
use tower_belay::budget::Budgeted;
use tower_belay::{
    BreakerPolicy, BudgetLayer, Effect, Events, InvalidSetting, Meter, Price, Quality, RetryPolicy,
};
use tower_belay_fleet::Fleet;
use tower_belay_http::{
    BufferLimit, Client, ClientLayer, Dialect, Endpoint, Hold, Upstream, strict_token_meter,
    token_meter,
};
use tower_belay_monitor::Monitor;

use crate::config::{self, Backend, Config, Defaults, Money, Stream};

use crate::transport::{self, Transport};

pub(crate) type Chain = Budgeted<Client>;

pub(crate) struct Chains<'a> {
    config: &'a Config,
    monitor: &'a Monitor,
    fleet: Option<&'a Fleet>,
    http: Transport,
    pub(crate) buffer_limit: BufferLimit,
    /// A model's backend has one breaker, however many routes it is in.
    models: HashMap<&'a str, Upstream>,
}

impl<'a> Chains<'a> {
    pub(crate) fn new(
        config: &'a Config,
        monitor: &'a Monitor,
        fleet: Option<&'a Fleet>,
    ) -> anyhow::Result<Self> {
        let buffer_limit = BufferLimit::new(config.limits.max_buffered_bytes().get());
        Ok(Self {
            config,
            monitor,
            fleet,
            http: transport::new()?,
            buffer_limit,
            models: HashMap::new(),
        })
    }

    pub(crate) fn route(&mut self, name: &str, route: &'a config::Route) -> anyhow::Result<Chain> {
        let hold = if route.stream == Stream::Whole { Hold::Whole } else { Hold::Live };
        let (events, mut upstreams) = (self.monitor.events(name), Vec::new());
        for backend in &route.backends {
            if !self.models.contains_key(&**backend) {
                let upstream = self.upstream(backend, Dialect::compatible(), &events)?;
                self.models.insert(backend, self.shared(upstream));
            }
            upstreams.push(self.models[&**backend].clone().inspect(|inspect| inspect.hold(hold)));
        }
        Ok(self.chain(&route.backends, upstreams, events))
    }

    pub(crate) fn tool(&self, name: &str, tool: &config::Tool) -> anyhow::Result<Chain> {
        let events = self.monitor.events(name);
        let upstreams = tool.backends.iter().map(|backend| {
            let upstream = self.upstream(backend, Dialect::http(), &events)?;
            Ok(self.shared(match tool.effect {
                Some(config::Effect::Repeatable) => upstream.effect(Effect::Repeatable),
                Some(config::Effect::Once) => upstream.effect(Effect::Once),
                None => upstream,
            }))
        });
        Ok(self.chain(&tool.backends, upstreams.collect::<anyhow::Result<_>>()?, events))
    }

    fn upstream(&self, name: &str, usual: Dialect, events: &Events) -> anyhow::Result<Upstream> {
        let (backend, Config { budget, limits, .. }) = (&self.config.backends[name], self.config);
        let (settings, dialect) =
            (backend.settings(&self.config.defaults), backend.dialect.clone().unwrap_or(usual));
        let price = match (backend.input_price, backend.output_price) {
            (Some(Money(input)), Some(Money(output))) => {
                let cached = |price: Option<Money>| price.map_or(input, |Money(price)| price);
                let (read, write) =
                    (cached(backend.cache_read_price), cached(backend.cache_write_price));
                Some(Price::per_million_tokens(input, output).with_cache(read, write))
            }
            _ => backend.call_price.map(|Money(call)| Price::per_call(call)),
        };
        let token_meter = if budget.strict_estimates { strict_token_meter } else { token_meter };
        let meter = match dialect.is_model() {
            true => Some(
                price
                    .into_iter()
                    .fold(token_meter(budget.assumed_output_tokens.unwrap_or(1_024)), Meter::price),
            ),
            false => backend.call_price.map(|Money(call)| Meter::per_call(call)),
        };
        let (retry, breaker) = (retry_policy(&settings)?, breaker_policy(&settings)?);
        let upstream = Upstream::new(name, dialect)
            .endpoint(endpoint(name, backend, Some(budget))?)
            .events(events.clone());
        Ok(upstream
            .stack(|stack| stack.timeout(settings.timeout.0).retry(retry).breaker(breaker))
            .stack(|stack| meter.into_iter().fold(stack, |stack, meter| stack.meter(meter)))
            .inspect(|it| {
                it.idle_timeout(settings.idle_timeout.0).content_timeout(settings.content_timeout.0)
            })
            .inspect(|it| {
                it.max_held(limits.max_held_bytes.get()).max_event(limits.max_event_bytes.get())
            })
            .inspect(|inspect| {
                settings
                    .first_token_timeout
                    .iter()
                    .fold(inspect, |it, limit| it.first_token_timeout(limit.0))
            }))
    }

    fn shared(&self, upstream: Upstream) -> Upstream {
        self.fleet.into_iter().for_each(|fleet| fleet.share(&upstream.breaker()));
        upstream
    }

    fn chain(&self, names: &[String], upstreams: Vec<Upstream>, events: Events) -> Chain {
        let mut labelled =
            names.iter().zip(upstreams).enumerate().map(|(position, (name, upstream))| {
                let usual = if position == 0 { Quality::Full } else { Quality::Degraded };
                upstream.quality(self.config.backends[name].quality.unwrap_or(usual))
            });
        let primary =
            ClientLayer::new(labelled.next().expect("a chain has been checked not to be empty"));
        let layer = labelled.fold(primary, |layer, backup| layer.then(backup, self.http.clone()));
        let layer = layer.fallback(|chain| chain.events(events.clone()));
        let layer = layer.buffer_limit(&self.buffer_limit);
        BudgetLayer::new().only_sent().events(events).layer(layer.layer(self.http.clone()))
    }
}

pub(crate) fn endpoint(
    name: &str,
    backend: &Backend,
    budget: Option<&config::Budget>,
) -> anyhow::Result<Endpoint> {
    let mut endpoint =
        backend.model.iter().fold(backend.url.endpoint.clone(), |it, model| it.model(&**model));
    if budget.is_some_and(config::Budget::needs_usage) {
        endpoint = endpoint.ask_for_usage();
    }
    for (header, value) in &backend.headers {
        let with_header = endpoint.plain_header(header, value);
        endpoint = with_header.with_context(|| format!("backends.{name}.headers"))?;
    }
    let usual = match backend.dialect.as_ref().map(Dialect::name) {
        Some("anthropic") => Some("x-api-key"),
        Some("azure") => Some("api-key"),
        _ => None,
    };
    let keyed = match (&backend.api_key_env, backend.api_key_header.as_deref().or(usual)) {
        (Some(key), Some(header)) => endpoint.header(header, &key.value),
        (Some(key), None) => endpoint.bearer(&key.value),
        (None, _) => Ok(endpoint),
    };
    keyed.with_context(|| format!("backends.{name}.api_key_env"))
}

pub(crate) fn retry_policy(settings: &Defaults) -> Result<RetryPolicy, InvalidSetting> {
    let policy = RetryPolicy::builder().attempts(settings.attempts.get().into());
    policy.max_wait_with_backup(settings.max_wait_with_backup.0).build()
}

/// An operator who gives either number gets the classic breaker, which does exactly what it says.
fn breaker_policy(settings: &Defaults) -> Result<BreakerPolicy, InvalidSetting> {
    let (policy, failures, cooldown) =
        (BreakerPolicy::builder(), settings.breaker_failures, settings.breaker_cooldown);
    let policy = if failures.is_none() && cooldown.is_none() { policy.adaptive() } else { policy };
    let policy = failures.iter().fold(policy, |it, failures| it.failures_in_a_row(failures.get()));
    cooldown.iter().fold(policy, |it, cooldown| it.cooldown(cooldown.0)).build()
}
