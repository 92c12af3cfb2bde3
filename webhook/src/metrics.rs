//! Every metric of the webhook's process.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Label = [(&'static str, &'static str); 1];

/// Clones share their values.
#[derive(Clone, Debug)]
pub(crate) struct Metrics {
    pub admissions: Labelled<Counter>,
    pub admission_seconds: Histogram,
    pub fresh_reads: Labelled<Counter>,
    pub certificate_expiry: Family<Vec<(&'static str, &'static str)>, Gauge>,
    pub leader: Gauge,
    pub pods: Labelled<Gauge>,
    pub pod_problems: Labelled<Counter>,
    pub evictions: Labelled<Counter>,
    pub taints_lifted: Counter,
}

impl Metrics {
    pub(crate) fn new(registry: &mut Registry) -> Self {
        let metrics = Self {
            admissions: Labelled::new("result", &["injected", "unchanged", "no_role", "error"]),
            // From 0.1 ms to 6.5 s.
            admission_seconds: Histogram::new(exponential_buckets(0.0001, 4.0, 9)),
            fresh_reads: Labelled::new("result", &["ok", "failed", "over_budget"]),
            certificate_expiry: Family::default(),
            leader: Gauge::default(),
            pods: Labelled::new("state", &["injected", "missed", "shadowed", "no_role"]),
            pod_problems: Labelled::new("reason", &["missed", "shadowed", "no_role"]),
            evictions: Labelled::new("result", &["evicted", "blocked", "failed", "halted"]),
            taints_lifted: Counter::default(),
        };
        let all = metrics.clone();
        registry.register(
            "webhook_admissions",
            "Admission reviews answered",
            all.admissions.family,
        );
        registry.register(
            "webhook_admission_duration_seconds",
            "Time from a review's last byte to its answer",
            all.admission_seconds,
        );
        registry.register(
            "webhook_fresh_reads",
            "Admissions that went to the API server in case the watch lagged",
            all.fresh_reads.family,
        );
        registry.register(
            "webhook_certificate_expiry_timestamp_seconds",
            "When the certificate made at run time expires",
            all.certificate_expiry,
        );
        registry.register(
            "webhook_leader",
            "Whether this replica runs the reconcilers",
            all.leader,
        );
        registry.register(
            "pods",
            "Unfinished pods that have an association, as the leader sees them",
            all.pods.family,
        );
        registry.register(
            "pod_problems",
            "Pods found to be missed, shadowed or without a role",
            all.pod_problems.family,
        );
        registry.register(
            "evictions",
            "Attempts to evict a missed pod",
            all.evictions.family,
        );
        registry.register(
            "taints_lifted",
            "Start-up taints lifted from nodes",
            all.taints_lifted,
        );
        metrics
    }
}

/// A metric with one label, whose values exist from the start so that a first rise shows.
#[derive(Clone, Debug)]
pub(crate) struct Labelled<M> {
    label: &'static str,
    family: Family<Label, M>,
}

impl<M: Clone + Default> Labelled<M> {
    fn new(label: &'static str, values: &[&'static str]) -> Self {
        let labelled = Self {
            label,
            family: Family::default(),
        };
        values.iter().for_each(|value| drop(labelled.with(value)));
        labelled
    }

    pub(crate) fn with(&self, value: &'static str) -> M {
        self.family.get_or_create(&[(self.label, value)]).clone()
    }
}
