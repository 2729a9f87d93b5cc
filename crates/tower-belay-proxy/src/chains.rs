//! Turns the configuration's backends, routes and tools into protected clients.

use std::collections::HashMap;

use anyhow::Context;
use tower::Layer;
use tower_belay::budget::Budgeted;
use tower_belay::{
    AdmissionPolicy, BreakerPolicy, BudgetLayer, Effect, Events, Hedge, InvalidSetting, Meter,
    Price, Quality, RetryPolicy, Stack,
};
use tower_belay_fleet::Fleet;
use tower_belay_http::{
    BufferLimit, Client, ClientLayer, Dialect, Endpoint, Hold, Upstream, strict_token_meter,
    token_meter,
};
use tower_belay_monitor::Monitor;

use crate::config::{self, Backend, Config, Defaults, Money, Secret, Stream};

use crate::transport::{self, Transport};

pub(crate) type Chain = Budgeted<Client>;

pub(crate) struct Chains<'a> {
    config: &'a Config,
    monitor: &'a Monitor,
    fleet: Option<&'a Fleet>,
    http: Transport,
    pub(crate) buffer_limit: BufferLimit,
    /// A backend has one breaker and one set of limits for each key, however many routes it is in.
    models: HashMap<&'a str, Vec<Upstream>>,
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
        let events = self.monitor.events(name);
        for backend in route.backends.iter().flat_map(|name| self.config.members(name)) {
            if !self.models.contains_key(&**backend) {
                // Providers keep a limit for each model, and a route stands for one.
                let has_backend = |it: &&config::Route| {
                    it.backends.iter().any(|it| self.config.members(it).contains(backend))
                };
                let has_one_model = self.config.routes.values().filter(has_backend).count() == 1;
                let adjust = |it: Upstream| if has_one_model { it.learn_limits() } else { it };
                let upstreams = self.upstreams(backend, &Dialect::compatible(), &events, adjust)?;
                self.models.insert(backend, upstreams);
            }
        }
        let layer = self.chain(&route.backends, route.hedge_after, |backend| {
            Ok(self.models[backend]
                .iter()
                .map(|it| it.clone().inspect(|it| it.hold(hold)))
                .collect())
        })?;
        let layer = if route.stream == Stream::Resume { layer.resume() } else { layer };
        Ok(self.finish(
            route.resume_prompt.iter().fold(layer, |it, prompt| it.resume_prompt(&**prompt)),
            events,
        ))
    }

    pub(crate) fn tool(&self, name: &str, tool: &config::Tool) -> anyhow::Result<Chain> {
        let events = self.monitor.events(name);
        let layer = self.chain(&tool.backends, tool.hedge_after, |backend| {
            self.upstreams(backend, &Dialect::http(), &events, |upstream| match tool.effect {
                Some(config::Effect::Repeatable) => upstream.effect(Effect::Repeatable),
                Some(config::Effect::Once) => upstream.effect(Effect::Once),
                None => upstream,
            })
        })?;
        Ok(self.finish(layer, events))
    }

    /// One for each of the backend's keys.
    fn upstreams(
        &self,
        name: &str,
        usual: &Dialect,
        events: &Events,
        adjust: impl Fn(Upstream) -> Upstream,
    ) -> anyhow::Result<Vec<Upstream>> {
        let backend = &self.config.backends[name];
        let upstreams = backend.keys(name).into_iter().map(|(member, key)| {
            let upstream =
                adjust(self.upstream(name, &member, key, usual.clone())?.events(events.clone()));
            if let Some(fleet) = self.fleet {
                fleet.share(&upstream.breaker());
                let has_rate = backend.requests_per_minute.or(backend.tokens_per_minute).is_some();
                upstream
                    .admission()
                    .iter()
                    .filter(|_| has_rate)
                    .for_each(|it| fleet.share_rates(it));
            }
            Ok(upstream)
        });
        upstreams.collect()
    }

    fn upstream(
        &self,
        name: &str,
        member: &str,
        key: Option<&Secret>,
        usual: Dialect,
    ) -> anyhow::Result<Upstream> {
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
        let needs_usage = budget.needs_usage() || backend.tokens_per_minute.is_some();
        let upstream =
            Upstream::new(member, dialect).endpoint(endpoint(name, backend, key, needs_usage)?);
        let admission = admission_policy(backend)?;
        Ok(upstream
            .stack(|stack| admission.into_iter().fold(stack, Stack::admission))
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

    fn chain(
        &self,
        names: &[String],
        hedge: Option<Hedge>,
        upstreams_of: impl Fn(&str) -> anyhow::Result<Vec<Upstream>>,
    ) -> anyhow::Result<ClientLayer> {
        let mut links = names.iter().enumerate().map(|(position, name)| {
            let members = self.config.members(name);
            let upstreams =
                members.iter().map(|it| upstreams_of(it)).collect::<anyhow::Result<Vec<_>>>()?;
            let upstream = match <[_; 1]>::try_from(upstreams.concat()) {
                Ok([upstream]) => upstream,
                Err(several) => Upstream::pool(&**name, several)?,
            };
            let usual = if position == 0 { Quality::Full } else { Quality::Degraded };
            anyhow::Ok(upstream.quality(self.config.backends[&members[0]].quality.unwrap_or(usual)))
        });
        let primary =
            ClientLayer::new(links.next().expect("a chain has been checked not to be empty")?);
        let layer = links.try_fold(primary, |layer, backup| {
            anyhow::Ok(layer.then(backup?, self.http.clone()))
        })?;
        Ok(layer.fallback(|chain| hedge.into_iter().fold(chain, |it, delay| it.hedge(delay))))
    }

    fn finish(&self, layer: ClientLayer, events: Events) -> Chain {
        let client =
            layer.events(events.clone()).buffer_limit(&self.buffer_limit).layer(self.http.clone());
        BudgetLayer::new().only_sent().events(events).layer(client)
    }
}

pub(crate) fn endpoint(
    name: &str,
    backend: &Backend,
    key: Option<&Secret>,
    needs_usage: bool,
) -> anyhow::Result<Endpoint> {
    let mut endpoint =
        backend.model.iter().fold(backend.url.endpoint.clone(), |it, model| it.model(&**model));
    if needs_usage {
        endpoint = endpoint.ask_for_usage();
    }
    endpoint = endpoint.speaks(backend.speaks.iter().copied()).translate(|layer| {
        let layer = backend.refuses.iter().fold(layer, |it, field| it.refuses(field));
        let layer =
            backend.sets.iter().fold(layer, |it, (field, value)| it.sets(field, value.clone()));
        let layer =
            backend.max_output_tokens.iter().fold(layer, |it, most| it.max_tokens(most.get()));
        let layer = backend
            .default_output_tokens
            .iter()
            .fold(layer, |it, usual| it.default_max_tokens(usual.get()));
        if backend.prefill { layer.prefill() } else { layer }
    });
    for (header, value) in &backend.headers {
        let with_header = endpoint.plain_header(header, value);
        endpoint = with_header.with_context(|| format!("backends.{name}.headers"))?;
    }
    let usual = match backend.dialect.as_ref().map(Dialect::name) {
        Some("anthropic") => Some("x-api-key"),
        Some("azure") => Some("api-key"),
        _ => None,
    };
    let keyed = match (key, backend.api_key_header.as_deref().or(usual)) {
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
    let policy = backend.max_queue.iter().fold(policy, |it, most| it.max_queue(*most));
    let policy =
        backend.max_queue_wait.iter().fold(policy, |it, most| it.max_wait(most.0)).build()?;
    Ok(Some(policy).filter(|it| *it != AdmissionPolicy::default()))
}
