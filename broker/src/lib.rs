//! The broker: members, rules, signing keys and publishing.
