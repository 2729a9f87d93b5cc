use tokio::time::Instant;
use tower::{Layer, ServiceBuilder, service_fn};
use tower_belay::breaker::State;
use tower_belay::{
    Backend, BreakerPolicy, Effect, FallbackLayer, Meter, Quality, Role, Run, SpendLayer, Stack,
    Stop, Usage,
};

use crate::*;

fn chain(effect: Effect, backup: &Numbers) -> FallbackLayer<u32, u32> {
    FallbackLayer::new(effect, "primary").then("backup", backup.clone()).or_default(|_, _| 0)
}

async fn role(layer: &FallbackLayer<u32, u32>, kind: Kind) -> Option<Role> {
    call(&layer.layer(failing(kind))).await.ok().map(|outcome| outcome.provenance.role())
}

#[tokio::test(start_paused = true)]
async fn each_kind_falls_back_as_the_table_says() {
    use Kind::*;
    let layer = chain(Effect::Repeatable, &healthy());
    for &kind in Kind::ALL {
        let expected = match kind {
            ContentFilter | Refusal | InvalidRequest => None,
            BudgetExhausted | DeadlineExceeded => Some(Role::Default),
            _ => Some(Role::Backup),
        };
        assert_eq!(role(&layer, kind).await, expected, "{kind}");
    }
    let layer = layer.also_on(ContentFilter).never_on(NotFound);
    assert_eq!(role(&layer, ContentFilter).await, Some(Role::Backup));
    assert_eq!(role(&layer, NotFound).await, None);
}

#[tokio::test(start_paused = true)]
async fn the_outcome_names_its_source_quality_and_what_was_passed_over() {
    let cache = service_fn(async |n: u32| Ok::<_, std::io::Error>(n + 7));
    let layer = FallbackLayer::new(Effect::Repeatable, "first")
        .then("second", failing(Kind::Auth))
        .then(Backend::new("cache").quality(Quality::Degraded), cache);

    let outcome = call(&layer.layer(failing(Kind::Timeout))).await.unwrap();
    let label = &outcome.provenance;
    assert_eq!((outcome.value, label.source(), label.quality()), (7, "cache", Quality::Degraded));
    let passed: Vec<_> = label.passed_over().iter().map(|it| (it.backend(), it.kind())).collect();
    assert_eq!(passed, [(Some("first"), Kind::Timeout), (Some("second"), Kind::Auth)]);
}

#[tokio::test(start_paused = true)]
async fn when_all_fail_the_failure_tells_the_whole_story() {
    let stack = Stack::new(Effect::Repeatable);
    let no_credit = failing(Failure::new(Kind::QuotaExhausted).with_message("balance\nis 0"));
    let service = FallbackLayer::new(Effect::Repeatable, "claude")
        .then("gpt", stack.named("gpt").layer(no_credit))
        .layer(stack.named("claude").layer(failing(Kind::Overloaded)));

    assert_eq!(
        format!("{:#}", failure_of(&service).await),
        "gpt: out of credit or quota: balance is 0; 4 attempts in all; check the account's balance \
         and limits [earlier: claude: overloaded; 3 attempts in all]"
    );
}

#[tokio::test(start_paused = true)]
async fn a_request_in_doubt_gets_neither_backup_nor_default() {
    for effect in [Effect::Once, Effect::keyed("key")] {
        let backup = healthy();
        let layer = chain(effect, &backup);
        assert!(failure_of(&layer.layer(failing(Kind::Timeout))).await.is_in_doubt());
        assert_eq!(backup.calls(), 0);
        assert_eq!(role(&layer, Kind::Overloaded).await, Some(Role::Backup));
    }
}

#[tokio::test(start_paused = true)]
async fn the_stricter_of_two_declarations_wins() {
    let (primary, backup) = (failing(Kind::Timeout), healthy());
    let once = Stack::new(Effect::Once).named("primary").layer(primary.clone());
    assert!(failure_of(&chain(Effect::Repeatable, &backup).layer(once)).await.is_in_doubt());
    assert_eq!((primary.calls(), backup.calls()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn no_credit_costs_one_request_and_then_the_backup_answers_alone() {
    let (primary, backup, log) = (failing(Kind::QuotaExhausted), healthy(), Log::default());
    let stack = Stack::llm(Effect::Repeatable).dedicated().events(log.events());
    let service = FallbackLayer::new(Effect::Repeatable, "primary")
        .then("backup", stack.named("backup").layer(backup.clone()))
        .layer(stack.named("primary").layer(primary.clone()));

    for _ in 0..10 {
        assert_eq!(call(&service).await.unwrap().provenance.source(), "backup");
    }
    assert_eq!((primary.calls(), backup.calls(), log.count(What::Opened)), (1, 10, 1));
}

#[tokio::test(start_paused = true)]
async fn a_timed_out_backend_is_retried_only_when_no_backup_waits() {
    let (primary, backup): (Numbers, Numbers) =
        (Script::new([Step::hang()]), Script::new([Step::hang()]));
    let stack = Stack::new(Effect::Repeatable);
    let service = FallbackLayer::new(Effect::Repeatable, "primary")
        .then("backup", stack.named("backup").layer(backup.clone()))
        .or_default(|_, _| 0)
        .layer(stack.named("primary").layer(primary.clone()));

    let outcome = call(&service).await.unwrap();
    assert_eq!((primary.calls(), backup.calls()), (1, 3));
    assert_eq!(outcome.provenance.passed_over()[0].stop(), Some(Stop::BackupWaiting));
}

#[tokio::test(start_paused = true)]
async fn a_time_limit_ends_a_turn_and_counts_against_the_breaker() {
    let hung: Numbers = Script::new([Step::hang()]);
    let fallback = FallbackLayer::new(Effect::Repeatable, Backend::new("slow").time_limit(secs(2)))
        .then("backup", healthy());
    let start = Instant::now();
    call(&fallback.layer(hung.clone())).await.unwrap();
    assert_eq!((start.elapsed(), hung.in_flight()), (secs(2), 0));

    let policy = BreakerPolicy::builder().failures_in_a_row(1).build().unwrap();
    let stack = Stack::new(Effect::Repeatable).breaker(policy).named("slow");
    call(&ServiceBuilder::new().layer(fallback).layer(&stack).service(hung)).await.unwrap();
    assert_eq!((start.elapsed(), stack.breaker().state()), (secs(4), State::Open));
}

#[tokio::test(start_paused = true)]
async fn a_default_does_not_hide_a_missing_run_or_price() {
    let meter = Meter::tokens(|_: &u32| Usage::new(1, 1), |_: &u32| None);
    let chain = FallbackLayer::new(Effect::Repeatable, "model").or_default(|_, _| 0);
    let service = chain.layer(SpendLayer::new(meter).layer(healthy()));
    let run = Run::builder().max_money(9).build().unwrap();

    assert!(failure_of(&service).await.to_string().contains("no run is in scope"));
    assert!(run.scope(failure_of(&service)).await.to_string().contains("has no price"));
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_cannot_serve_a_request_is_skipped_and_never_blamed() {
    let (primary, second, third) = (failing(Kind::Overloaded), healthy(), healthy());
    let chain = FallbackLayer::new(Effect::Repeatable, "0")
        .then("1", second.clone())
        .then("2", third.clone());
    // Each bit of the request rules out one backend.
    let chain = chain.skip(|request: &u32, backend| {
        (request >> backend.name().parse::<u32>().unwrap() & 1 == 1)
            .then(|| Kind::InvalidRequest.into())
    });
    let service = chain.layer(primary.clone());

    assert_eq!(service.clone().oneshot(0b011).await.unwrap().provenance.passed_over().len(), 2);
    assert_eq!(service.clone().oneshot(0b110).await.unwrap_err().kind(), Kind::Overloaded);
    assert_eq!(service.oneshot(0b111).await.unwrap_err().attempts(), 0);
    assert_eq!([primary, second, third].map(|it| it.calls()), [1, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_costly_reason_to_skip_is_asked_only_when_due_and_stays_in_the_failure() {
    let asked = Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let (count, backup) = (asked.clone(), Script::new([Step::ok(2)]));
    let chain = FallbackLayer::new(Effect::Repeatable, "main")
        .then("spare", backup.clone())
        .skip_when_due(move |_: &u32, backend| {
            let is_spare = backend.name() == "spare";
            count.fetch_add(is_spare.into(), std::sync::atomic::Ordering::Relaxed);
            is_spare.then(|| Failure::new(Kind::InvalidRequest).with_message("it has no eyes"))
        });
    let chain = chain.layer(Script::new([Step::ok(1), Step::fail(Kind::Overloaded)]));
    assert!(chain.clone().oneshot(0).await.is_ok());
    assert_eq!(asked.load(std::sync::atomic::Ordering::Relaxed), 0);

    let failure = chain.oneshot(0).await.unwrap_err();
    assert_eq!((failure.kind(), backup.calls()), (Kind::Overloaded, 0));
    assert!(format!("{failure:#}").contains("it has no eyes"), "{failure:#}");
}
