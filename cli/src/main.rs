//! Short-lived AWS credentials for Kubernetes pods, in any account, on any cluster.

fn main() {}
