//! The scenarios in which callers compete for room.

use std::collections::HashMap;

use super::*;

impl Trial {
    /// 300 conversations make twelve calls a second for ten minutes, on three keys that each take
    /// five. The first key expires halfway.
    pub(crate) async fn three_keys(&mut self) -> Figures {
        const HALF: f64 = 300.0;
        let limit = (ALWAYS, Trouble::Throttle(5.0));
        let expiry = (HALF..f64::MAX, Trouble::Fail(1.0, Fault::ExpiredKey));
        let service = self.protect(
            Job::Interactive,
            vec![vec![expiry, limit.clone()], vec![limit.clone()], vec![limit]],
        );
        let (turns, mut calls) = (Arc::new(Mutex::new(Vec::new())), Vec::new());
        while self.started.elapsed().as_secs_f64() < 2.0 * HALF {
            let (conversation, turns) = (self.random.random_range(0..300), turns.clone());
            let (ask, started) =
                (Ask { id: calls.len() as u64, filtered: false, conversation }, self.started);
            let note = move |answer: Answer| {
                turns.lock().expect("no panic").push((
                    conversation,
                    answer.by,
                    started.elapsed().as_secs_f64(),
                ));
                answer
            };
            calls.push(tokio::spawn(self.record(service.clone().map_response(note).oneshot(ask))));
            sleep(Duration::from_secs_f64(-(1.0 - self.random.random::<f64>()).ln() / 12.0)).await;
        }
        join_all(calls).await;

        // A conversation's member is the one that answered most of its turns while all were well.
        let (turns, mut counts) = (turns.lock().expect("no panic"), HashMap::<_, [u32; 3]>::new());
        for (conversation, by, _) in turns.iter().filter(|(.., time)| *time < HALF) {
            counts.entry(conversation).or_default()[*by] += 1;
        }
        let home =
            |conversation| (0..3).max_by_key(|at| counts.get(conversation).map(|it| it[*at]));
        let with_home = turns
            .iter()
            .filter(|(conversation, _, time)| *time < HALF || home(conversation) != Some(0));
        let strayed =
            with_home.clone().filter(|(conversation, by, _)| home(conversation) != Some(*by));
        let served = turns
            .iter()
            .filter(|(_, by, time)| *by != 0 && (HALF + 10.0..2.0 * HALF).contains(time));
        vec![
            (
                "% of the other keys' capacity unused",
                100.0 - served.count() as f64 * 10.0 / (HALF - 10.0),
            ),
            (
                "% of turns away from a healthy member",
                100.0 * strayed.count() as f64 / with_home.count() as f64,
            ),
        ]
    }

    /// A batch of 400 calls floods a backend that takes eight at a time, while a person makes 20.
    pub(crate) async fn flood(&mut self) -> Figures {
        let run = || Run::builder().build().expect("no limits");
        let mut service = self.protect(Job::Interactive, vec![vec![]]);
        if self.contender == Contender::Unprotected {
            // The backend has a queue of its own.
            service = boxed(tower::limit::ConcurrencyLimit::new(service, 8));
        }
        let batch = run().scope(join_all((0..400).map(|id| self.call(&service, id, false))));
        let person = run().scope(async {
            let mut slowest = Duration::ZERO;
            for id in 400..420 {
                sleep(Duration::from_millis(500)).await;
                let began = Instant::now();
                self.call(&service, id, false).await;
                slowest = slowest.max(began.elapsed());
            }
            slowest
        });
        vec![("s for the person's slowest call", tokio::join!(batch, person).1.as_secs_f64())]
    }
}
