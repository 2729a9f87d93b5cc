use tokio::sync::mpsc;
use tonic::Code;
use tower::ServiceExt;
use tower_belay::{Kind, Run};
use tower_belay_http::{Error, Replay, Server as Guarded, ServerLayer};

use super::*;

fn guard(layer: ServerLayer, methods: Methods) -> Guarded {
    layer
        .stack(quick)
        .layer(methods.map_request(|it: Request<Replay>| it.map(tonic::body::Body::new)))
}

fn repeatable() -> ServerLayer {
    ServerLayer::new("api").effect(Effect::Repeatable)
}

#[tokio::test]
async fn two_hops_over_a_dead_backend_make_three_requests() {
    let (dead, calls) = echo_unless(|_| Some(Err(Status::unavailable("down"))));
    let mut next = protect(serve(dead));
    for _ in 0..2 {
        let (relay, _) = methods(move |_, messages| {
            say(next.clone(), hello()).map(|it| it.map(|_| messages)).boxed()
        });
        next = protect(serve(guard(repeatable(), relay)));
    }
    assert_eq!((say(next, hello()).await.unwrap_err().code(), calls.len()), (Code::Unavailable, 3));
}

#[tokio::test]
async fn a_repeatable_method_is_handled_again() {
    let (flaky, calls) =
        echo_unless(|index| (index == 0).then(|| in_trailers(Status::internal(""))));
    assert_eq!(
        say(serve(guard(repeatable(), flaky)), hello()).await.unwrap().into_inner(),
        "hello"
    );
    assert_eq!(calls.len(), 2);
}

#[tokio::test]
async fn by_default_retrying_is_left_to_the_client_and_the_breaker_still_opens() {
    let (failing, calls) = echo_unless(|_| Some(Err(Status::unavailable("down"))));
    let server = serve(guard(ServerLayer::new("api").stack(classic), failing));
    for expected in 1..=5 {
        let status = say(server.clone(), hello()).await.unwrap_err();
        assert_eq!((status.message(), calls.len()), ("down", expected));
        assert!(status.metadata().get("grpc-retry-pushback-ms").is_none());
    }
    let refused = say(server, hello()).await.unwrap_err();
    let pushback = refused.metadata().get("grpc-retry-pushback-ms").unwrap().to_str().unwrap();
    assert_eq!((refused.code(), calls.len()), (Code::Unavailable, 5));
    assert!((1..=30_000).contains(&pushback.parse::<i32>().unwrap()));
}

#[tokio::test]
async fn a_handler_can_use_the_question_mark() {
    for (kind, code) in [
        (Kind::BudgetExhausted, Code::ResourceExhausted),
        (Kind::CircuitOpen, Code::Unavailable),
        (Kind::Timeout, Code::DeadlineExceeded),
        (Kind::ContextOverflow, Code::InvalidArgument),
        (Kind::Auth, Code::Internal),
    ] {
        let (failing, _) = echo_unless(move |_| Some(Err(Error::from(Failure::new(kind)).into())));
        assert_eq!(
            say(serve(guard(repeatable(), failing)), hello()).await.unwrap_err().code(),
            code
        );
    }
}

#[tokio::test]
async fn a_method_that_is_refused_halfway_or_runs_out_of_room_is_not_called_again() {
    let throttled = Failure::new(Kind::RateLimited).with_retry_after(ms(1));
    for status in [Error::from(throttled).into(), Status::resource_exhausted("disk full")] {
        let (failing, calls) = echo_unless(move |_| Some(Err(status.clone())));
        let once = GrpcLayer::new(upstream("primary").effect(Effect::Once));
        let client = once.layer(serve(guard(ServerLayer::new("api"), failing)));

        let status = say(client, hello()).await.unwrap_err();
        assert_eq!((status.code(), calls.len()), (Code::ResourceExhausted, 1));
        assert!(Failure::from(BoxError::from(status)).is_in_doubt());
    }
}

#[tokio::test]
async fn the_callers_timeout_is_the_runs_deadline() {
    let (methods, _) = methods(|_, _| {
        let left =
            Run::current().unwrap().budget().deadline().unwrap() - tokio::time::Instant::now();
        std::future::ready(Ok(stream::iter([Ok(left.as_secs().to_string())]).boxed())).boxed()
    });
    let mut request = tonic::Request::new(hello());
    request.set_timeout(Duration::from_secs(100));
    let left = say(serve(guard(ServerLayer::new("api"), methods)), request).await.unwrap();
    assert!((80..100).contains(&left.into_inner().parse::<u8>().unwrap()));
}

#[tokio::test]
async fn a_handler_is_timed_only_once_it_has_its_whole_request() {
    let (count_then_hang, _) = methods(|index, messages| {
        Box::pin(async move {
            let count = messages.count().await;
            if index > 0 {
                std::future::pending::<()>().await;
            }
            Ok(stream::iter([Ok(count.to_string())]).boxed())
        })
    });
    let server = serve(guard(ServerLayer::new("api").timeout(ms(50)), count_then_hang));

    let (speak, mut spoken) = mpsc::unbounded_channel();
    let upload = tokio::spawn(converse(
        protect(server.clone()),
        stream::poll_fn(move |cx| spoken.poll_recv(cx)),
    ));
    for _ in 0..3 {
        speak.send(hello()).unwrap();
        tokio::time::sleep(ms(50)).await;
    }
    drop(speak);
    assert_eq!(upload.await.unwrap().unwrap().message().await.unwrap().unwrap(), "3");
    assert_eq!(say(server, hello()).await.unwrap_err().code(), Code::DeadlineExceeded);
}

#[tokio::test]
async fn the_layer_fits_tonics_own_server_builder() {
    use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
    let channel = channel(format!("http://{}", incoming.local_addr().unwrap()));
    let (_reporter, health) = tonic_health::server::health_reporter();
    let router = Server::builder().layer(ServerLayer::new("api")).add_service(health);
    tokio::spawn(router.serve_with_incoming(incoming));

    let mut client = HealthClient::new(protect(channel));
    assert_eq!(client.check(HealthCheckRequest::default()).await.unwrap().into_inner().status, 1);
    let mut watch = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status, 1);
}
