//! Programs written against 0.2.0, and files that it wrote. The proxy's tests accept `belay.toml`.

mod edges;
mod layers;
mod stored;
mod ticket;

#[tokio::test]
async fn a_ticket_on_sqlite_opens_whole() -> Result<(), tower::BoxError> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("copy.db");
    std::fs::write(&path, include_bytes!("ticket.db"))?;
    ticket::opens_whole(tower_belay_agent::checkpoint::SqliteStore::open(path).await?).await
}
