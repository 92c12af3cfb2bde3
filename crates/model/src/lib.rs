//! ARNs, associations, the resolver and error codes, with no I/O.
