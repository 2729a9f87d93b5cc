//! Turns a tool whose backends are MCP servers into a protected one.

use tower::Layer;
use tower_belay::Events;
use tower_belay_http::mcp::{Mcp, McpLayer, RemoteServer, Replica};

use super::Chains;
use super::built::{Built, Identity};
use crate::backends;
use crate::config::{Effect, Money, Tool};
use crate::output::lock;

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
        let layer = crate::mcp::configure(layer, tool)
            .max_message(config.limits.max_body_bytes().get())
            .kept_in(self.lasting.records.clone());
        let mut lasting = lock(&self.lasting.mcp);
        Ok(layer.clone().continuing(lasting.entry(name.into()).or_insert(layer)).layer(server))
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
                RemoteServer::new(endpoint.clone(), self.lasting.transport.clone()),
            ));
            self.built.replicas.insert(identity, Built::new(replica, endpoint, backend));
        }
        Ok(replicas)
    }
}
