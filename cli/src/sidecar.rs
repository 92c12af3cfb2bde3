//! `podcred sidecar`.

use podcred_credserver::SidecarArgs;

use crate::output::Outcome;

#[derive(clap::Args)]
#[command(
    after_help = "The webhook adds this container to a pod in sidecar mode.\n\n\
                        Example:\n  podcred sidecar --role-arn arn:aws:iam::222222222222:role/api \\\n    \
                        --token-file /var/run/pod/token --auth-token-file /var/run/shared/secret"
)]
pub(crate) struct Args {
    #[command(flatten)]
    server: SidecarArgs,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<Outcome> {
    args.server.run().await?;
    Ok(Outcome::Good)
}
