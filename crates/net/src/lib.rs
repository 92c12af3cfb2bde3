//! Bounded HTTP serving, TLS, outbound HTTP and a server's life cycle.
