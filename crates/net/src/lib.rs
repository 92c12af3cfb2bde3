//! Bounded HTTP serving, TLS, outbound HTTP and a server's life cycle.
//!
//! A process makes one [`Lifecycle`], binds its [`Listeners`], and runs a [`Server`] and
//! [`serve_admin`] on them until the life cycle stops. It calls out through one [`Outbound`].

mod admin;
mod aws;
mod body;
mod connections;
mod file;
mod handover;
mod lifecycle;
mod listener;
mod outbound;
mod proxy;
mod server;
mod socket;
#[cfg(test)]
mod tests;
mod tls;

pub use admin::{probe, registry, serve_admin, serve_probe};
pub use body::{BodyError, read_body};
pub use file::{FileError, FileWatch, read_file};
pub use handover::Listeners;
pub use lifecycle::{Guard, Lifecycle};
pub use listener::{ListenError, Listener, is_local};
pub use outbound::{Outbound, OutboundArgs, OutboundError, Target};
pub use server::{Limits, Server};
pub use tls::{ServerTls, TlsError};
