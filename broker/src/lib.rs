//! The broker: one issuer for a fleet of clusters.
//!
//! [`config`] reads its file, and `domain` loads the keys that the file names. An `exchange`
//! then asks `members` who is calling, `rules` and `session` what they may have, and STS for
//! it. [`keys`], [`publish`] and [`iam_policy`] serve the commands that look after the issuer.

pub mod aws;
pub mod config;
mod domain;
mod exchange;
pub mod iam_policy;
pub mod keys;
mod members;
mod metrics;
pub mod publish;
mod routes;
mod rules;
mod server;
mod session;
mod tags;

pub use domain::Summary;
pub use server::{BrokerArgs, BrokerError};
