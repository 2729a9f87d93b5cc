use std::error::Error;
use std::io;

use tower::{BoxError, Layer, service_fn};
use tower_belay::{Classifier, ClassifyLayer, Delivery, TimeoutLayer};

use crate::*;

#[derive(Debug, thiserror::Error)]
#[error("code {0}")]
struct Code(u32);

#[derive(Debug, thiserror::Error)]
#[error("while searching")]
struct Wrapper(#[source] BoxError);

fn wrapped(error: impl Into<BoxError>) -> BoxError {
    Box::new(Wrapper(error.into()))
}

#[test]
fn a_failure_is_a_pointer_and_comes_back_from_any_depth_of_boxing() {
    fn assert_error<E: Error + Send + Sync + 'static>() {}
    assert_error::<Failure>();
    assert_eq!(size_of::<Option<Failure>>(), size_of::<usize>());

    let failure = Failure::from(wrapped(io::Error::other(throttle(secs(3)))));
    assert_eq!((failure.kind(), failure.retry_after()), (Kind::RateLimited, Some(secs(3))));
}

#[test]
fn errors_are_recognised_by_type_and_never_by_their_words() {
    let refused = io::Error::from(io::ErrorKind::ConnectionRefused);
    for (error, kind) in [
        (wrapped(refused), Kind::Unreachable),
        (wrapped(tower::timeout::error::Elapsed::new()), Kind::Timeout),
        (wrapped(tower::load_shed::error::Overloaded::new()), Kind::Overloaded),
        (wrapped("429 rate limit, timed out"), Kind::Unknown),
    ] {
        let failure = Failure::from(error);
        assert_eq!((failure.kind(), failure.delivery()), (kind, Delivery::PossiblyExecuted));
        assert!(failure.source().unwrap().is::<Wrapper>());
        assert!(!failure.to_string().contains("while searching"));
        assert!(format!("{failure:#}").contains("while searching"));
    }
}

#[tokio::test(start_paused = true)]
async fn classifiers_chain_abstain_and_keep_the_source() {
    let first = Classifier::new().error(|code: &Code| (code.0 == 1).then(|| throttle(secs(1))));
    let second = Classifier::new().error(|code: &Code| (code.0 <= 2).then_some(Kind::Auth));
    let backend = service_fn(async |code| Err::<u32, _>(wrapped(Code(code))));
    // A layer in between has already turned the error into an unknown failure.
    let service =
        ClassifyLayer::new(first.or(second)).layer(TimeoutLayer::new(secs(1)).layer(backend));

    for (code, kind) in [(1, Kind::RateLimited), (2, Kind::Auth), (3, Kind::Unknown)] {
        let failure = service.clone().oneshot(code).await.unwrap_err();
        assert_eq!((failure.kind(), failure.find_source::<Code>().unwrap().0), (kind, code));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rule_on_a_transparent_wrapper_brings_back_the_failure_that_it_hides() {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct Transparent(Failure);

    let backend = service_fn(async |_| Err::<u32, _>(Transparent(throttle(secs(3)))));
    let rule = Classifier::new().error(|outer: &Transparent| Some(outer.0.clone()));
    let failure = failure_of(&ClassifyLayer::new(rule).layer(backend)).await;
    assert_eq!((failure.kind(), failure.retry_after()), (Kind::RateLimited, Some(secs(3))));
}

#[test]
fn the_context_around_a_failure_is_kept_among_its_causes() {
    let wrapped = anyhow::Error::new(throttle(secs(3)))
        .context("charging https://bank/pay?key=k")
        .context("order 7");
    let failure = Failure::from(BoxError::from(wrapped));
    assert_eq!(failure.to_string(), "rate limited; try again in 3s");
    assert_eq!(
        format!("{failure:#}"),
        "rate limited: order 7: charging https://bank/…; try again in 3s"
    );
}
