//! The admission webhook and the reconcilers in its pod.
