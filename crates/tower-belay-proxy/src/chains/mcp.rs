//! Turns a tool whose backends are MCP servers into a protected one.

use tower::Layer;
use tower_belay::{Events, InvalidSetting};
use tower_belay_http::mcp::{Mcp, McpLayer, RemoteServer, Replica, Trust};

use super::Chains;
use super::built::{Built, Identity};
use crate::backends;
use crate::config::{Effect, Money, Tool};
use crate::output::lock;

/// What `belay mcp` and a tool of `belay serve` set alike.
pub(crate) fn configure(layer: McpLayer, tool: &Tool) -> Result<McpLayer, InvalidSetting> {
    let layer = layer.trust(match (tool.trusted, tool.effect) {
        (Some(false), _) | (_, Some(Effect::Once)) => Trust::None,
        (Some(true), _) => Trust::Idempotent,
        (None, _) => Trust::ReadOnly,
    });
    let layer = tool.hedge_after.into_iter().fold(layer, McpLayer::hedge);
    let layer = tool.max_time.iter().fold(layer, |it, most| it.max_time(most.0));
    let layer = tool.doubt_lasts.iter().fold(layer, |it, time| it.doubt_lasts(time.0));
    let layer = tool.max_repeats.iter().try_fold(layer, |it, most| it.max_repeats(most.get()))?;
    Ok(tool.tools.iter().fold(layer, |layer, (pattern, own)| {
        let layer =
            own.effect.into_iter().fold(layer, |it, effect| it.tool_effect(pattern, effect.into()));
        own.timeout.iter().fold(layer, |it, timeout| it.tool_timeout(pattern, timeout.0))
    }))
}

impl Chains<'_> {
    pub(super) fn mcp(&mut self, name: &str, tool: &Tool) -> anyhow::Result<Mcp> {
        if matches!(tool.effect, Some(Effect::Repeatable)) {
            tracing::warn!(
                "tools.{name}.effect is ignored, as it would repeat every write; name the \
                 tools that only read, as in [tools.{name}.tools.\"get_*\"]"
            );
        }
        let (config, events) = (self.config, self.events(name));
        let (mut servers, mut pooled) = (Vec::new(), None);
        for link in &tool.backends {
            for backend in config.members(link) {
                servers.extend(self.replicas(name, backend, &events)?);
            }
            pooled.get_or_insert(servers.len());
        }
        let (first, server) = servers.remove(0);
        let layer = McpLayer::new(first).pooled(pooled.unwrap_or(1)).events(name, events);
        let layer =
            servers.into_iter().fold(layer, |it, (replica, server)| it.then(replica, server));
        let layer = configure(layer, tool)?
            .max_message(config.limits.max_body_bytes().get())
            .kept_in(self.state.records.clone());
        let mut state = lock(&self.state.mcp);
        Ok(layer.clone().continuing(state.entry(name.into()).or_insert(layer)).layer(server))
    }

    /// One for each of the backend's keys.
    fn replicas(
        &mut self,
        tool: &str,
        name: &str,
        events: &Events,
    ) -> anyhow::Result<Vec<(Replica, RemoteServer)>> {
        let (backend, mut replicas) = (&self.config.backends[name], Vec::new());
        let settings = backend.settings(&self.config.defaults);
        for (member, key) in backend.keys(name) {
            let identity = Identity::new(Some(tool), &member, backend, key);
            let endpoint = backends::endpoint(self.config, name, key)?;
            let policies = backends::Policies::of(backend, &settings)?;
            let replica = Replica::new(member).timeout(backends::timeout(&settings, true));
            let replica =
                backend.call_price.iter().fold(replica, |it, Money(each)| it.call_price(*each));
            let replica = replica.stack(|stack| policies.apply(stack)).events(events.clone());
            let earlier = self.earlier.and_then(|it| it.replicas.get(&identity));
            let replica =
                earlier.into_iter().fold(replica, |it, earlier| it.continuing(&earlier.layers));
            replicas.push((
                replica.clone(),
                RemoteServer::new(endpoint.clone(), self.state.transport.clone()),
            ));
            self.built.replicas.insert(identity, Built::new(replica, endpoint, backend));
        }
        Ok(replicas)
    }
}
