//! Writes IAM trust policies, and explains why one refuses a token.
