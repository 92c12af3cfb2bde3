//! `podcred probe`.

use crate::output::Outcome;

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(crate) async fn run(_: Args) -> anyhow::Result<Outcome> {
    anyhow::bail!("this command is not built yet")
}
