//! `podcred credserver`.

use podcred_credserver::NodeArgs;

use crate::output::Outcome;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  podcred credserver --cluster-name prod-blue --node-name \"$NODE\" --sts-region eu-west-1"
)]
pub(crate) struct Args {
    #[command(flatten)]
    server: NodeArgs,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<Outcome> {
    args.server.run().await?;
    Ok(Outcome::Good)
}
