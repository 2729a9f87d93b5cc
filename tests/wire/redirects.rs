//! A payment that is answered with a redirect has been made, whatever the next hop says.

use tower_belay::{Effect, Kind, Stack};

use crate::*;

/// A bank that pays, and sends the caller on to `receipt`.
async fn bank(receipt: &str) -> Provider {
    provider([Reply::status(303).header("location", receipt)]).await
}

#[tokio::test]
async fn it_is_not_made_again_when_the_receipt_is_throttled_or_unreachable() {
    let (throttled, (_socket, dead)) = (provider([Reply::status(429)]).await, refusing());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for (receipt, kind) in
        [(throttled.url("/receipt"), Kind::RateLimited), (dead, Kind::Unreachable)]
    {
        let (plain, layered) = (bank(&receipt).await, bank(&receipt).await);

        let stack = Stack::new(Effect::Once).retry(quick_retries()).named("bank");
        let pay = || async {
            anyhow::Ok(client.post(plain.url("/pay")).send().await?.error_for_status()?)
        };
        let of_function = stack.call(pay).await.unwrap_err();

        let protected = ClientLayer::new(web()).layer(Reqwest::from(client.clone()));
        let of_client = protected.send(post(&layered.url("/pay"), "5")).await.unwrap_err();

        for (bank, failure) in [(&plain, of_function), (&layered, of_client)] {
            assert_eq!(
                (bank.requests().len(), failure.kind(), failure.is_in_doubt()),
                (1, kind, true)
            );
        }
    }
}

#[tokio::test]
async fn a_client_that_follows_no_redirects_knows_that_it_never_connected() {
    let (_socket, dead) = refusing();
    let transport = Reqwest::without_redirects(reqwest::Client::builder().no_proxy()).unwrap();
    let failure =
        ClientLayer::new(web()).layer(transport).send(post(&dead, "5")).await.unwrap_err();
    assert_eq!((failure.attempts(), failure.is_in_doubt()), (3, false));
}
