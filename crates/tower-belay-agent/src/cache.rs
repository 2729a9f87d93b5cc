use std::sync::Arc;
use std::time::Duration;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use serde::Serialize;
use tokio::time::Instant;
use tower_belay::fallback::Memory;
use tower_belay::{Budget, Run};

use crate::toolbox::VALUE;
use crate::util::{canonical, digest, opaque_debug};

/// A bounded cache of good answers, to serve when every backend has failed.
///
/// Give it to [`FallbackLayer::or_recall`](tower_belay::FallbackLayer::or_recall) or
/// [`Tool::or_recall`](crate::Tool::or_recall). An answer from it is labelled with its age.
///
/// ```
/// use std::time::Duration;
/// use tower_belay::{Effect, FallbackLayer};
/// use tower_belay_agent::LastGood;
///
/// #[derive(Clone, serde::Serialize)]
/// struct Query { tenant: String, text: String }
///
/// let cache = LastGood::new(10_000, Duration::from_secs(3_600), |it: &Query| it.tenant.clone())
///     .similar(0.9, |a, b| if a.text.eq_ignore_ascii_case(&b.text) { 1.0 } else { 0.0 });
/// let fallback = FallbackLayer::<Query, String>::new(Effect::Repeatable, "web").or_recall(cache);
/// ```
pub struct LastGood<Req, Res> {
    /// By caller, and by the request's digest.
    answers: Cache<(String, String), Arc<Kept<Req, Res>>>,
    max_age: Duration,
    caller: Box<dyn Fn(&Req) -> String + Send + Sync>,
    similar: Option<(f64, Similarity<Req>)>,
}

type Similarity<Req> = Box<dyn Fn(&Req, &Req) -> f64 + Send + Sync>;

struct Kept<Req, Res> {
    request: Req,
    answer: Res,
    at: Instant,
}

opaque_debug!(LastGood<Req, Res>);

impl<Req: Send + Sync + 'static, Res: Send + Sync + 'static> LastGood<Req, Res> {
    /// Keeps the latest `capacity` answers, and serves none older than `max_age`.
    ///
    /// `caller` says whose request it is. No answer is ever served to another caller, to another
    /// [tenant](Run::tenant), or under another [value](crate::ToolContext::value) for the tools.
    pub fn new(
        capacity: u64,
        max_age: Duration,
        caller: impl Fn(&Req) -> String + Send + Sync + 'static,
    ) -> Self {
        let answers =
            Cache::builder().max_capacity(capacity).eviction_policy(EvictionPolicy::lru());
        Self { answers: answers.build(), max_age, caller: Box::new(caller), similar: None }
    }

    /// Failing the same request, serves the most similar one that scores at least `threshold`.
    /// That scans the cache, so keep `score` cheap.
    #[must_use]
    pub fn similar(
        self,
        threshold: f64,
        score: impl Fn(&Req, &Req) -> f64 + Send + Sync + 'static,
    ) -> Self {
        Self { similar: Some((threshold, Box::new(score))), ..self }
    }
}

impl<Req: Serialize, Res> LastGood<Req, Res> {
    fn key(&self, request: &Req) -> Option<(String, String)> {
        let tenants =
            Run::current().map(|run| Vec::from_iter(run.budgets().filter_map(Budget::tenant)));
        let caller = (
            (self.caller)(request),
            tenants.unwrap_or_default(),
            VALUE.try_with(Clone::clone).ok(),
        );
        Some((digest(&canonical(&caller).ok()?), digest(&canonical(request).ok()?)))
    }
}

impl<Req, Res> Memory<Req, Res> for LastGood<Req, Res>
where
    Req: Serialize + Clone + Send + Sync + 'static,
    Res: Clone + Send + Sync + 'static,
{
    fn keep(&self, request: &Req, answer: &Res) {
        let Some(key) = self.key(request) else { return };
        let kept = Kept { request: request.clone(), answer: answer.clone(), at: Instant::now() };
        self.answers.insert(key, Arc::new(kept));
    }

    fn recall(&self, request: &Req) -> Option<(Res, Duration)> {
        let key = self.key(request)?;
        let fresh = |kept: &Arc<Kept<Req, Res>>| kept.at.elapsed() <= self.max_age;
        // Evictions are lazy; this makes what is served independent of when they last ran.
        self.answers.run_pending_tasks();
        let kept = self.answers.get(&key).filter(fresh).or_else(|| {
            let (threshold, score) = self.similar.as_ref()?;
            let own = self.answers.iter().filter(|(other, kept)| other.0 == key.0 && fresh(kept));
            let scored = own.map(|(_, kept)| (score(request, &kept.request), kept));
            let best =
                scored.filter(|(score, _)| score >= threshold).max_by(|a, b| a.0.total_cmp(&b.0));
            Some(best?.1)
        })?;
        Some((kept.answer.clone(), kept.at.elapsed()))
    }
}
