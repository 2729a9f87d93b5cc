//! Everything that the monitor knows, in bounded memory. It is told the time.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;
use tower_belay::event::{Event, What};
use tower_belay::{Budget, Limit, Stop};

use crate::Cause;
use crate::digest::{Digest, Line};
use crate::doubts::Doubts;
use crate::health::{FallbackUse, Health, clip};
use crate::incidents::{Incidents, Symptom, Topic};
use crate::meters::{Handles, Meters, ModelHandles};
use crate::traffic::Traffic;

/// Names past these share the name `other`. Nothing is evicted, so nothing is forgotten.
const MOST_NAMES: usize = 200;
const MOST_BACKENDS_OF_A_TOOL: usize = 20;
/// One run that met its own limit is not an incident for ever.
const REFUSAL_LAPSES: Duration = Duration::from_mins(10);
const LONGEST_NAME: usize = 100;

pub(crate) const SPENDABLE: [Limit; 3] = [Limit::Calls, Limit::Tokens, Limit::Money];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Thresholds {
    pub(crate) fallback_share: f64,
    pub(crate) fallback_for: Duration,
    pub(crate) budget_share: f64,
}

pub(crate) struct Board {
    pub(crate) tools: BTreeMap<String, Tool>,
    pub(crate) budgets: BTreeMap<String, Budget>,
    pub(crate) dependencies: BTreeMap<String, Box<dyn Fn() -> Option<String> + Send>>,
    /// By backend.
    pub(crate) models: BTreeMap<String, ModelHandles>,
    pub(crate) money_unit: u64,
    pub(crate) doubts: Doubts,
    pub(crate) incidents: Incidents,
    pub(crate) thresholds: Thresholds,
    pub(crate) meters: Meters,
}

pub(crate) struct Tool {
    pub(crate) backends: BTreeMap<String, (Health, Handles)>,
    pub(crate) traffic: Traffic,
    pub(crate) digest: Digest,
    fallback_use: FallbackUse,
    /// The backend that last answered as the primary.
    primary: String,
    /// The latest call that was answered: when, and by whom.
    answered: Option<(Instant, String)>,
    /// The latest refusal by a spent budget, until a call is answered.
    refused: Option<(Instant, String, Option<Limit>)>,
    handles: Handles,
}

/// The entry that `name` is filed under, made if it is new.
fn file<'a, V>(
    map: &'a mut BTreeMap<String, V>,
    name: &'a str,
    most: usize,
    create: impl FnOnce(&str) -> V,
) -> (&'a str, &'a mut V) {
    let name = &name[..name.floor_char_boundary(LONGEST_NAME)];
    let name = if map.len() < most || map.contains_key(name) { name } else { "other" };
    if !map.contains_key(name) {
        map.insert(name.into(), create(name));
    }
    (name, map.get_mut(name).expect("it was just made"))
}

impl Board {
    /// Gives the line to log, if this is the first failure of its kind.
    pub(crate) fn observe(&mut self, event: &Event<'_>, now: Instant) -> Option<Line> {
        if event.what() == What::Rescued {
            self.note_stand_in(event, now);
        }
        event
            .backend()
            .and_then(|it| self.models.get(it))
            .into_iter()
            .for_each(|it| it.observe(event));
        let Self { tools, meters, thresholds, incidents, doubts, .. } = self;
        let (name, tool) =
            file(tools, event.tool().unwrap_or("unnamed"), MOST_NAMES, |name| Tool {
                backends: BTreeMap::new(),
                traffic: Traffic::new(now),
                digest: Digest::default(),
                fallback_use: FallbackUse::default(),
                primary: String::new(),
                answered: None,
                refused: None,
                handles: meters.for_tool(name),
            });
        let (what, backend) = (event.what(), event.backend().unwrap_or("unnamed"));
        match what {
            What::Answered | What::Rescued | What::Defaulted | What::Unanswered => {
                tool.call_ended(what, backend, thresholds.fallback_share, now);
                let known = what != What::Rescued
                    || backend == "cache"
                    || tool.backends.contains_key(backend);
                meters.observe(event, name, if known { backend } else { "other" }, &tool.handles);
            }
            What::BudgetRefused | What::RunEnded | What::Skipped | What::ToolError => {
                meters.observe(event, name, backend, &tool.handles)
            }
            What::Flawed | What::Repaired => meters.observe(event, name, backend, &tool.handles),
            What::InDoubt => {
                doubts.add(name, event, now);
                meters.observe(event, name, backend, &tool.handles);
            }
            What::StreamCut => {
                tool.traffic.count_as_failed(tool.primary == backend, now);
                meters.observe(event, name, backend, &tool.handles);
            }
            What::Resumed => {
                tool.traffic.take_back_failure();
                meters.observe(event, name, backend, &tool.handles);
            }
            // A hedge on a pool has the pool's name, which is no backend's.
            What::Hedged if !tool.backends.contains_key(backend) => {
                meters.observe(event, name, backend, &tool.handles)
            }
            What::FellBack | What::Retrying | What::GaveUp | What::Repairing => {}
            What::AttemptCancelled | What::Warning | What::Other => {}
            _ => {
                let create = |backend: &str| (Health::default(), meters.for_backend(name, backend));
                let (backend, (health, handles)) =
                    file(&mut tool.backends, backend, MOST_BACKENDS_OF_A_TOOL, create);
                health.observe(event, now);
                meters.observe(event, name, backend, handles);
                // Noted at once, so that trouble that is over by the next review is still told.
                if matches!(
                    what,
                    What::AttemptFailed
                        | What::Opened
                        | What::Reopened
                        | What::HalfOpened
                        | What::Closed
                        | What::Paused
                ) {
                    let topic = || Topic::Backend { tool: name.into(), backend: backend.into() };
                    symptom_of(health, None, now)
                        .into_iter()
                        .for_each(|it| incidents.note(topic(), it, now));
                }
            }
        }
        if event.is_first_try() {
            let period = tool.traffic.at(now);
            period.first_tries += 1;
            period.first_tries_failed += u64::from(what != What::AttemptSucceeded);
        }

        let failure = event.failure()?;
        let spent = failure.limit().is_some_and(|it| SPENDABLE.contains(&it))
            && failure.retry_after().is_none();
        if what == What::BudgetRefused && spent {
            tool.refused = Some((now, failure.to_string(), failure.limit()));
        }
        let is_lost_in_queue =
            what == What::HeldBack && failure.stop() != Some(Stop::BackupWaiting);
        (is_lost_in_queue
            || matches!(
                what,
                What::AttemptFailed | What::TurnedAway | What::BudgetRefused | What::Skipped
            ))
        .then(|| tool.digest.count(failure))?
    }

    /// A backend that several tools share is listed under one of them, whichever one's call was rescued.
    fn note_stand_in(&mut self, event: &Event<'_>, now: Instant) -> Option<()> {
        let (passed_over, tool) = (event.failure()?.backend()?, event.tool().unwrap_or("unnamed"));
        let listing = self
            .tools
            .iter_mut()
            .filter_map(|(name, it)| Some((name, it.backends.get_mut(passed_over)?)));
        let (_, (health, _)) = listing.max_by_key(|(name, _)| *name == tool)?;
        health.stand_in = Some((now, clip(event.backend()?, LONGEST_NAME)));
        Some(())
    }

    /// All that is wrong now.
    pub(crate) fn symptoms(&mut self, now: Instant) -> Vec<(Topic, Symptom)> {
        let mut symptoms: Vec<_> = self.doubts.symptoms(now).collect();
        let is_low = |budget: &Budget, what| {
            budget.limit(what).is_some_and(|it| {
                budget.spent(what) as f64 >= it as f64 * self.thresholds.budget_share
            })
        };
        for (name, tool) in &mut self.tools {
            tool.refused.take_if(|(when, ..)| now - *when > REFUSAL_LAPSES);
            if let Some((since, detail, what)) = tool.refused.clone() {
                // A watched budget has one incident, however many tools it refuses.
                let watched =
                    self.budgets.iter().find(|(_, it)| what.is_some_and(|what| is_low(it, what)));
                let topic =
                    Topic::Budget { name: watched.map_or(name, |it| it.0).clone(), reached: true };
                symptoms.push((topic, budget_symptom(true, since, detail)));
            }
            tool.symptoms(name, self.thresholds, now, &mut symptoms);
        }
        symptoms.extend(self.dependencies.iter().filter_map(|(name, trouble)| {
            let symptom = Symptom {
                cause: Cause::Unavailable,
                since: now,
                detail: trouble()?,
                answering: None,
            };
            Some((Topic::Dependency { name: name.clone() }, symptom))
        }));
        for (name, budget) in &self.budgets {
            let shares = SPENDABLE.into_iter().filter_map(|what| {
                let (spent, limit) = (budget.spent(what), budget.limit(what)?);
                let [used, most] = [spent, limit].map(|it| in_units(it, what, self.money_unit));
                Some((spent as f64 / limit.max(1) as f64, format!("{used} of {most} {what}")))
            });
            let Some((share, detail)) = shares.max_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
            for (reached, from) in [(false, self.thresholds.budget_share), (true, 1.0)] {
                let topic = Topic::Budget { name: name.clone(), reached };
                symptoms.extend(
                    (share >= from).then(|| (topic, budget_symptom(reached, now, detail.clone()))),
                );
            }
        }
        symptoms
    }
}

impl Tool {
    fn call_ended(&mut self, what: What, source: &str, threshold: f64, now: Instant) {
        let period = self.traffic.at(now);
        *match what {
            What::Answered => &mut period.primary,
            What::Rescued => &mut period.fallback,
            _ => &mut period.failed,
        } += 1;
        if what == What::Unanswered {
            return;
        }
        if what == What::Answered && self.primary != source {
            self.primary = source.into();
        }
        self.fallback_use.record(what != What::Answered, threshold, now);
        self.refused.take_if(|_| what != What::Defaulted);
        match &mut self.answered {
            Some((when, who)) if who == source => *when = now,
            answered => *answered = Some((now, clip(source, LONGEST_NAME))),
        }
    }

    fn symptoms(
        &mut self,
        name: &str,
        thresholds: Thresholds,
        now: Instant,
        found: &mut Vec<(Topic, Symptom)>,
    ) {
        let before = found.len();
        for (backend, (health, _)) in &mut self.backends {
            health.forget_idle_keys(now);
            let instead = self.answered.as_ref().filter(|(_, who)| who != backend);
            let topic = || Topic::Backend { tool: name.into(), backend: backend.clone() };
            found.extend(symptom_of(health, instead, now).map(|symptom| (topic(), symptom)));
        }
        // Those explain the fallbacks already.
        if found.len() > before || self.refused.is_some() {
            self.fallback_use = FallbackUse::default();
        }
        let lasting =
            |(since, latest): &(Instant, Instant)| *latest - *since >= thresholds.fallback_for;
        if let Some((since, _)) = self.fallback_use.above.filter(lasting) {
            let detail = format!("{:.0}% of the latest calls", self.fallback_use.share() * 100.0);
            let answering = self.answered.clone().map(|(_, who)| who);
            let symptom = Symptom { cause: Cause::FallbackUse, since, detail, answering };
            found.push((Topic::FallbackUse { tool: name.into() }, symptom));
        }
    }
}

fn symptom_of(
    health: &Health,
    answered: Option<&(Instant, String)>,
    now: Instant,
) -> Option<Symptom> {
    let cause = health
        .fatal_since
        .map(|_| Cause::Fatal)
        .or((!health.circuits.is_empty()).then_some(Cause::BreakerOpen))?;
    let since = health.failing_since.unwrap_or(now);
    let mut detail =
        health.last_error.clone().unwrap_or_else(|| "it was opened from outside".into());
    let keys: Vec<_> =
        health.circuits.keys().flatten().take(5).map(|key| clip(key, LONGEST_NAME)).collect();
    if !keys.is_empty() {
        detail += &format!(" (open for {}: {})", health.circuits.len(), keys.join(", "));
    }
    let recent = |when: &Instant| *when >= since || now - *when < Duration::from_secs(10);
    let answering = answered
        .into_iter()
        .chain(&health.stand_in)
        .find(|(when, _)| recent(when))
        .map(|(_, who)| who.clone());
    Some(Symptom { cause, since, detail, answering })
}

/// An amount as people read it.
pub(crate) fn in_units(amount: u64, what: Limit, money_unit: u64) -> f64 {
    let exact = amount as f64 / if what == Limit::Money { money_unit as f64 } else { 1.0 };
    // Cents are enough, unless they would hide a small amount.
    let decimals = if exact > 0.0 { (2.0 - exact.log10().floor()).clamp(2.0, 12.0) } else { 0.0 };
    let scale = 10f64.powf(decimals);
    (exact * scale).round() / scale
}

fn budget_symptom(reached: bool, since: Instant, detail: String) -> Symptom {
    let cause = if reached { Cause::BudgetReached } else { Cause::BudgetNear };
    Symptom { cause, since, detail, answering: None }
}
