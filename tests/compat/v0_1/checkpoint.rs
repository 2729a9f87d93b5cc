use futures_util::stream;
use tower::BoxError;
use tower_belay::{Effect, Kind, Limit, Role, Run};
use tower_belay_agent::checkpoint::{self, Checkpoint, SqliteStore};
use tower_belay_agent::{Batch, Status};

/// Each step's input was its own name, and every kind of row is there.
#[tokio::test]
async fn an_unfinished_run_opens_whole() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("copy.db");
    std::fs::write(&path, include_bytes!("checkpoint.db"))?;
    let (store, run) = (SqliteStore::open(path).await?, Run::builder().build()?);
    let runs: Vec<_> =
        checkpoint::list(&store).await?.into_iter().map(|it| (it.name, it.finished)).collect();
    assert_eq!(runs, [("finished".into(), true), ("night".into(), false)]);

    let checkpoint = Checkpoint::open(store, "night", &run).await?;
    assert_eq!([Limit::Tokens, Limit::Money].map(|what| run.budget().spent(what)), [30, 7]);
    assert_eq!(checkpoint.in_doubt().await?, ["cut off", "lost"]);

    let names =
        ["answered", "rescued", "default", "failed", "keyed", "not done", "cut off", "lost"];
    let effect =
        |name: &&str| if *name == "keyed" { Effect::keyed("new key") } else { Effect::Once };
    let work = async |_| Ok(Checkpoint::key().as_deref().unwrap_or("redone").to_owned().into());
    let report = Batch::new(effect)
        .checkpoint(&checkpoint)
        .run(stream::iter(names.map(|it| (it, it))), work)
        .await?;

    let values: Vec<_> = report.items.iter().filter_map(|item| item.value()).collect();
    assert_eq!(values, ["blåbær", "spare's", "redone", "redone", "first key", "redone"]);
    let rescued = report.items[1].provenance().ok_or("no provenance")?;
    assert_eq!((rescued.role(), rescued.passed_over()[0].kind()), (Role::Backup, Kind::Auth));
    assert_eq!([report.items[6].status(), report.items[7].status()], [Status::InDoubt; 2]);
    Ok(())
}
