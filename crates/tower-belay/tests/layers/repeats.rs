//! Every layer that repeats a call obeys the same rule on side effects.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};
use tower::util::BoxCloneSyncService;
use tower::{Layer, service_fn};
use tower_belay::{
    Attempt, Attempts, BalanceLayer, BreakerLayer, Classifier, Delivery, Effect, FallbackLayer,
    Hedge, RepairLayer, RetryLayer, Run, Stack, TimeoutLayer, deduplicated,
};

use crate::admission::{limited, taking};
use crate::*;

type Boxed = BoxCloneSyncService<u32, u32, Failure>;

fn once(bank: &Numbers) -> Boxed {
    Boxed::new(Stack::new(Effect::Once).named("bank").layer(bank.clone()))
}

fn asks_again<Req: Clone>() -> RepairLayer<Req> {
    RepairLayer::new(|request: &Req, _| Some(request.clone()))
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_has_paid_does_not_wait_out_its_mailers_pause() {
    let (bank, breaker) = (healthy(), BreakerLayer::new("mailer"));
    breaker.handle().pause_for(secs(5));
    let mailer = breaker.layer(healthy());
    let handler = bank.clone().and_then(move |n| {
        let mail = mailer.clone().oneshot(n);
        async { mail.await.map_err(|it| it.with_delivery(Delivery::PossiblyExecuted)) }
    });
    let failure = failure_of(&Stack::new(Effect::Once).named("refund").layer(handler)).await;
    assert_eq!((bank.calls(), failure.is_in_doubt()), (1, true));
}

#[tokio::test(start_paused = true)]
async fn a_repair_repeats_no_effect_that_is_declared_inside_it_or_around_it() {
    let inside = |bank: &Numbers| {
        let handler = once(bank).and_then(async |_| Err(Failure::new(Kind::Malformed)));
        Boxed::new(asks_again().layer(handler))
    };
    let malformed =
        |bank: &Numbers| bank.clone().and_then(async |_| Err(Failure::new(Kind::Malformed)));
    let around = |bank: &Numbers| {
        Boxed::new((RetryLayer::new(Effect::Once), asks_again()).layer(malformed(bank)))
    };
    let translated = |bank: &Numbers| {
        let repaired =
            asks_again().layer(malformed(bank).map_request(|text: String| text.len() as u32));
        Boxed::new(
            Stack::new(Effect::Once)
                .named("bank")
                .layer(repaired.map_request(|n: u32| n.to_string())),
        )
    };
    let declared =
        |bank: &Numbers| Boxed::new(asks_again().effect(Effect::Once).layer(malformed(bank)));
    for build in [&inside as &dyn Fn(&Numbers) -> Boxed, &around, &translated, &declared] {
        let bank = healthy();
        assert_eq!((failure_of(&build(&bank)).await.is_in_doubt(), bank.calls()), (true, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_once_handler_still_repairs_the_answers_of_its_own_model() {
    let model = Script::<&str, u32>::new([Step::fail(Kind::Malformed), Step::ok(7)]);
    let ask = || asks_again().layer(model.clone()).oneshot("prompt");
    assert_eq!(Stack::new(Effect::Once).named("handler").call(ask).await.unwrap(), 7);
}

/// Charges with the key that `key` gives for each try, and then fails twice. Gives the keys charged.
async fn charge_then_fail(key: fn(u32) -> u32) -> (Result<u32, Failure>, Vec<String>) {
    let (charged, tries) = (Arc::new(Mutex::new(Vec::new())), AtomicU32::new(0));
    let record = charged.clone();
    let bank = Stack::new(|key: &u32| Effect::keyed(key.to_string())).named("bank").layer(
        service_fn(move |_| {
            record.lock().unwrap().push(Attempt::current().idempotency_key().unwrap().to_owned());
            std::future::ready(Ok::<u32, Failure>(1))
        }),
    );
    let handler = || async {
        let earlier = tries.fetch_add(1, Relaxed);
        let receipt = bank.clone().oneshot(key(earlier)).await?;
        if earlier < 2 { Err(Failure::new(Kind::Overloaded)) } else { Ok(receipt) }
    };
    let result = Stack::new(Effect::Repeatable).named("checkout").call(handler).await;
    (result, charged.lock().unwrap().clone())
}

#[tokio::test(start_paused = true)]
async fn a_repeated_handler_may_send_its_key_again_but_no_new_one() {
    let (result, keys) = charge_then_fail(|_| 7).await;
    assert_eq!((result.unwrap(), keys), (1, ["7"; 3].map(String::from).into()));

    let (result, keys) = charge_then_fail(|earlier| earlier).await;
    assert_eq!((result.unwrap_err().is_in_doubt(), keys), (true, vec!["0".to_owned()]));
}

#[tokio::test(start_paused = true)]
async fn a_key_goes_back_to_the_backend_that_it_has_run_on_and_to_no_other() {
    let (primary, backup) = (Script::new([Step::fail(Kind::Overloaded), Step::ok(1)]), healthy());
    let chain = FallbackLayer::new(Effect::keyed("k"), "a")
        .then("b", backup.clone())
        .layer(primary.clone());
    let (checkout, mail) = (Stack::new(Effect::Repeatable).named("checkout"), fails_once());
    checkout.call(|| async { call(&chain).await.and(call(&mail).await) }).await.unwrap();
    assert_eq!((primary.calls(), backup.calls()), (1, 2));

    let (regions, mail) = ([healthy(), healthy()], fails_once());
    let handler = || async {
        let region = mail.calls();
        call(
            &Stack::new(Effect::keyed("k"))
                .named(region.to_string())
                .layer(regions[region].clone()),
        )
        .await?;
        call(&mail).await
    };
    assert!(checkout.call(handler).await.unwrap_err().is_in_doubt());
    assert_eq!(regions.map(|it| it.calls()), [1, 0]);
}

fn fails_once() -> Numbers {
    Script::new([Step::fail(Kind::Overloaded), Step::ok(1)])
}

#[tokio::test(start_paused = true)]
async fn a_repeated_handler_may_send_its_keys_in_another_order() {
    let bank =
        Stack::new(|key: &u32| Effect::keyed(key.to_string())).named("bank").layer(healthy());
    let lookups = [taking(1, 0), fails_once()];
    let branch = async |key: u32| {
        call(&lookups[key as usize]).await?;
        bank.clone().oneshot(key).await
    };
    let handler = || async {
        let (first, second) = tokio::join!(branch(0), branch(1));
        Ok::<_, Failure>(first? + second?)
    };
    assert_eq!(Stack::new(Effect::Repeatable).named("checkout").call(handler).await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_classifiers_word_on_a_recognised_error_lets_an_effect_be_sent_again() {
    let refused = || std::io::Error::from(std::io::ErrorKind::ConnectionRefused);
    let unsent =
        |_: &std::io::Error| Some(Failure::new(Kind::Unreachable).with_delivery(Delivery::NotSent));
    for (classifier, sent) in [(Classifier::new(), 1), (Classifier::new().error(unsent), 3)] {
        let bank = failing(refused());
        failure_of(
            &Stack::new(Effect::Once).classify(classifier).named("bank").layer(bank.clone()),
        )
        .await;
        assert_eq!(bank.calls(), sent);
    }
}

#[tokio::test(start_paused = true)]
async fn an_effect_in_one_call_is_nothing_to_a_later_one_on_the_same_thread() {
    call(&once(&healthy())).await.unwrap();
    let members = [("a", failing(Kind::Overloaded)), ("b", healthy())];
    assert!(call(&BalanceLayer::new(Effect::Repeatable).layer(members)).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_cached_failure_gives_no_orders() {
    let stack = Stack::new(Effect::Repeatable).named("a").layer(failing(throttle(secs(30))));
    let gave_way = FallbackLayer::new(Effect::Repeatable, "a").then("b", healthy()).layer(stack);
    let cached = failing(call(&gave_way).await.unwrap().provenance.passed_over()[0].clone());

    let chain = FallbackLayer::new(Effect::Repeatable, "a").then("b", failing(Kind::Auth));
    failure_of(&chain.layer(cached.clone())).await;
    assert_eq!(cached.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn rivals_that_both_reach_an_effect_have_it_once() {
    let bank = taking(5, 1);
    let pay = once(&bank);
    let handler = taking(3, 0).and_then(move |n| pay.clone().oneshot(n));
    let hedged = FallbackLayer::new(Effect::Repeatable, "a").hedge(Hedge::After(secs(1)));
    for chain in
        [hedged.clone(), hedged.clone().then("b", handler.clone()), hedged.then("b", taking(4, 9))]
    {
        let before = bank.calls();
        let outcome = call(&chain.layer(handler.clone())).await.unwrap();
        assert_eq!((outcome.value, bank.calls() - before), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_an_earlier_attempt_left_behind_does_not_repeat_the_effect() {
    let bank = healthy();
    let handler = || {
        let pay = call(&once(&bank));
        tokio::spawn(Run::carry(async { (sleep(secs(60)).await, pay.await) }));
        std::future::ready(Err::<(), _>(Failure::new(Kind::Overloaded)))
    };
    Stack::new(Effect::Repeatable).named("handler").call(handler).await.unwrap_err();
    sleep(secs(120)).await;
    assert_eq!(bank.calls(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_around_a_payment_says_that_it_is_in_doubt() {
    let bounded = TimeoutLayer::new(secs(1)).layer(once(&taking(5, 1)));
    assert!(failure_of(&bounded).await.is_in_doubt());
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_has_paid_is_in_doubt_although_its_next_call_was_only_queued() {
    let (log, mailer) = (Log::default(), limited(|it| it.max_concurrent(1)).named("mailer"));
    let mailer = mailer.layer(taking(60, 1));
    tokio::spawn(call(&mailer));
    sleep(secs(1)).await;
    let handler = healthy().and_then(move |n| mailer.clone().oneshot(n));
    let refund = Stack::new(Effect::Once).events(log.events()).named("refund").layer(handler);
    timeout(secs(5), call(&refund)).await.unwrap_err();
    assert_eq!(log.count(What::InDoubt), 1);
}

#[tokio::test(start_paused = true)]
async fn another_authors_loop_is_guarded_and_lets_other_tasks_run() {
    let (bank, log) = (failing(Kind::Timeout), Log::default());
    let mut attempts = Attempts::new(Effect::Once, &log.events());
    for _ in 0..3 {
        assert!(attempts.send(bank.clone(), 0).await.unwrap_err().is_in_doubt());
    }
    drop(attempts);
    assert_eq!((bank.calls(), log.count(What::InDoubt)), (1, 1));

    let (search, mut attempts) =
        (failing(Kind::Overloaded), Attempts::new(Effect::Repeatable, &Events::new()));
    let for_ever =
        async { while attempts.send(search.clone(), 0).await.is_err() && search.calls() < 100 {} };
    assert!(futures_util::FutureExt::now_or_never(for_ever).is_none());
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_another_author_cuts_off_may_have_run() {
    for (effect, sent) in [(Effect::Once, 1), (Effect::keyed("k"), 2)] {
        let bank: Numbers = Script::new([Step::hang(), Step::fail(Kind::Overloaded)]);
        let mut attempts = Attempts::new(effect, &Events::new());
        timeout(secs(1), attempts.send(bank.clone(), 0)).await.unwrap_err();
        assert!(attempts.send(bank.clone(), 0).await.unwrap_err().is_in_doubt());
        assert_eq!(bank.calls(), sent);
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_is_dropped_while_its_effect_only_waits_may_be_repeated() {
    let pay = |bank: Numbers| {
        let retried = RetryLayer::new(Effect::Once).layer(bank);
        call(&FallbackLayer::new(Effect::Once, "bank").layer(retried))
    };
    let waits = || pay(failing(throttle(secs(9))));
    let hangs = || pay(Script::new([Step::hang()]));
    let may_repeat = async |work: BoxFuture<'_, Result<_, Failure>>| {
        let mut attempts = Attempts::new(Effect::Repeatable, &Events::new());
        timeout(secs(5), attempts.run(work)).await.unwrap_err();
        attempts.may_repeat()
    };
    assert!(may_repeat(waits().boxed()).await);
    assert!(!may_repeat(hangs().boxed()).await);
    assert!(!may_repeat(async { tokio::join!(waits(), hangs()).0 }.boxed()).await);
    assert!(!may_repeat(pay(healthy()).then(|_| waits()).boxed()).await);
    assert!(!may_repeat(timeout(secs(1), hangs()).then(|_| waits()).boxed()).await);
    let hidden = async { tokio::join!(deduplicated(waits()), deduplicated(waits())).0 };
    let cut = timeout(secs(1), hangs()).then(|_| hidden);
    assert!(!may_repeat(cut.boxed()).await);
}

#[tokio::test(start_paused = true)]
async fn two_chains_that_share_a_key_are_not_taken_for_each_other() {
    for (mailer, is_repeated) in [("mailer", true), ("bank", false)] {
        let (primary, backup, last) = (fails_once(), healthy(), fails_once());
        let chain =
            |name| FallbackLayer::new(Effect::keyed("order"), name).then("backup", backup.clone());
        let (pay, mail) = (chain("bank").layer(primary.clone()), chain(mailer).layer(healthy()));
        let handler = || async {
            call(&pay).await?;
            call(&mail).await?;
            call(&last).await
        };
        let result = Stack::new(Effect::Repeatable).named("checkout").call(handler).await;
        assert_eq!((primary.calls(), result.is_ok()), (1, is_repeated));
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_leaves_a_handler_after_its_effect_leaves_it_in_doubt() {
    for (effect, after) in
        [(Effect::Once, Step::hang()), (Effect::keyed("k"), Step::fail(throttle(secs(9))))]
    {
        let (log, rest) = (Log::default(), Numbers::new([after]));
        let pay = Stack::new(effect).events(log.events()).named("bank").layer(healthy());
        let handler = pay.and_then(move |n| rest.clone().oneshot(n));
        let checkout = Stack::new(Effect::Repeatable).events(log.events()).named("checkout");
        timeout(secs(5), call(&checkout.layer(handler))).await.unwrap_err();
        assert_eq!(log.count(What::InDoubt), 1);
    }
}
