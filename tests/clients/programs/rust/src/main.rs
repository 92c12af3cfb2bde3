//! The Rust SDK or, given the argument `object_store`, that crate. See ../../matrix.py.

use std::error::Error;

use aws_config::BehaviorVersion;
use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3Builder;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    if std::env::args().any(|argument| argument == "object_store") {
        let store = AmazonS3Builder::from_env()
            .with_bucket_name("sandbox")
            .with_allow_http(true)
            .build()?;
        answer_each_line(async || {
            let body = store.get(&"whoami".into()).await?.bytes().await?;
            Ok(String::from_utf8(body.into())?)
        })
        .await;
    } else {
        let config = aws_config::load_defaults(BehaviorVersion::latest()).await;
        let sts = aws_sdk_sts::Client::new(&config);
        answer_each_line(async || {
            let identity = sts.get_caller_identity().send().await?;
            Ok(identity.arn.unwrap_or_default())
        })
        .await;
    }
    Ok(())
}

async fn answer_each_line(who_am_i: impl AsyncFn() -> Result<String, Box<dyn Error>>) {
    for _ in std::io::stdin().lines() {
        match who_am_i().await {
            Ok(arn) => println!("{arn}"),
            Err(error) => {
                let chain = std::iter::successors(Some(&*error), |&error| error.source());
                let causes: Vec<_> = chain.map(ToString::to_string).collect();
                println!("error: {}", causes.join(": ").replace('\n', " "));
            }
        }
    }
}
