//! `belay demo`.

mod mcp;
mod models;

pub(crate) use self::mcp::serve;

pub(crate) async fn run(out: &mut impl std::io::Write) -> anyhow::Result<()> {
    models::run(out).await?;
    mcp::run(out).await
}
