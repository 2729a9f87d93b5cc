//! An effect happens once, however the code around it handles errors.

use std::io;

use tower::{BoxError, Layer, service_fn};
use tower_belay::{Delivery, Effect, FallbackLayer, Run, Stack, Stop, deduplicated};

use crate::*;

#[derive(Debug, thiserror::Error)]
enum Transparent {
    #[error(transparent)]
    Belay(#[from] Failure),
    #[error(transparent)]
    Io(#[from] io::Error),
}

fn wrappings<E>(error: impl Fn() -> E) -> [BoxError; 5]
where
    E: std::error::Error + Send + Sync + Into<Transparent> + 'static,
{
    [
        anyhow::Error::new(error()).into(),
        anyhow::Error::new(error()).context("refunding").into(),
        eyre::Report::new(error()).into(),
        Box::new(error().into()),
        anyhow::Error::new(error().into()).into(),
    ]
}

async fn refund(bank: &Numbers) -> Result<u32, Failure> {
    Stack::new(Effect::Once).named("bank").layer(bank.clone()).oneshot(0).await
}

#[test]
fn a_failure_is_recovered_from_every_wrapper() {
    let doubt = || Failure::new(Kind::Timeout).with_stop(Stop::OutcomeUnknown);
    for failure in wrappings(doubt).map(Failure::from) {
        assert_eq!((failure.kind(), failure.is_in_doubt()), (Kind::Timeout, true));
    }
}

#[test]
fn an_io_error_is_recognised_in_every_wrapper() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let refusals: [&dyn Fn() -> io::Error; 3] = [
        &|| std::net::TcpStream::connect(port).unwrap_err(),
        &|| io::ErrorKind::ConnectionRefused.into(),
        &|| io::Error::new(io::ErrorKind::ConnectionRefused, "no"),
    ];
    for failure in refusals.into_iter().flat_map(wrappings).map(Failure::from) {
        assert_eq!(
            (failure.kind(), failure.delivery()),
            (Kind::Unreachable, Delivery::PossiblyExecuted)
        );
    }
}

#[test]
fn a_message_is_never_taken_for_an_error_that_it_quotes() {
    let refusal = io::Error::from(io::ErrorKind::ConnectionRefused);
    for text in [format!("{refusal}"), format!("{refusal:?}"), format!("{refusal:#?}")] {
        let quoting: [BoxError; 2] = [anyhow::anyhow!(text.clone()).into(), text.into()];
        for failure in quoting.map(Failure::from) {
            assert_eq!(failure.kind(), Kind::Unknown);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_outer_layer_repeats_a_call_whose_effect_is_done_or_in_doubt() {
    let banks = [healthy as fn() -> _, || failing(Kind::Timeout), || Script::new([Step::hang()])];
    for (bank, is_spawned) in banks.into_iter().flat_map(|it| [(it(), false), (it(), true)]) {
        let ledger = bank.clone();
        let handler = service_fn(move |_: u32| {
            let bank = bank.clone();
            async move {
                let work = async move { refund(&bank).await };
                _ = if is_spawned { tokio::spawn(Run::carry(work)).await? } else { work.await };
                // Whatever the refund said is lost.
                Err::<u32, BoxError>(Failure::new(Kind::Overloaded).into())
            }
        });
        let stack = Stack::new(Effect::Repeatable).timeout(secs(25));
        let chain = FallbackLayer::new(Effect::Repeatable, "first")
            .then("second", handler.clone())
            .layer(stack.named("first").layer(handler));
        let run = Run::builder().max_time(secs(30)).build().unwrap();
        let failure = run.scope(chain.oneshot(0)).await.unwrap_err();
        assert_eq!((ledger.calls(), failure.is_in_doubt()), (1, true), "{failure:#}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_whose_effect_was_refused_is_still_retried() {
    let bank = Script::new([Step::fail(Kind::InvalidRequest), Step::ok(7)]);
    let stack = Stack::new(Effect::Repeatable).named("handler");
    let handler = || async { refund(&bank).await.map_err(|_| Failure::new(Kind::Overloaded)) };
    assert_eq!((stack.call(handler).await.unwrap(), bank.calls()), (7, 2));
}

#[tokio::test(start_paused = true)]
async fn work_that_is_deduplicated_lets_its_call_be_retried() {
    let (bank, mail) = (healthy(), Script::new([Step::fail(Kind::Overloaded), Step::ok(2)]));
    let handler = || async {
        if bank.calls() == 0 {
            deduplicated(refund(&bank)).await?;
        }
        mail.clone().oneshot(0).await
    };
    assert_eq!(Stack::new(Effect::Repeatable).named("handler").call(handler).await.unwrap(), 2);

    let unrecorded = async { refund(&bank).await.and(Err::<(), _>(Kind::Overloaded.into())) };
    assert!(deduplicated(unrecorded).await.unwrap_err().is_in_doubt());
}

#[tokio::test(start_paused = true)]
async fn closures_of_any_type_share_one_breaker_and_can_be_spawned() {
    let stack = Stack::new(Effect::Repeatable).breaker(opens_after(3)).named("wiki");
    let task = tokio::spawn(async move {
        let (title, mut tries) = (String::from("belay"), 0);
        let borrowed = stack.call(|| async { anyhow::Ok(title.as_str()) }).await;
        assert_eq!(borrowed.unwrap(), "belay");
        let dead = stack.call(|| {
            tries += 1;
            async { Err::<u8, _>(Failure::new(Kind::ServerError)) }
        });
        dead.await.unwrap_err();
        (tries, stack.call(|| async { anyhow::Ok(()) }).await.unwrap_err().kind())
    });
    assert_eq!(task.await.unwrap(), (3, Kind::CircuitOpen));
}

#[tokio::test(start_paused = true)]
async fn a_timeout_of_zero_sends_nothing_and_says_why() {
    let (bank, stack) = (healthy(), Stack::new(Effect::Once).timeout(Duration::ZERO));
    let failure = stack.named("bank").layer(bank.clone()).oneshot(0).await.unwrap_err();
    assert_eq!((bank.calls(), failure.is_in_doubt()), (0, false));
    assert!(failure.to_string().contains("the timeout is zero"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn with_no_room_for_keys_all_requests_share_one_breaker() {
    let backend = Script::<u32, u32>::new([Step::fail(Kind::ServerError)]);
    let breaker =
        tower_belay::BreakerLayer::new("hosts").keyed(0, u32::to_string).layer(backend.clone());
    for host in 0..9 {
        breaker.clone().oneshot(host).await.unwrap_err();
    }
    assert_eq!(backend.calls(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_lost_or_cancelled_effect_is_reported_once_by_whichever_layer_has_a_listener() {
    let cases = [(Step::fail(Kind::Timeout), 1), (Step::hang(), 1), (Step::ok(1), 0)];
    // The last is cancelled while it waits to retry, with nothing in flight.
    for (step, doubts) in cases.into_iter().chain([(Step::fail(throttle(secs(9))), 0)]) {
        for (inner_listens, outer_listens) in [(true, true), (true, false), (false, true)] {
            let log = Log::default();
            let events = |listens: bool| if listens { log.events() } else { Events::new() };
            let stack = Stack::new(Effect::Once).events(events(inner_listens)).named("bank");
            let chain = FallbackLayer::new(Effect::Once, "bank").events(events(outer_listens));
            let pay = chain.layer(stack.layer(Numbers::new([step.clone()])));
            _ = tokio::time::timeout(secs(1), call(&pay)).await;
            assert_eq!(
                log.count(What::InDoubt),
                doubts,
                "{step:?} {inner_listens} {outer_listens}"
            );
        }
    }
}
