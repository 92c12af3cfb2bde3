//! The broker: members, rules, signing keys and publishing.

mod aws;
pub mod iam_policy;
pub mod keys;
pub mod publish;
