//! The broker's own access to AWS: the SDK's default chain, which does not depend on podcred.

use std::error::Error;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_kms::error::ProvideErrorMetadata;
use podcred_net::Outbound;
use tokio::sync::OnceCell;

/// AWS's configuration, read on first use, so that a broker with file keys never looks for it.
pub(crate) struct Aws {
    outbound: Outbound,
    loaded: OnceCell<SdkConfig>,
}

impl Aws {
    pub(crate) fn new(outbound: Outbound) -> Self {
        Self {
            outbound,
            loaded: OnceCell::new(),
        }
    }

    /// The configuration for `region`, or else for the user's default region.
    pub(crate) async fn config(&self, region: Option<&str>) -> SdkConfig {
        let load = || {
            let loader = aws_config::defaults(BehaviorVersion::latest());
            Box::pin(loader.http_client(self.outbound.aws_http_client()).load())
        };
        let config = self.loaded.get_or_init(load).await;
        match region {
            Some(region) => config
                .to_builder()
                .region(Region::new(region.to_owned()))
                .build(),
            None => config.clone(),
        }
    }
}

/// What AWS said or, if it was never reached, why not.
pub(crate) fn reason(error: &(impl ProvideErrorMetadata + Error)) -> String {
    match error.code() {
        Some(code) if code.starts_with("AccessDenied") => format!(
            "{code}: {}; `podcred iam-policy` prints what a broker needs",
            error.message().unwrap_or_default()
        ),
        Some(code) => format!("{code}: {}", error.message().unwrap_or_default()),
        None => causes(error),
    }
}

/// The whole chain, since the SDK's outermost error says only "dispatch failure".
pub(crate) fn causes(error: &dyn Error) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(": ")
}
