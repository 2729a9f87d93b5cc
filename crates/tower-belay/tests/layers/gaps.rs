//! Other people's layers, in each gap between ours.

use std::collections::BTreeMap;

use tokio::time::sleep;
use tower::util::BoxCloneSyncService;
use tower::{Layer, service_fn};
use tower_belay::timeout::exempt;
use tower_belay::{
    Attempt, BreakerLayer, BudgetLayer, Classifier, ClassifyLayer, Effect, FallbackLayer, Limit,
    Meter, RepairLayer, RetryLayer, Run, Settlement, SpendLayer, Stack, TimeoutLayer, Usage,
};

use crate::*;

type Streams = BoxCloneSyncService<u32, Settlement, Failure>;

const OURS: usize = 8;
const FOREIGN: [fn(Streams) -> Streams; 3] = [awaiting, buffering, spawning];

fn awaiting(inner: Streams) -> Streams {
    Streams::new(service_fn(move |request| {
        let call = inner.clone().oneshot(request);
        async move {
            sleep(secs(1)).await;
            (call.await, sleep(secs(1)).await).0
        }
    }))
}

fn buffering(inner: Streams) -> Streams {
    Streams::new(tower::buffer::Buffer::new(inner, 1).map_err(Failure::from))
}

fn spawning(inner: Streams) -> Streams {
    Streams::new(service_fn(move |request| {
        let call = inner.clone().oneshot(request);
        async move { tokio::spawn(Run::carry(call)).await.unwrap() }
    }))
}

/// Fails its first attempt, and then streams after work that outlasts its timeout.
fn backend() -> Streams {
    Streams::new(service_fn(async |_| {
        assert_eq!(Attempt::current().idempotency_key(), Some("key"));
        if Attempt::current().number() == 1 {
            return Err(Kind::Overloaded.into());
        }
        exempt(sleep(secs(60))).await;
        Ok(Settlement::defer())
    }))
}

fn meter() -> Meter<u32, Settlement> {
    Meter::tokens(|_| Usage::new(100, 900), |_| None)
}

/// Each of our layers in turn, from the inside.
fn wrap(layer: usize, inner: Streams, events: Events) -> Streams {
    let effect = Effect::keyed("key");
    match layer {
        0 => Streams::new(ClassifyLayer::new(Classifier::new()).layer(inner)),
        1 => Streams::new(TimeoutLayer::new(secs(10)).layer(inner)),
        2 => Streams::new(SpendLayer::new(meter()).events(events).layer(inner)),
        3 => Streams::new(BreakerLayer::new("model").events(events).layer(inner)),
        4 => Streams::new(RetryLayer::new(effect).events(events).layer(inner)),
        5 => Streams::new(RepairLayer::new(|_, _| None).events(events).layer(inner)),
        6 => Streams::new(
            FallbackLayer::new(effect, "model")
                .events(events)
                .layer(inner)
                .map_response(|it| it.value),
        ),
        _ => Streams::new(BudgetLayer::new().events(events).layer(inner)),
    }
}

/// The tokens charged, the failures in a row, and how often each event came, for each attempt.
async fn observe(
    end: fn(Settlement),
    build: impl FnOnce(Events) -> Streams,
) -> (u64, u64, BTreeMap<(What, Option<u32>), u32>) {
    let seen = Arc::new(Mutex::new(BTreeMap::new()));
    let record = seen.clone();
    let events = Events::new().listen(move |event| {
        *record.lock().unwrap().entry((event.what(), event.attempt())).or_default() += 1;
    });
    let run = Run::builder().build().unwrap();
    end(run.scope(call(&build(events))).await.unwrap());
    let seen = seen.lock().unwrap().clone();
    (run.budget().spent(Limit::Tokens), run.budget().spent(Limit::FailuresInARow), seen)
}

const ENDS: [(fn(Settlement), u64, u64); 2] = [
    (|stream| stream.succeed(Some(Usage::new(100, 100))), 200, 0),
    (|stream| stream.fail(&Kind::Unreachable.into()), 1_000, 1),
];

#[tokio::test(start_paused = true)]
async fn a_layer_in_any_gap_changes_no_charge_verdict_or_event() {
    for (end, tokens, failures) in ENDS {
        let stack = |gap, foreign: fn(Streams) -> Streams| {
            move |events: Events| {
                (0..OURS).fold(backend(), |inner, layer| {
                    wrap(layer, if layer == gap { foreign(inner) } else { inner }, events.clone())
                })
            }
        };
        let plain = observe(end, stack(OURS, awaiting)).await;
        assert_eq!((plain.0, plain.1), (tokens, failures));
        for (gap, foreign) in (0..OURS).flat_map(|gap| FOREIGN.map(|it| (gap, it))) {
            assert_eq!(observe(end, stack(gap, foreign)).await, plain, "gap {gap}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nor_does_one_on_either_side_of_the_standard_stack() {
    for (end, tokens, _) in ENDS {
        let stack = |foreign: fn(Streams) -> Streams| {
            move |events: Events| {
                let stack =
                    Stack::search(Effect::keyed("key")).meter(meter()).events(events.clone());
                let protected = Streams::new(stack.named("model").layer(foreign(backend())));
                wrap(7, wrap(6, foreign(protected), events.clone()), events)
            }
        };
        let plain = observe(end, stack(|inner| inner)).await;
        assert_eq!((plain.0, plain.2[&(What::Answered, None)]), (tokens, 1));
        for foreign in FOREIGN {
            assert_eq!(observe(end, stack(foreign)).await, plain);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_a_handler_keeps_does_not_settle_the_stack_around_it() {
    let inner = Stack::llm(Effect::keyed("key")).named("model").layer(backend());
    let (kept, log) = (Arc::new(Mutex::new(None)), Log::default());
    let handler = inner.map_response({
        let kept = kept.clone();
        move |stream| drop(kept.lock().unwrap().replace(stream))
    });
    let meter = Meter::tokens(|_| Usage::new(50, 50), |_| Some(Usage::new(3, 4)));
    let outer = Stack::llm(Effect::Once).meter(meter).events(log.events()).named("outer");

    let run = Run::builder().build().unwrap();
    run.scope(call(&outer.layer(handler))).await.unwrap();
    kept.lock().unwrap().take().unwrap().fail(&Kind::Unreachable.into());
    assert_eq!((log.count(What::AttemptSucceeded), log.count(What::AttemptFailed)), (1, 0));
    assert_eq!(run.budget().spent(Limit::Tokens), 7);
}
