//! `podcred webhook`.

use podcred_webhook::WebhookArgs;

use crate::output::Outcome;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  \
    podcred webhook --cluster-name prod-blue --tls-cert tls.crt --tls-key tls.key --default-region eu-west-1")]
pub(crate) struct Args {
    #[command(flatten)]
    webhook: WebhookArgs,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<Outcome> {
    podcred_webhook::run(args.webhook).await?;
    Ok(Outcome::Good)
}
