use tokio::sync::mpsc;
use tonic::Code;
use tonic_types::{ErrorDetails, StatusExt};
use tower::{ServiceBuilder, ServiceExt};
use tower_belay::{BreakerLayer, Budget, BudgetLayer, FallbackLayer, Kind, RetryLayer, Stop};
use tower_belay_http::{InspectLayer, Replay, ReplayLayer, RespondLayer};

use super::*;

fn failure_of(status: Status) -> Failure {
    Failure::from(BoxError::from(status))
}

#[tokio::test]
async fn a_failure_in_headers_or_in_trailers_gets_a_second_identical_request() {
    for fail in [Err, in_trailers] {
        let (methods, calls) =
            echo_unless(move |n| (n == 0).then(|| fail(Status::unavailable("later"))));
        assert_eq!(say(protect(serve(methods)), hello()).await.unwrap().into_inner(), "hello");

        let [(first, before), (second, after)] = &calls.all()[..] else { panic!("not two calls") };
        assert_eq!(first, second);
        assert!(before.get("grpc-previous-rpc-attempts").is_none());
        assert_eq!(after.get("grpc-previous-rpc-attempts").unwrap(), "1");
    }
}

#[tokio::test]
async fn a_dead_channel_falls_back_to_another_or_is_unavailable() {
    let (_socket, url) = refusing();
    let layer =
        GrpcLayer::new(upstream("primary")).then(upstream("spare"), serve(echo_unless(|_| None).0));
    let response = say(layer.layer(channel(url.clone())), hello()).await.unwrap();
    assert_eq!(response.extensions().get::<Provenance>().unwrap().source(), "spare");

    // Never connecting makes even a call that is not repeatable safe to try again.
    let once =
        GrpcLayer::new(upstream("primary").effect(Effect::Once).stack(classic)).layer(channel(url));
    for _ in 0..3 {
        assert_eq!(say(once.clone(), hello()).await.unwrap_err().code(), Code::Unavailable);
    }
    assert_eq!(failure_of(say(once, hello()).await.unwrap_err()).kind(), Kind::CircuitOpen);
}

#[tokio::test]
async fn the_caller_gets_the_servers_own_code_message_and_details() {
    for code in (1..=16).map(Code::from_i32) {
        let status = move || Status::with_details(code, "naïve 100%", "detail".into());
        let (methods, calls) = echo_unless(move |_| Some(in_trailers(status())));
        let got = say(protect(serve(methods)), hello()).await.unwrap_err();
        assert_eq!(
            (got.code(), got.message(), got.details()),
            (code, "naïve 100%", &b"detail"[..])
        );

        use Code::*;
        let passing = [Unavailable, ResourceExhausted, DeadlineExceeded, Internal, DataLoss];
        assert_eq!(calls.len(), if passing.contains(&code) { 3 } else { 1 }, "{code:?}");
    }
}

#[tokio::test]
async fn pushback_and_retry_info_are_hints_and_a_bad_pushback_forbids_a_retry() {
    let hour = Some(Duration::from_secs(3_600));
    let busy = || Status::unavailable("busy");
    let info =
        Status::with_error_details(Code::Unavailable, "", ErrorDetails::with_retry_info(hour));
    for (status, expected) in [
        (with_pushback(busy(), "3600000"), (hour, Stop::WaitTooLong)),
        (info, (hour, Stop::WaitTooLong)),
        (with_pushback(busy(), "-1"), (None, Stop::ServerDeclined)),
        (with_pushback(busy(), "soon"), (None, Stop::ServerDeclined)),
    ] {
        let (methods, calls) = echo_unless(move |_| Some(Err(status.clone())));
        let failure = failure_of(say(protect(serve(methods)), hello()).await.unwrap_err());
        assert_eq!((failure.retry_after(), failure.stop().unwrap()), expected);
        assert_eq!(calls.len(), 1);
    }
}

#[tokio::test]
async fn details_that_are_not_base64_do_not_panic() {
    let broken = service_fn(async |_| {
        let response =
            Response::builder().header("grpc-status", "3").header("grpc-status-details-bin", "!");
        Ok(response.body(tonic::body::Body::empty()).unwrap())
    });
    assert_eq!(
        say(protect(serve(broken)), hello()).await.unwrap_err().code(),
        Code::InvalidArgument
    );
}

#[tokio::test]
async fn a_requests_timeout_covers_all_its_attempts() {
    let (methods, calls) = methods(|index, _| match index {
        0 => std::future::ready(Err(Status::unavailable(""))).boxed(),
        _ => std::future::pending().boxed(),
    });
    let mut request = tonic::Request::new(hello());
    request.set_timeout(ms(900));
    assert_eq!(
        say(protect(serve(methods)), request).await.unwrap_err().code(),
        Code::DeadlineExceeded
    );

    let micros = |(_, metadata): &(_, MetadataMap)| {
        metadata
            .get("grpc-timeout")
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches('u')
            .parse()
            .unwrap()
    };
    let told: Vec<u32> = calls.all().iter().map(micros).collect();
    assert!(told.len() == 2 && told[0] <= 900_000 && told[1] < told[0], "{told:?}");
}

#[tokio::test]
async fn a_call_that_is_not_repeatable_is_in_doubt_after_unavailable() {
    let (methods, calls) = echo_unless(|_| Some(Err(Status::unavailable("lost"))));
    let once = GrpcLayer::new(upstream("pay").effect(Effect::Once)).layer(serve(methods));
    assert!(failure_of(say(once, hello()).await.unwrap_err()).is_in_doubt());
    assert_eq!(calls.len(), 1);
}

#[tokio::test]
async fn a_server_stream_commits_at_its_first_message() {
    let (methods, calls) = echo_unless(|index| {
        let messages = (index > 0).then(|| Ok("first".to_owned()));
        // A message and an error that are ready together would leave the server as the error alone.
        let error =
            stream::once(tokio::time::sleep(ms(20)).map(|()| Err(Status::data_loss("gone"))));
        Some(Ok(stream::iter(messages).chain(error).boxed()))
    });
    let mut answers = converse(protect(serve(methods)), stream::iter([hello()])).await.unwrap();
    assert_eq!(answers.message().await.unwrap().unwrap(), "first");
    assert_eq!((answers.message().await.unwrap_err().code(), calls.len()), (Code::DataLoss, 2));
}

#[tokio::test]
async fn a_conversation_is_not_buffered_and_the_server_sees_the_caller_leave() {
    let (alive, mut gone) = mpsc::channel::<()>(1);
    let alive = Arc::new(Mutex::new(Some(alive)));
    let (methods, _) = methods(move |_, messages| {
        let alive = alive.lock().unwrap().take();
        let endless = messages.chain(stream::pending()).inspect(move |_| _ = alive.is_some());
        std::future::ready(Ok(endless.boxed())).boxed()
    });
    let (speak, mut spoken) = mpsc::unbounded_channel();
    speak.send(hello()).unwrap();
    let channel = protect(serve(methods));
    let mut answers =
        converse(channel.clone(), stream::poll_fn(move |cx| spoken.poll_recv(cx))).await.unwrap();
    for turn in ["one", "two"] {
        answers.message().await.unwrap().unwrap();
        speak.send(turn.to_owned()).unwrap();
    }
    assert_eq!(answers.message().await.unwrap().unwrap(), "two");

    drop((answers, speak));
    assert_eq!(gone.recv().await, None);
}

#[tokio::test]
async fn a_client_stream_is_never_sent_twice() {
    let (methods, calls) = echo_unless(|_| Some(Err(Status::unavailable(""))));
    let status =
        converse(protect(serve(methods)), stream::iter([hello(), hello()])).await.unwrap_err();
    assert_eq!((status.code(), calls.len()), (Code::Unavailable, 1));
}

#[tokio::test]
async fn a_stack_built_by_hand_goes_around_a_channel() {
    let (methods, calls) = echo_unless(|_| Some(in_trailers(Status::internal(""))));
    let inspected = |channel: Channel| {
        let channel = channel.map_request(|it: Request<Replay>| it.map(tonic::body::Body::new));
        InspectLayer::new(Dialect::http()).layer(channel)
    };
    let budget = Budget::builder().max_calls(2).build().unwrap();
    let spare = inspected(serve(echo_unless(|_| None).0));
    let channel = ServiceBuilder::new()
        .layer(RespondLayer::new())
        .layer(ReplayLayer::new())
        .layer(BudgetLayer::new().budget(&budget))
        .layer(FallbackLayer::new(Effect::Repeatable, "primary").then("spare", spare))
        .layer(RetryLayer::new(Effect::Repeatable).policy(quick_retries()))
        .layer(BreakerLayer::new("primary"))
        .service(inspected(serve(methods)));

    for _ in 0..2 {
        assert_eq!(say(channel.clone(), hello()).await.unwrap().into_inner(), "hello");
    }
    assert_eq!(say(channel, hello()).await.unwrap_err().code(), Code::ResourceExhausted);
    assert_eq!(calls.len(), 5);
}

#[tokio::test]
async fn an_http_status_with_no_grpc_status_maps_as_the_protocol_says() {
    for (status, code) in [
        (400, Code::Internal),
        (404, Code::Unimplemented),
        (500, Code::Unknown),
        (502, Code::Unavailable),
    ] {
        let proxy = tower::service_fn(move |_| {
            std::future::ready(http::Response::builder().status(status).body(String::new()))
        });
        let channel = GrpcLayer::new(upstream("primary")).layer(proxy);
        assert_eq!(say(channel, hello()).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn a_denial_of_this_call_is_never_answered_from_the_cache() {
    for code in [Code::PermissionDenied, Code::NotFound, Code::Unauthenticated] {
        let (methods, _) = echo_unless(move |_| Some(Err(Status::new(code, "no"))));
        let layer =
            GrpcLayer::new(upstream("primary")).fallback(|chain| chain.or_recall(crate::Remembers));
        let seen = say(layer.layer(serve(methods)), hello()).await.err().map(|it| it.code());
        assert_eq!(seen == Some(code), code != Code::Unauthenticated, "{code:?}");
    }
}

#[tokio::test]
async fn a_message_that_is_too_large_is_no_rate_limit() {
    let status = || {
        Status::resource_exhausted("grpc: received message larger than max (5000000 vs. 4194304)")
    };
    let (methods, calls) = echo_unless(move |_| Some(Err(status())));
    let failure = failure_of(say(protect(serve(methods)), hello()).await.unwrap_err());
    assert_eq!((failure.kind(), calls.len()), (Kind::InvalidRequest, 1));
}
