//! The admission webhook and the reconcilers in its pod.
//!
//! The core has no I/O: a [`Ruling`] says what the cluster wants for a service account, an
//! [`Injector`] turns that and a [`Pod`] into a JSON patch, and [`inspect`] judges a pod that
//! already exists. [`run`] puts a server, certificates and the leader's reconcilers round it.

mod admission;
mod args;
mod caches;
mod certificates;
mod choices;
mod inject;
pub mod inspect;
mod metrics;
pub mod names;
mod patch;
mod pod;
mod reconcile;
mod ruling;
mod server;
mod start;
#[cfg(test)]
mod testing;

pub use args::WebhookArgs;
pub use inject::{
    CredentialsUri, InjectArgs, Injector, Mutation, Request, SettingsError, SidecarArgs,
    WorkloadError,
};
pub use pod::Pod;
pub use ruling::Ruling;
pub use start::{StartError, run};
