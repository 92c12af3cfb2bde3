//! Verifies service account tokens against a cluster's keys.
