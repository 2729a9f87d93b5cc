//! Checks what no single key can check for itself.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use tower_belay_monitor::Webhook;

use super::{AlertFormat, Backend, Config, PriceFactors, Stream};

impl Config {
    pub(super) fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.listen().ip().is_loopback()
                || !self.client_tokens_env.is_empty()
                || !self.clients.is_empty(),
            "listen: {} is open to other machines, which could then spend your keys; \
             set client_tokens_env = [\"BELAY_TOKEN\"], or listen on 127.0.0.1",
            self.listen()
        );
        ensure!(
            !self.routes.is_empty() || !self.tools.is_empty(),
            "routes: there is nothing to serve; add [routes.NAME] with backends = [\"...\"]"
        );
        ensure!(
            self.limits.max_body_bytes() <= self.limits.max_buffered_bytes(),
            "limits.max_buffered_bytes: must be at least max_body_bytes, which is {}",
            self.limits.max_body_bytes()
        );
        let backends = self.backends.keys().map(|name| ("backends", name));
        let backends = backends.chain(self.pools.keys().map(|name| ("pools", name)));
        let backends = backends.chain(self.clients.keys().map(|name| ("clients", name)));
        for (table, name) in backends.chain(self.tools.keys().map(|name| ("tools", name))) {
            let plain = !name.is_empty()
                && name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
            ensure!(
                plain,
                "{table}.{name:?}: use only letters, digits, `.`, `_` and `-` in this name"
            );
        }
        for (name, pool) in &self.pools {
            ensure!(
                !self.backends.contains_key(name),
                "pools.{name}: a backend has this name too; rename one of them"
            );
            ensure!(
                !pool.backends.iter().any(|member| self.pools.contains_key(member)),
                "pools.{name}.backends: a pool cannot hold a pool; list that pool's backends instead"
            );
            self.backends_in(&format!("pools.{name}"), &pool.backends)?;
        }
        for (name, route) in &self.routes {
            self.check_chain(&format!("routes.{name}"), &route.backends, true)?;
            ensure!(
                route
                    .resume_prompt
                    .as_ref()
                    .is_none_or(|it| route.stream == Stream::Resume && !it.trim().is_empty()),
                "routes.{name}.resume_prompt: needs some text, and stream = \"resume\""
            );
            ensure!(
                route.max_repeats.is_none_or(|it| it >= 2),
                "routes.{name}.max_repeats: must be at least 2"
            );
            ensure!(
                route.default_answer.as_ref().is_none_or(|it| !it.trim().is_empty()),
                "routes.{name}.default_answer: needs some text"
            );
            if let Some(kind) = route.also_on.iter().find(|it| route.never_on.contains(it)) {
                bail!("routes.{name}: {kind} is in both also_on and never_on");
            }
        }
        for (name, tool) in &self.tools {
            self.check_chain(&format!("tools.{name}"), &tool.backends, false)?;
            let spans = tool.max_time.or(tool.doubt_lasts);
            let is_for_mcp =
                tool.trusted.is_some() || spans.is_some() || tool.max_repeats.is_some();
            ensure!(
                self.is_mcp(tool) || (!is_for_mcp && tool.tools.is_empty()),
                "tools.{name}: trusted, max_time, doubt_lasts, max_repeats and tools are for \
                 MCP servers; give its backends dialect = \"mcp\""
            );
        }
        ensure!(
            self.redis.is_none() || self.budget.state_file.is_none(),
            "budget.state_file: with [redis], spending is kept there; remove this line"
        );
        self.check_clients()?;
        self.webhooks().map(drop)
    }

    fn check_clients(&self) -> anyhow::Result<()> {
        let mut tokens: BTreeSet<_> = self.client_tokens_env.iter().map(|it| &it.value).collect();
        for (name, client) in &self.clients {
            ensure!(
                tokens.insert(&client.token_env.value),
                "clients.{name}.token_env: another client has this token too; give each its own"
            );
            for route in client.routes.iter().flatten() {
                ensure!(
                    self.routes.contains_key(route) || self.tools.contains_key(route),
                    "clients.{name}.routes: there is no route or tool {route:?}; use one of {:?}",
                    Vec::from_iter(self.routes.keys().chain(self.tools.keys()))
                );
            }
        }
        Ok(())
    }

    /// Checks that this can replace `running` without a restart.
    pub(crate) fn check_follows(&self, running: &Self) -> anyhow::Result<()> {
        for (key, is_same) in [
            ("listen", self.listen() == running.listen()),
            ("redis", self.redis == running.redis),
            ("alerts", self.alerts == running.alerts),
            ("budget.state_file", self.budget.state_file == running.budget.state_file),
        ] {
            ensure!(is_same, "{key}: changing this needs a restart");
        }
        Ok(())
    }

    /// The backends that a list names, itself or through pools.
    fn backends_in<'a>(
        &'a self,
        key: &str,
        names: &'a [String],
    ) -> anyhow::Result<Vec<(&'a String, &'a Backend)>> {
        ensure!(!names.is_empty(), "{key}.backends: is empty; list at least one backend");
        let names: Vec<_> = names.iter().flat_map(|name| self.members(name)).collect();
        ensure!(
            BTreeSet::from_iter(&names).len() == names.len(),
            "{key}.backends: list each backend once, and raise `attempts` instead"
        );
        let find = |name| {
            let known: Vec<_> = self.backends.keys().chain(self.pools.keys()).collect();
            self.backends.get_key_value(name).with_context(|| {
                format!("{key}.backends: there is no backend {name:?}; add [backends.{name}], or use one of {known:?}")
            })
        };
        names.into_iter().map(find).collect()
    }

    fn check_chain(&self, key: &str, names: &[String], of_models: bool) -> anyhow::Result<()> {
        for (name, backend) in self.backends_in(key, names)? {
            let counts_tokens =
                of_models || backend.dialect.as_ref().is_some_and(|it| it.is_model());
            ensure!(
                counts_tokens || backend.tokens_per_minute.is_none(),
                "backends.{name}.tokens_per_minute: a plain tool reports no tokens; use requests_per_minute"
            );
            let shapes_requests = !(backend.refuses.is_empty() && backend.sets.is_empty())
                || backend.default_output_tokens.is_some();
            ensure!(
                !shapes_requests || !backend.speaks.is_empty(),
                "backends.{name}: refuses, sets and default_output_tokens apply to \
                 translated requests; say what it speaks, such as speaks = [\"chat\"]"
            );
            let by_token = (backend.input_price.is_some(), backend.output_price.is_some());
            ensure!(
                by_token.0 == by_token.1,
                "backends.{name}: give both input_price and output_price"
            );
            let PriceFactors { fast, priority, flex } = backend.price_factors;
            let cache_price = backend
                .cache_read_price
                .or(backend.cache_write_price)
                .or(backend.hour_cache_write_price);
            for (what, is_given) in [
                ("a cache price", cache_price.is_some()),
                ("search_price", backend.search_price.is_some()),
                ("long_context", backend.long_context.is_some()),
                ("price_factors", fast.or(priority).or(flex).is_some()),
            ] {
                ensure!(
                    by_token.0 || !is_given,
                    "backends.{name}: {what} needs input_price and output_price too"
                );
            }
            ensure!(
                !by_token.0 || backend.call_price.is_none(),
                "backends.{name}: give prices by the token or by the call, not both"
            );
            ensure!(
                counts_tokens || !by_token.0,
                "backends.{name}: a plain tool reports no tokens; use call_price"
            );
            ensure!(
                !of_models || !self.limits_money() || by_token.0 || backend.call_price.is_some(),
                "backends.{name}: max_money needs a price here; set input_price and output_price, to 0 if it is free"
            );
            ensure!(
                !of_models || backend.dialect.as_ref().is_none_or(|dialect| dialect.is_model()),
                "backends.{name}.dialect: {key} needs a model's dialect, such as \"openai\" or \"compatible\""
            );
        }
        Ok(())
    }

    pub(crate) fn webhooks(&self) -> anyhow::Result<Vec<Webhook>> {
        let webhooks = self.alerts.iter().enumerate().map(|(index, alert)| {
            let (url, secret) =
                (&alert.url_env.value, alert.secret_env.as_ref().map(|it| &*it.value));
            let webhook = match (alert.format, secret) {
                (Some(AlertFormat::Feishu), _) | (None, Some(_)) => Webhook::feishu(url, secret),
                (_, Some(_)) => bail!(
                    "alerts[{index}].secret_env: only Feishu signs its posts; remove this line"
                ),
                (Some(AlertFormat::Json), _) => Webhook::json(url),
                (Some(AlertFormat::Slack), _) => Webhook::slack(url),
                (Some(AlertFormat::Wecom), _) => Webhook::wecom(url),
                (None, None) => Webhook::new(url),
            };
            webhook.with_context(|| format!("alerts[{index}].url_env"))
        });
        webhooks.collect()
    }
}
