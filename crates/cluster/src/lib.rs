//! The custom resources, and what the servers share of the Kubernetes API.
//!
//! An [`Index`] holds what the resolver needs. [`watch`] fills it from a cluster, and
//! [`Manifests`] from files. [`Facts`] is one consistent read, for when a watch may lag.

mod args;
mod associations_file;
mod events;
mod facts;
mod index;
mod kinds;
mod lean;
mod manifests;
mod table;
mod watch;

pub use args::{ClusterArgs, ConnectError, ResolverArgs, connect};
pub use associations_file::AssociationsFile;
pub use events::{Events, pod_reference};
pub use facts::{ApiError, Facts};
pub use index::{Account, Index, Namespace, SharedIndex};
pub use kinds::{
    AssociationStatus, ClusterIamRoleAssociation, ClusterIamRoleAssociationSpec,
    IamRoleAssociation, IamRoleAssociationSpec, crds,
};
pub use lean::{LeanAssociation, LeanClusterAssociation, Metadata, WithSpec, lean_metadata};
pub use manifests::{Manifests, Object};
pub use table::{Change, Key, Table};
pub use watch::watch;
