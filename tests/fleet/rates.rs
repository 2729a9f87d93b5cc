use tower_belay::{AdmissionLayer, AdmissionPolicy, Failure};

use crate::*;

#[tokio::test]
#[ignore = "needs redis-server"]
async fn nodes_split_a_rate_by_need_and_keep_to_even_shares_without_redis() {
    let mut redis = Redis::start().await;
    let fleets = [join(&redis.url).await, join(&redis.url).await];
    let policy = AdmissionPolicy::builder().requests_per_minute(600).build().unwrap();
    let nodes = [(); 2].map(|()| AdmissionLayer::new("model", policy));
    let keep_busy = |node: usize| {
        let service = nodes[node].layer(tower::service_fn(async |()| Ok::<_, Failure>(())));
        tokio::spawn(async move { while service.clone().oneshot(()).await.is_ok() {} })
    };
    let percentages = || nodes.each_ref().map(|node| (node.handle().share() * 100.0).round() as u8);
    fleets.iter().zip(&nodes).for_each(|(fleet, node)| fleet.share_rates(&node.handle()));

    let (_first, second) = (keep_busy(0), keep_busy(1));
    eventually(async || percentages() == [50, 50]).await;
    second.abort();
    eventually(async || percentages() == [95, 5]).await;
    redis.kill();
    eventually(async || percentages() == [50, 50]).await;
    redis.restart().await;
    fleets[1].shutdown().await;
    eventually(async || percentages()[0] == 100).await;
}
