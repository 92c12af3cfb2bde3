//! The credential server, on a node or as a sidecar.

pub mod address;
