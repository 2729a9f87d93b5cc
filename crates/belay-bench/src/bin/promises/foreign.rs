//! Other people's layers, which know nothing of ours.

use std::sync::{Arc, Mutex};

use tokio::time::{Instant, sleep};
use tower::buffer::Buffer;
use tower::{Service, ServiceExt, service_fn};
use tower_belay::{Failure, Run};

use crate::program::Foreign;
use crate::world::{Boxed, OnDrop, World, around, millis};

pub(crate) fn wrap(layer: Foreign, inner: Boxed, world: &World) -> Boxed {
    match layer {
        Foreign::Awaits => Boxed::new(service_fn(move |request| {
            let call = inner.clone().oneshot(request);
            async move {
                sleep(millis(7)).await;
                (call.await, sleep(millis(7)).await).0
            }
        })),
        Foreign::Buffer => Boxed::new(Buffer::new(inner, 64)),
        Foreign::CarriedSpawn => spawning(inner, world.clone()),
        Foreign::CachesFailures => caching(inner, world.clone()),
        Foreign::ThroughAnyhow => Boxed::new(inner.map_err(|error| {
            anyhow::Error::new(Failure::from(error)).context("on the way up").into()
        })),
    }
}

/// Makes each call in a task of its own, which goes on when its caller leaves.
fn spawning(inner: Boxed, world: World) -> Boxed {
    Boxed::new(service_fn(move |request| {
        let (call, world) = (inner.clone().oneshot(request), world.clone());
        async move {
            let task = tokio::spawn(Run::carry(call));
            // Nobody outside can know what a task that is left behind goes on to do.
            let state = task.abort_handle();
            let _left = OnDrop(|| world.state().all_is_certain &= state.is_finished());
            task.await?
        }
    }))
}

/// Answers every request with the latest failure, for five seconds after it.
fn caching(inner: Boxed, world: World) -> Boxed {
    let cache = Arc::new(Mutex::new(None::<(Instant, Failure)>));
    around(inner, move |inner, request| {
        world.step();
        let (cache, now) = (cache.clone(), Instant::now());
        let cached = cache.lock().expect("no holder panics").clone();
        if let Some((_, failure)) = cached.filter(|(until, _)| now < *until) {
            return Box::pin(std::future::ready(Err(failure.into())));
        }
        let call = inner.call(request);
        Box::pin(async move {
            call.await.map_err(|error| {
                let (until, failure) = (Instant::now() + millis(5_000), Failure::from(error));
                *cache.lock().expect("no holder panics") = Some((until, failure.clone()));
                failure.into()
            })
        })
    })
}
