//! What an alert on the audit log needs.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

#[derive(Default)]
pub(super) struct Metrics {
    pub(super) written: Counter,
    pub(super) lost: Counter,
    pub(super) errors: Counter,
    pub(super) last_write: Gauge,
}

impl Metrics {
    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register("audit_lines", "Audit lines written", self.written.clone());
        registry.register(
            "audit_lost_lines",
            "Audit lines dropped because the queue was full",
            self.lost.clone(),
        );
        registry.register(
            "audit_write_errors",
            "Writes that the audit log refused",
            self.errors.clone(),
        );
        registry.register(
            "audit_last_write_timestamp_seconds",
            "When an audit line was last written",
            self.last_write.clone(),
        );
    }
}
