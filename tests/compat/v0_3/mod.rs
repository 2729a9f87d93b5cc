//! A program written against 0.3.0, and files that it wrote. The proxy's tests accept `belay.toml`.

mod jobs;

use tower::BoxError;
use tower_belay::Limit;
use tower_belay_agent::checkpoint::SqliteStore;
use tower_belay_fleet::{LocalBudgets, Notes, Period};

#[tokio::test]
async fn jobs_on_sqlite_open_whole() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("copy.db");
    std::fs::write(&path, include_bytes!("jobs.db"))?;
    jobs::open_whole(SqliteStore::open(path).await?).await
}

#[tokio::test]
async fn a_state_file_and_its_notes_open_whole() -> Result<(), BoxError> {
    let folder = tempfile::tempdir()?;
    let [spend, notes] = ["spend.json", "notes"].map(|it| folder.path().join(it));
    std::fs::write(&spend, include_bytes!("spend.json"))?;
    std::fs::write(&notes, include_bytes!("spend.json.notes"))?;

    let budget = LocalBudgets::open(spend)?.budget("acme", Period::Forever).build()?;
    assert_eq!(budget.spent(Limit::Tokens), 120);
    let texts = Notes::open(notes)?.get(&["kept".into(), "forgotten".into()]).await?;
    assert_eq!(texts, [Some("two\nlines".into()), None]);
    Ok(())
}
