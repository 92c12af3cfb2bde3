//! The parts of an association that shape a pod's spec.

use crate::Region;
use crate::text::word_enum;

word_enum! {
    /// How credentials reach a pod.
    Mode {
        /// From the credserver on its node.
        Node = "node",
        /// From a sidecar on its own loopback.
        Sidecar = "sidecar",
        /// Its SDK calls STS itself, as with IRSA.
        WebIdentity = "web-identity",
    }
}

word_enum! {
    /// Whose token STS sees.
    Via {
        /// The pod's own.
        Direct = "direct",
        /// The broker's.
        Broker = "broker",
    }
}

/// What the webhook needs to know. A refused association has one too, as far as it could be
/// read, so that its pods still ask podcred and hear the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// `None` leaves it to the pod and the install.
    pub mode: Option<Mode>,
    /// The association's, else the install's.
    pub via: Via,
    /// `None` leaves it to the install.
    pub region: Option<Region>,
    /// The audience of the pod's projected token.
    pub audience: String,
    /// IRSA's `token-expiration`, in seconds, at least the 600 that Kubernetes demands.
    pub token_expiration: Option<u32>,
    /// IRSA's `sts-regional-endpoints`.
    pub regional_sts: Option<bool>,
}
