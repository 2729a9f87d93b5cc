//! Writes a layer that stands beside tower-belay's own: `cargo run --example own_layer`.

mod layer;

use tower::{ServiceBuilder, ServiceExt};
use tower_belay::{Attempt, BreakerLayer, Effect, Events, Failure, Kind, Settlement};

use crate::layer::SecondChanceLayer;

/// Refuses the first attempt's key, and answers the second with a stream.
async fn model(_prompt: &str) -> Result<Settlement, Failure> {
    match Attempt::current().number() {
        1 => Err(Failure::new(Kind::Auth).with_message("the token has expired")),
        _ => Ok(Settlement::defer()),
    }
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let events = Events::new().listen(|event| println!("event: {}", event.what()));
    let second_chance = SecondChanceLayer::new(Effect::Repeatable, events.clone());
    let model = ServiceBuilder::new()
        .layer(&second_chance)
        .layer(BreakerLayer::new("model").events(events))
        .service_fn(model);

    let stream = model.oneshot("Norway's capital?").await?;
    println!("responses still arriving: {}", second_chance.open());
    stream.succeed(None);
    println!("responses still arriving: {}", second_chance.open());
    Ok(())
}
