//! The audit log: its format, its writer and its readers.
