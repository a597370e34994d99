//! The median performance of the tested links, against which slow links are detected.

use std::collections::BTreeMap;

use super::results::LinkResult;
use crate::protocol::check::LinkMeasurement;
use crate::statistics::compute_median;

/// A link is slow if its latency or bandwidth is worse than the median by more than this factor.
const SLOW_FACTOR: f64 = 2.0;

/// The median latency and bandwidth of each transport.
pub struct Baseline<'a>(BTreeMap<&'a str, (f64, f64)>);

impl<'a> Baseline<'a> {
    pub fn from_links(links: &'a [LinkResult]) -> Self {
        let mut transports = BTreeMap::<&str, (Vec<f64>, Vec<f64>)>::new();
        for measurement in links.iter().filter_map(|link| link.result.as_ref()?.as_ref().ok()) {
            let (latencies, rates) = transports.entry(&measurement.transport).or_default();
            latencies.push(measurement.latency_seconds);
            rates.push(measurement.bytes_per_second);
        }
        let medians =
            |(name, (latencies, rates))| (name, (compute_median(latencies), compute_median(rates)));
        Self(transports.into_iter().map(medians).collect())
    }

    pub fn is_slow(&self, measurement: &LinkMeasurement) -> bool {
        let (latency_seconds, bytes_per_second) = self.0[measurement.transport.as_str()];
        measurement.latency_seconds > latency_seconds * SLOW_FACTOR
            || measurement.bytes_per_second < bytes_per_second / SLOW_FACTOR
    }
}
