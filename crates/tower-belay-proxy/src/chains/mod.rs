//! Turns the configuration's routes and tools into protected clients.

mod built;
mod mcp;

use http::{Request, Response};
use tower::{Layer, ServiceExt};
use tower_belay::budget::Budgeted;
use tower_belay::{BudgetLayer, Effect, Events, Failure, Hedge, Kinds};
use tower_belay_http::mcp::Mcp;
use tower_belay_http::{
    Body, Client, ClientLayer, Dialect, DoubtLayer, Doubts, Hold, Replay, Upstream,
};

pub(crate) use self::built::Upstreams;
use self::built::{Built, Identity};
pub(crate) use self::mcp::configure;
use crate::config::{self, Config, Stream};
use crate::cutoff::Cutoff;
use crate::output::lock;
use crate::reload_state::ReloadState;
use crate::transport::Transport;
use crate::{access_log, backends};

/// A tool's 4xx is its answer, and may list much that is wrong.
const LONGEST_TOOL_ERROR: usize = 1 << 20;

/// What a route's or a tool's requests go to.
#[derive(Clone)]
pub(crate) enum Chain {
    Http(Doubts<Budgeted<Client>>),
    Mcp(Mcp),
}

impl Chain {
    pub(crate) fn has_stored(&self, id: &str) -> bool {
        matches!(self, Self::Http(client) if client.get_ref().get_ref().has_stored(id))
    }

    pub(crate) async fn send(
        self,
        request: Request<Replay>,
        cutoff: Cutoff,
    ) -> Result<Response<Body>, Failure> {
        match self {
            Self::Http(client) => cutoff.watch(client.oneshot(request)).await,
            // It ends its own requests at a shutdown, in words that a model can read.
            Self::Mcp(server) => server.oneshot(request).await,
        }
    }
}

pub(crate) struct Chains<'a> {
    pub(crate) config: &'a Config,
    pub(crate) state: &'a ReloadState,
    pub(crate) earlier: Option<&'a Upstreams>,
    pub(crate) built: Upstreams,
}

impl Chains<'_> {
    pub(crate) fn route(&mut self, name: &str, route: &config::Route) -> anyhow::Result<Chain> {
        let hold = if route.stream == Stream::Whole { Hold::Whole } else { Hold::Live };
        let (config, events) = (self.config, self.events(name));
        let layer =
            chain(config, &self.state.transport, &route.backends, route.hedge_after, |backend| {
                let learns = serves_one_model(config, backend);
                let upstreams = self.upstreams(None, backend, &events, |it| {
                    if learns { it.learn_limits() } else { it }
                })?;
                Ok(upstreams.into_iter().map(|it| it.inspect(|it| it.hold(hold))).collect())
            })?;
        let [also_on, never_on] =
            [&route.also_on, &route.never_on].map(|it| Kinds::from_iter(it.clone()));
        let layer = layer.also_on(also_on).fallback(|chain| chain.never_on(never_on));
        let layer = if route.stream == Stream::Resume { layer.resume() } else { layer };
        let layer =
            route.resume_prompt.iter().fold(layer, |it, prompt| it.resume_prompt(&**prompt));
        let layer = route.max_repeats.into_iter().try_fold(layer, ClientLayer::max_repeats)?;
        let (layer, name) = (self.rescuing(layer, name, route, never_on), format!("route {name}"));
        Ok(self.finish(&name, layer, &self.doubts(&name, DoubtLayer::for_models), events))
    }

    fn rescuing(
        &self,
        layer: ClientLayer,
        name: &str,
        route: &config::Route,
        never_on: Kinds,
    ) -> ClientLayer {
        let (unstick, last_resort) =
            lock(&self.state.conversations).entry(name.into()).or_default().clone();
        let layer = if route.repair { layer.repair() } else { layer };
        let layer = if route.unstick { layer.unstick(unstick) } else { layer };
        if route.last_good.is_none() && route.default_answer.is_none() {
            return layer;
        }
        let last_resort = route.last_good.iter().fold(last_resort, |it, age| it.last_good(age.0));
        let last_resort =
            route.default_answer.iter().fold(last_resort, |it, text| it.default_answer(&**text));
        layer.last_resort(last_resort.never_on(never_on))
    }

    pub(crate) fn tool(&mut self, name: &str, tool: &config::Tool) -> anyhow::Result<Chain> {
        if self.config.is_mcp(tool) {
            return self.mcp(name, tool).map(Chain::Mcp);
        }
        let events = self.events(name);
        let effect = tool.effect.map(Effect::from);
        let layer = chain(
            self.config,
            &self.state.transport,
            &tool.backends,
            tool.hedge_after,
            |backend| {
                self.upstreams(Some(name), backend, &events, |upstream| {
                    let upstream = upstream.inspect(|it| it.max_error_body(LONGEST_TOOL_ERROR));
                    effect.clone().into_iter().fold(upstream, Upstream::effect)
                })
            },
        )?;
        let doubts =
            effect.into_iter().fold(self.doubts(name, DoubtLayer::new), DoubtLayer::effect);
        Ok(self.finish(name, layer, &doubts, events))
    }

    fn doubts(&self, name: &str, new: fn() -> DoubtLayer) -> DoubtLayer {
        let kept = || new().kept_in(self.state.records.clone(), name);
        lock(&self.state.doubts).entry(name.into()).or_insert_with(kept).clone()
    }

    fn events(&self, name: &str) -> Events {
        let events = self.state.monitor.events(name);
        if self.config.access_log { events.listen(access_log::note) } else { events }
    }

    /// One for each of the backend's keys.
    fn upstreams(
        &mut self,
        tool: Option<&str>,
        name: &str,
        events: &Events,
        adjust: impl Fn(Upstream) -> Upstream,
    ) -> anyhow::Result<Vec<Upstream>> {
        let (backend, mut upstreams) = (&self.config.backends[name], Vec::new());
        for (member, key) in &backend.keys(name) {
            let identity = Identity::new(tool, member, backend, *key);
            if let Some(built) = self.built.upstreams.get(&identity) {
                upstreams.push(built.layers.clone());
                continue;
            }
            if tool.is_none() {
                self.state
                    .monitor
                    .name_model(member, backend.model.as_deref().unwrap_or("as asked"));
            }
            let usual = if tool.is_some() { Dialect::http() } else { Dialect::compatible() };
            let endpoint = backends::endpoint(self.config, name, *key)?;
            let upstream =
                backends::upstream(self.config, name, (member, endpoint.clone()), usual)?;
            let upstream =
                adjust(upstream.stored_ids(&self.state.stored_ids).events(events.clone()));
            let earlier = self.earlier.and_then(|it| it.upstreams.get(&identity));
            let upstream =
                earlier.into_iter().fold(upstream, |it, earlier| it.continuing(&earlier.layers));
            upstreams.push(upstream.clone());
            self.built.upstreams.insert(identity, Built::new(upstream, endpoint, backend));
        }
        Ok(upstreams)
    }

    fn finish(&self, name: &str, layer: ClientLayer, doubts: &DoubtLayer, events: Events) -> Chain {
        let client =
            layer.keys_under(name).events(events.clone()).layer(self.state.transport.clone());
        Chain::Http(doubts.layer(BudgetLayer::new().only_sent().events(events).layer(client)))
    }
}

/// Providers keep a limit for each model, and a route with no `*` stands for one.
fn serves_one_model(config: &Config, backend: &String) -> bool {
    let routes = config
        .routes
        .iter()
        .filter(|(_, it)| it.backends.iter().any(|it| config.members(it).contains(backend)));
    matches!(Vec::from_iter(routes)[..], [(name, _)] if !name.contains('*'))
}

fn chain(
    config: &Config,
    transport: &Transport,
    names: &[String],
    hedge: Option<Hedge>,
    mut upstreams_of: impl FnMut(&String) -> anyhow::Result<Vec<Upstream>>,
) -> anyhow::Result<ClientLayer> {
    let mut links = names.iter().map(|name| {
        let members = config.members(name);
        let upstreams =
            members.iter().map(&mut upstreams_of).collect::<anyhow::Result<Vec<_>>>()?;
        let upstream = match <[_; 1]>::try_from(upstreams.concat()) {
            Ok([upstream]) => upstream,
            Err(several) => Upstream::pool(&**name, several)?,
        };
        anyhow::Ok(
            config.backends[&members[0]].quality.into_iter().fold(upstream, Upstream::quality),
        )
    });
    let primary =
        ClientLayer::new(links.next().expect("a chain has been checked not to be empty")?);
    let layer = links
        .try_fold(primary, |layer, backup| anyhow::Ok(layer.then(backup?, transport.clone())))?;
    Ok(layer.fallback(|chain| hedge.into_iter().fold(chain, |it, delay| it.hedge(delay))))
}
