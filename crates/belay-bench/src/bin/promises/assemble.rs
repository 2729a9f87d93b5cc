//! Builds a program's services from the library's public layers, with the probes between them.

use tower::{BoxError, Layer as _, Service, ServiceBuilder, ServiceExt};
use tower_belay::breaker::BreakerPolicyBuilder;
use tower_belay::spend::OutputLimit;
use tower_belay::{
    AdmissionLayer, AdmissionPolicy, BalanceLayer, BreakerLayer, BreakerPolicy, BudgetLayer,
    Classifier, ClassifyLayer, Effect, EffectOf, FallbackLayer, Hedge, Kind, Meter, Outcome,
    RepairLayer, RetryLayer, RetryPolicy, SpendLayer, Stack, TimeoutLayer, Usage,
};

use crate::backend::{Backend, Call, LONGEST_OUTPUT, MOST_TOKENS};
use crate::checks::{self, Repeater};
use crate::foreign;
use crate::own_layer::SecondChanceLayer;
use crate::program::{
    self, AdmissionSettings, BreakerSettings, Chain, Class, Fault, Faults, Layer, Node, Pace,
    StackSettings,
};
use crate::world::{Boxed, Request, Response, World, millis};

const STANDARD_BREAKER: BreakerSettings =
    BreakerSettings { adaptive: true, is_model: false, failures_in_a_row: 5 };
/// A call that is throttled while its backend serves others gets this many times its attempts.
const WHEN_CROWDED: u32 = 3;
/// Where attempts are not set, time bounds them: two minutes of probes, or of throttles.
const WHILE_WAITING: u32 = 60;
const RIVALS: u32 = 2;
const ROUNDS: u32 = 3;
/// A backend that gave way is asked again when its wait ends, while a retry inside it has attempts left.
const TURNS: u32 = 12;

#[derive(Clone, Copy)]
pub(crate) struct Assembler<'a> {
    pub(crate) world: &'a World,
    pub(crate) seed: u64,
    pub(crate) class: Class,
    /// Builds each standard stack from its layers.
    pub(crate) by_hand: bool,
}

impl Assembler<'_> {
    pub(crate) fn node(self, node: &Node) -> Boxed {
        let (world, class) = (self.world.clone(), self.class);
        let backend = |faults: &Faults, pace, steps| {
            Backend { world, class, faults: faults.clone(), pace, steps }.into_service()
        };
        match node {
            Node::Backend(faults) => backend(faults, Pace::InTurn, Vec::new()),
            Node::Healthy => {
                let faults = Faults { latency: 0, streams: false, script: vec![Fault::None] };
                backend(&faults, Pace::InTurn, Vec::new())
            }
            Node::Handler(faults, pace, steps) => {
                backend(faults, *pace, steps.iter().map(|it| self.step(it)).collect())
            }
            Node::Layer(layer, inner) => self.layer(*layer, self.node(inner), node),
            Node::Fallback(chain, backends) => {
                self.witness(self.fallback(*chain, self.branches(backends, TURNS)), node)
            }
            Node::Balance { affinity, members } => {
                let members = self.branches(members, TURNS).into_iter().map(|it| (self.name(), it));
                self.witness(boxed(self.balance(*affinity).layer(members)), node)
            }
            Node::Pool(settings, members) => {
                let stack = self.stack(*settings);
                let members = self.branches(members, most_sends(*settings) * 3);
                let members = members.into_iter().map(|it| self.member(&stack, *settings, it));
                let members: Vec<_> = members.collect();
                self.witness(
                    boxed(stack.pool(self.name(), self.balance(false)).layer(members)),
                    node,
                )
            }
        }
    }

    fn step(self, step: &program::Step) -> Call {
        let program::Step { service: program::Service { class, root }, run, ignores_failure } =
            step;
        let service = Self { class: *class, ..self }.node(root);
        Call { service, class: *class, run: *run, ignores_failure: *ignores_failure }
    }

    fn layer(self, layer: Layer, inner: Boxed, node: &Node) -> Boxed {
        let (world, events) = (self.world, self.world.events());
        match layer {
            Layer::Classify => boxed(ClassifyLayer::new(classifier()).layer(inner)),
            Layer::Timeout(limit) => boxed(TimeoutLayer::new(millis(limit)).layer(inner)),
            Layer::Spend => {
                boxed(SpendLayer::new(meter()).events(events).layer(checks::metered(inner)))
            }
            Layer::Breaker(settings) => boxed(
                BreakerLayer::new(self.name())
                    .policy(breaker(settings))
                    .events(events)
                    .layer(inner),
            ),
            Layer::Admission(settings) => {
                let layer = AdmissionLayer::new(self.name(), admission(settings)).events(events);
                world.state().gates.push(layer.handle());
                boxed(layer.layer(checks::concurrency(inner, settings.max_concurrent, world)))
            }
            Layer::Budget => {
                boxed(BudgetLayer::new().events(events).layer(checks::counted(inner, world)))
            }
            Layer::Retry { attempts } => {
                let inner = checks::bound(inner, 0, attempts * WHEN_CROWDED + RIVALS, true, world);
                let layer = RetryLayer::new(self.effect()).policy(self.retry(Some(attempts)));
                self.witness(boxed(layer.events(events).layer(inner)), node)
            }
            Layer::Repair => {
                let inner = checks::bound(inner, 0, ROUNDS, false, world);
                self.witness(boxed(repair().events(events).layer(inner)), node)
            }
            Layer::Stack(settings) => {
                let inner = checks::bound(inner, 0, most_sends(settings), false, world);
                let stack = match self.by_hand {
                    true => self.stack_by_hand(settings, inner),
                    false => {
                        let (stack, inner) = self.member(&self.stack(settings), settings, inner);
                        boxed(stack.layer(inner))
                    }
                };
                self.witness(stack, node)
            }
            Layer::SecondChance => {
                let layer = SecondChanceLayer::new(self.effect(), events);
                world.state().second_chances.push(layer.clone());
                self.witness(boxed(layer.layer(checks::bound(inner, 0, 2, true, world))), node)
            }
            Layer::Foreign(layer) => foreign::wrap(layer, inner, world),
        }
    }

    fn fallback(self, chain: Chain, backends: Vec<Boxed>) -> Boxed {
        let backend = || {
            let named = tower_belay::Backend::new(self.name());
            chain.time_limit.into_iter().fold(named, |it, limit| it.time_limit(millis(limit)))
        };
        let mut backends = backends.into_iter();
        let primary = backends.next().expect("a chain has a primary");
        let mut layer = FallbackLayer::new(self.effect(), backend()).events(self.world.events());
        layer = backends.fold(layer, |layer, backup| layer.then(backend(), backup));
        if let Some(delay) = chain.hedge_after {
            layer = layer.hedge(Hedge::After(millis(delay)));
        }
        if chain.has_default {
            layer = layer.or_default(|_, _| Response { is_default: true, ..Response::default() });
        }
        boxed(layer.layer(primary).map_response(|outcome: Outcome<_>| outcome.value))
    }

    fn balance(self, affinity: bool) -> BalanceLayer<Request> {
        let layer = BalanceLayer::new(self.effect()).events(self.world.events());
        layer.affinity(move |request: &Request| affinity.then_some(request.effect))
    }

    fn stack(self, settings: StackSettings) -> Stack<Request, Response> {
        let mut stack = Stack::new(self.effect())
            .retry(self.retry(settings.sets_attempts.then_some(3)))
            .classify(classifier());
        stack = settings.timeout.map(millis).into_iter().fold(stack, Stack::timeout);
        stack = settings.breaker.map(breaker).into_iter().fold(stack, Stack::breaker);
        stack = settings.admission.map(admission).into_iter().fold(stack, Stack::admission);
        stack = settings.metered.then(meter).into_iter().fold(stack, Stack::meter);
        stack = settings.repairs.then(repair).into_iter().fold(stack, Stack::repair);
        stack.events(self.world.events())
    }

    /// What [`stack`](Self::stack) makes, from public layers alone.
    fn stack_by_hand(self, settings: StackSettings, inner: Boxed) -> Boxed {
        let name = self.name();
        let events = self.world.events().backend(&*name);
        let limit = millis(settings.timeout.unwrap_or(30_000));
        let timeout = TimeoutLayer::new(limit);
        let numbers = settings.breaker.unwrap_or(STANDARD_BREAKER);
        let policy = breaker_builder(numbers);
        let policy =
            if numbers.adaptive { policy } else { policy.probe_timeout(limit.max(millis(30_000))) };
        let policy = policy.build().expect(VALID);
        let breaker = BreakerLayer::new(&*name).policy(policy).events(events.clone());
        let meter = settings.metered.then(meter);
        let admission = settings.admission.map(|limits| {
            let layer = AdmissionLayer::new(&*name, admission(limits)).breaker(breaker.handle());
            self.world.state().gates.push(layer.handle());
            meter.clone().into_iter().fold(layer, AdmissionLayer::meter).events(events.clone())
        });
        let retry = RetryLayer::new(self.effect())
            .policy(self.retry(settings.sets_attempts.then_some(3)))
            .events(events.clone());
        let stack = ServiceBuilder::new()
            .option_layer(
                settings.repairs.then(|| repair().effect(self.effect()).events(events.clone())),
            )
            .layer(retry.leave_timeouts_to_backup().report_calls())
            .option_layer(admission)
            .layer(breaker)
            .option_layer(meter.clone().map(|meter| SpendLayer::new(meter).events(events)))
            .layer(if settings.timeout.is_some() { timeout } else { timeout.pause_for_inner() })
            .layer(meter.iter().fold(ClassifyLayer::new(classifier()), ClassifyLayer::meter));
        boxed(stack.service(self.inside_stack(settings, inner)))
    }

    fn member(
        self,
        stack: &Stack<Request, Response>,
        settings: StackSettings,
        inner: Boxed,
    ) -> (tower_belay::stack::StackLayer<Request, Response>, Boxed) {
        let layer = stack.named(self.name());
        self.world.state().gates.extend(layer.admission());
        (layer, self.inside_stack(settings, inner))
    }

    fn inside_stack(self, settings: StackSettings, mut inner: Boxed) -> Boxed {
        if let Some(limits) = settings.admission {
            inner = checks::concurrency(inner, limits.max_concurrent, self.world);
        }
        if settings.metered { checks::metered(inner) } else { inner }
    }

    fn branches(self, nodes: &[Node], most: u32) -> Vec<Boxed> {
        let bound = |(branch, node)| {
            let most = if is_bounded_by_time(node) { most.max(WHILE_WAITING) } else { most };
            checks::bound(self.node(node), branch, most, false, self.world)
        };
        nodes.iter().enumerate().map(bound).collect()
    }

    fn witness(self, service: Boxed, node: &Node) -> Boxed {
        let layer = Repeater {
            class: self.class,
            declares: !matches!(node, Node::Layer(Layer::Repair, _)),
            is_balance: matches!(node, Node::Balance { .. }),
            has_healthy_backend: matches!(
                node,
                Node::Fallback(_, branches) | Node::Balance { members: branches, .. }
                    if matches!(branches.last(), Some(Node::Healthy))
            ),
            is_harmless: self.class == Class::Repeatable && calls_nothing_with_an_effect(node),
        };
        checks::witness(service, layer, self.world)
    }

    fn effect(self) -> EffectOf<Request> {
        match self.class {
            Class::Repeatable => Effect::Repeatable.into(),
            Class::Once => Effect::Once.into(),
            Class::Keyed | Class::RandomlyKeyed => {
                (|request: &Request| Effect::keyed(request.key.to_string())).into()
            }
        }
    }

    fn retry(self, attempts: Option<u32>) -> RetryPolicy {
        let policy =
            attempts.into_iter().fold(RetryPolicy::builder(), |it, most| it.attempts(most));
        policy.seed(self.seed).build().expect(VALID)
    }

    fn name(self) -> String {
        format!("#{}", self.world.new_id())
    }
}

const VALID: &str = "the settings are valid";

fn most_sends(settings: StackSettings) -> u32 {
    (RIVALS + if settings.sets_attempts { 3 * WHEN_CROWDED } else { WHILE_WAITING }) * ROUNDS
}

/// Such a stack may give way after each of its attempts, and so have a turn for each.
fn is_bounded_by_time(node: &Node) -> bool {
    match node {
        Node::Layer(Layer::Stack(settings), _) | Node::Pool(settings, _) => !settings.sets_attempts,
        Node::Layer(_, inner) => is_bounded_by_time(inner),
        _ => false,
    }
}

fn calls_nothing_with_an_effect(node: &Node) -> bool {
    match node {
        Node::Backend(_) | Node::Healthy => true,
        Node::Handler(_, _, steps) => steps
            .iter()
            .map(|step| &step.service)
            .all(|it| it.class == Class::Repeatable && calls_nothing_with_an_effect(&it.root)),
        Node::Layer(_, inner) => calls_nothing_with_an_effect(inner),
        Node::Fallback(_, nodes) | Node::Balance { members: nodes, .. } | Node::Pool(_, nodes) => {
            nodes.iter().all(calls_nothing_with_an_effect)
        }
    }
}

fn boxed<S>(service: S) -> Boxed
where
    S: Service<Request, Response = Response, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    Boxed::new(service.map_err(Into::into))
}

fn classifier() -> Classifier<Response> {
    Classifier::new().response(|it: &Response| it.is_malformed.then_some(Kind::Malformed))
}

fn meter() -> Meter<Request, Response> {
    let usage = |it: &Response| it.stream.is_none().then_some(Usage::new(it.tokens, it.output));
    let estimate =
        |it: &Request| Usage::new(MOST_TOKENS, it.max_output.map_or(0, |_| LONGEST_OUTPUT));
    Meter::tokens(estimate, usage).limit_output(
        |request| request.max_output.map(OutputLimit::new),
        |request, tokens| request.max_output = Some(Some(tokens)),
    )
}

fn repair() -> RepairLayer<Request> {
    RepairLayer::new(|request: &Request, _| Some(request.clone()))
}

fn breaker(settings: BreakerSettings) -> BreakerPolicy {
    breaker_builder(settings).build().expect(VALID)
}

fn breaker_builder(settings: BreakerSettings) -> BreakerPolicyBuilder {
    let policy = BreakerPolicy::builder().failures_in_a_row(settings.failures_in_a_row);
    let policy = if settings.is_model { policy.model() } else { policy };
    if settings.adaptive { policy.adaptive() } else { policy }
}

fn admission(settings: AdmissionSettings) -> AdmissionPolicy {
    let policy = AdmissionPolicy::builder().max_concurrent(settings.max_concurrent);
    let rate = settings.requests_per_minute.into_iter();
    rate.fold(policy, |policy, rate| policy.requests_per_minute(rate)).build().expect(VALID)
}
