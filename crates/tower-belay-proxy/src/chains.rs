//! Turns the configuration's routes and tools into protected clients.

use std::collections::HashMap;

use tower::Layer;
use tower_belay::budget::Budgeted;
use tower_belay::{BudgetLayer, Effect, Events, Hedge, Kind, Quality};
use tower_belay_fleet::Fleet;
use tower_belay_http::{Client, ClientLayer, Dialect, DoubtLayer, Endpoint, Hold, Upstream};

use crate::config::{self, Config, Stream};
use crate::lasting::Lasting;
use crate::transport::Transport;
use crate::{access_log, backends};

pub(crate) type Chain = Budgeted<Client>;

/// What a 200 can amount to. Falling back on one of these needs it to count as a failure.
const FLAWS: [Kind; 4] = [Kind::ContentFilter, Kind::Refusal, Kind::Empty, Kind::Truncated];

/// Every upstream of one configuration, so that the next can go on from them.
#[derive(Default)]
pub(crate) struct Upstreams(HashMap<Identity, Built>);

/// While these stay the same, a backend keeps its breaker.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    /// Each tool has breakers of its own, and all routes share theirs.
    tool: Option<String>,
    name: String,
    url: http::Uri,
    key: Option<String>,
}

struct Built {
    upstream: Upstream,
    endpoint: Endpoint,
    has_rate: bool,
}

impl Upstreams {
    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.0.values().map(|it| &it.endpoint)
    }

    pub(crate) fn share(&self, fleet: &Fleet) {
        fleet.stop_sharing();
        for Built { upstream, has_rate, .. } in self.0.values() {
            fleet.share(&upstream.breaker());
            upstream.admission().iter().filter(|_| *has_rate).for_each(|it| fleet.share_rates(it));
        }
    }
}

pub(crate) struct Chains<'a> {
    pub(crate) config: &'a Config,
    pub(crate) lasting: &'a Lasting,
    pub(crate) earlier: Option<&'a Upstreams>,
    pub(crate) built: Upstreams,
}

impl Chains<'_> {
    pub(crate) fn route(&mut self, name: &str, route: &config::Route) -> anyhow::Result<Chain> {
        let hold = if route.stream == Stream::Whole { Hold::Whole } else { Hold::Live };
        let (config, events) = (self.config, self.events(name));
        let last = route.backends.last().map(|name| config.members(name)).unwrap_or_default();
        let layer = chain(
            config,
            &self.lasting.transport,
            &route.backends,
            route.hedge_after,
            |backend| {
                let learns = serves_one_model(config, backend);
                let upstreams = self.upstreams(None, backend, &events, |it| {
                    if learns { it.learn_limits() } else { it }
                })?;
                // With nobody left to ask, a flawed answer is better than none.
                let rejects = |kind: &Kind| route.also_on.contains(kind) && !last.contains(backend);
                let rejected = FLAWS.into_iter().filter(rejects).collect::<tower_belay::Kinds>();
                Ok(upstreams
                    .into_iter()
                    .map(|it| it.inspect(|it| it.hold(hold).reject(rejected)))
                    .collect())
            },
        )?;
        let layer = layer.fallback(|chain| {
            let chain = route.also_on.iter().fold(chain, |it, kind| it.also_on(*kind));
            route.never_on.iter().fold(chain, |it, kind| it.never_on(*kind))
        });
        let layer = if route.stream == Stream::Resume { layer.resume() } else { layer };
        let layer =
            route.resume_prompt.iter().fold(layer, |it, prompt| it.resume_prompt(&**prompt));
        Ok(self.finish(layer, events))
    }

    pub(crate) fn tool(
        &mut self,
        name: &str,
        tool: &config::Tool,
    ) -> anyhow::Result<(Chain, DoubtLayer)> {
        let events = self.events(name);
        let effect = tool.effect.map(|it| match it {
            config::Effect::Repeatable => Effect::Repeatable,
            config::Effect::Once => Effect::Once,
        });
        let layer = chain(
            self.config,
            &self.lasting.transport,
            &tool.backends,
            tool.hedge_after,
            |backend| {
                self.upstreams(Some(name), backend, &events, |upstream| {
                    effect.clone().into_iter().fold(upstream, Upstream::effect)
                })
            },
        )?;
        let doubts = self
            .lasting
            .doubts
            .lock()
            .expect("no holder panics")
            .entry(name.into())
            .or_insert_with(|| DoubtLayer::new().kept_in(self.lasting.records.clone(), name))
            .clone();
        Ok((self.finish(layer, events), effect.into_iter().fold(doubts, DoubtLayer::effect)))
    }

    fn events(&self, name: &str) -> Events {
        let events = self.lasting.monitor.events(name);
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
            let identity = Identity {
                tool: tool.map(Into::into),
                name: member.clone(),
                url: backend.url.whole.clone(),
                key: key.map(|key| key.value.clone()),
            };
            if let Some(built) = self.built.0.get(&identity) {
                upstreams.push(built.upstream.clone());
                continue;
            }
            if tool.is_none() {
                self.lasting
                    .monitor
                    .name_model(member, backend.model.as_deref().unwrap_or("as asked"));
            }
            let usual = if tool.is_some() { Dialect::http() } else { Dialect::compatible() };
            let endpoint = backends::endpoint(self.config, name, *key)?;
            let upstream =
                backends::upstream(self.config, name, (member, endpoint.clone()), usual)?;
            let upstream =
                adjust(upstream.stored_ids(&self.lasting.stored_ids).events(events.clone()));
            let earlier = self.earlier.and_then(|it| it.0.get(&identity));
            let upstream =
                earlier.into_iter().fold(upstream, |it, earlier| it.continuing(&earlier.upstream));
            let has_rate = backend.requests_per_minute.or(backend.tokens_per_minute).is_some();
            upstreams.push(upstream.clone());
            self.built.0.insert(identity, Built { upstream, endpoint, has_rate });
        }
        Ok(upstreams)
    }

    fn finish(&self, layer: ClientLayer, events: Events) -> Chain {
        let layer = layer.events(events.clone());
        BudgetLayer::new()
            .only_sent()
            .events(events)
            .layer(layer.layer(self.lasting.transport.clone()))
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
    let mut links = names.iter().enumerate().map(|(position, name)| {
        let members = config.members(name);
        let upstreams =
            members.iter().map(&mut upstreams_of).collect::<anyhow::Result<Vec<_>>>()?;
        let upstream = match <[_; 1]>::try_from(upstreams.concat()) {
            Ok([upstream]) => upstream,
            Err(several) => Upstream::pool(&**name, several)?,
        };
        let usual = if position == 0 { Quality::Full } else { Quality::Degraded };
        anyhow::Ok(upstream.quality(config.backends[&members[0]].quality.unwrap_or(usual)))
    });
    let primary =
        ClientLayer::new(links.next().expect("a chain has been checked not to be empty")?);
    let layer = links
        .try_fold(primary, |layer, backup| anyhow::Ok(layer.then(backup?, transport.clone())))?;
    Ok(layer.fallback(|chain| hedge.into_iter().fold(chain, |it, delay| it.hedge(delay))))
}
