//! Counts over time, in a bounded number of buckets that widen as the logs' span grows.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Period;

const MOST_BUCKETS: i64 = 120;
/// In seconds. Each divides the next, so that buckets merge exactly. Past these, widths double.
const WIDTHS: [i64; 8] = [60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 24 * 3600];

/// The width of every row's buckets.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(transparent)]
pub struct Timeline {
    seconds: i64,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { seconds: WIDTHS[0] }
    }
}

impl Timeline {
    /// Widens until the period fits, and says whether it had to.
    pub(super) fn fit(&mut self, period: Period) -> bool {
        let before = self.seconds;
        while (period.last.as_second() - period.first.as_second()) / self.seconds >= MOST_BUCKETS {
            self.seconds = WIDTHS
                .into_iter()
                .find(|&width| width > self.seconds)
                .unwrap_or(self.seconds * 2);
        }
        self.seconds != before
    }
}

/// Counts by the Unix time at which each bucket starts. Empty buckets are left out.
#[derive(Debug, Default, Serialize)]
pub struct Buckets(BTreeMap<i64, u64>);

impl Buckets {
    pub(super) fn add(&mut self, timeline: Timeline, second: i64, count: u64) {
        let bucket = self
            .0
            .entry(second - second.rem_euclid(timeline.seconds))
            .or_default();
        *bucket = bucket.saturating_add(count);
    }

    pub(super) fn regroup(&mut self, timeline: Timeline) {
        for (start, count) in std::mem::take(&mut self.0) {
            self.add(timeline, start, count);
        }
    }
}
