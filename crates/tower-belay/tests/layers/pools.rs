use futures_util::future::join_all;
use tokio::time::Instant;
use tower::Layer;
use tower_belay::{BalanceLayer, Effect, FallbackLayer, Hedge, Stack};

use crate::admission::{limited, taking};
use crate::*;

/// A request is its conversation's number.
fn pool(
    stack: &Stack<u32, u32>,
    effect: Effect,
    members: &[Numbers],
) -> tower_belay::stack::Pooled<Numbers, u32, u32> {
    let stack = stack.clone().effect(effect.clone()).dedicated();
    let members =
        (0..).zip(members).map(|(name, it): (u8, _)| (stack.named(name.to_string()), it.clone()));
    stack
        .pool("pool", BalanceLayer::new(effect).affinity(|it: &u32| Some((*it).into())))
        .layer(members)
}

fn standard() -> Stack<u32, u32> {
    Stack::new(Effect::Repeatable)
}

fn three(seconds: u64) -> [Numbers; 3] {
    [0, 1, 2].map(|answer| taking(seconds, answer))
}

fn calls(members: &[Numbers]) -> Vec<usize> {
    members.iter().map(Script::calls).collect()
}

#[tokio::test(start_paused = true)]
async fn conversations_spread_and_only_those_of_a_lost_member_move_and_at_once() {
    for fault in [Kind::Auth.into(), Kind::ServerError.into(), throttle(secs(30))] {
        let (members, started) = (three(0), Instant::now());
        let service = pool(&standard(), Effect::Repeatable, &members);
        let ask_all = async || join_all((0..300).map(|it| service.clone().oneshot(it))).await;
        let before: Vec<_> = ask_all().await.into_iter().map(Result::unwrap).collect();
        assert!(calls(&members).iter().all(|calls| (75..125).contains(calls)));

        members[0].switch_to([Step::fail(fault)]);
        for (before, after) in before.into_iter().zip(ask_all().await) {
            assert_eq!(before == after.unwrap(), before != 0);
        }
        assert_eq!(started.elapsed(), Duration::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn with_no_affinity_members_take_turns_however_fast_one_fails() {
    let members = [failing(Kind::ServerError), taking(1, 1), taking(1, 2)];
    let service = BalanceLayer::new(Effect::Repeatable)
        .layer(["a", "b", "c"].into_iter().zip(members.clone()));
    assert_eq!(answered(&arriving(&service, 10, secs(30)).await), 300);
    assert!(
        members[0].calls() == 100 && members[1].calls().abs_diff(150) < 20,
        "{:?}",
        calls(&members)
    );
}

#[tokio::test(start_paused = true)]
async fn a_full_member_spills_over_and_a_full_pool_queues_at_home() {
    let (members, stack) = (three(10), limited(|it| it.max_concurrent(1)));
    let service = pool(&stack, Effect::Repeatable, &members);
    let served: Vec<_> =
        join_all((0..4).map(|_| call(&service))).await.into_iter().flatten().collect();
    assert_eq!((served[3], served[..3].iter().sum::<u32>()), (served[0], 3));
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_is_all_paused_or_all_open_still_answers_when_it_can() {
    for (fault, lasts) in [(throttle(secs(5)), 5), (Kind::ServerError.into(), 2)] {
        let members =
            [(); 3].map(|()| down_during(0..lasts, Step::fail(fault.clone()), Step::ok(1)));
        let results =
            arriving(&pool(&standard(), Effect::Repeatable, &members), 20, secs(10)).await;
        assert!(
            results[20 * lasts as usize + 1..].iter().all(|(result, _)| result.is_ok()),
            "{fault}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_bad_request_or_an_effect_in_doubt_goes_to_no_other_member() {
    let cases = [
        (Effect::Repeatable, Kind::InvalidRequest, 1),
        (Effect::Once, Kind::Timeout, 1),
        (Effect::keyed("key"), Kind::Timeout, 3),
    ];
    for (effect, kind, sent) in cases {
        let members = [(); 3].map(|()| failing(kind));
        assert_eq!(failure_of(&pool(&standard(), effect, &members)).await.kind(), kind);
        assert!(calls(&members).contains(&sent) && calls(&members).iter().sum::<usize>() == sent);
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_fails_everywhere_costs_no_more_in_a_large_pool() {
    let members = [(); 20].map(|()| failing(Kind::ServerError));
    let failure = failure_of(&pool(&standard(), Effect::Repeatable, &members)).await;
    assert_eq!((calls(&members).iter().sum::<usize>(), failure.attempts()), (9, 9));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_goes_to_another_member() {
    let members = three(9);
    let hedged = FallbackLayer::new(Effect::Repeatable, "pool").hedge(Hedge::After(secs(1)));
    call(&hedged.layer(pool(&standard(), Effect::Repeatable, &members))).await.unwrap();
    assert_eq!(calls(&members).iter().filter(|calls| **calls == 1).count(), 2);
}
