//! The custom resources, and what the servers share of the Kubernetes API.
