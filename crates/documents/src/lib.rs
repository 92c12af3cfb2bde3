//! Reads the YAML and JSON files that people write.
