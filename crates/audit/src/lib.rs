//! The audit log: its format, its writer and its readers.
//!
//! A server describes what happened as an [`Entry`] and hands it to its [`Audit`], which numbers
//! it and writes it as one JSON line. The `podcred audit` commands [`read`] those lines back.

mod entry;
pub mod read;
mod writer;

pub use entry::{Component, Entry, Event, Process};
pub use writer::{Audit, AuditArgs, AuditUnavailable, MemoryLog, OpenError, Repeats};
