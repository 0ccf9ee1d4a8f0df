//! One GPU's NVLink and C2C throughput, or the reason that there is none.

use std::time::Duration;

use braid_ffi::nvml::{self, GpmSample, Gpu, NvmlError};
use braid_record::journal::Clock;
use braid_record::{Metric, Nanos, Throughput};

use super::Finding;

/// GPM refreshes its counters every 100 ms.
const SHORTEST_GPM_INTERVAL: Duration = Duration::from_millis(110);

pub(super) struct Meter {
    uuid: String,
    gpu: Gpu,
    clock: Clock,
    /// NVLink's own counters, when they were last read.
    counters: Option<(Nanos, [u64; 2])>,
    /// What is read through GPM, and the last sample for it.
    by_gpm: Vec<Metric>,
    gpm: Option<(Nanos, GpmSample)>,
    has_reported_gpm: bool,
}

impl Meter {
    pub fn new(uuid: String, gpu: Gpu, clock: Clock, tell: &mut impl FnMut(Finding)) -> Self {
        let mut meter =
            Self { uuid, gpu, clock, counters: None, by_gpm: Vec::new(), gpm: None, has_reported_gpm: false };
        let mut absent = |metric, why: String| tell(Finding::absent(metric, &meter.uuid, why));
        let (has_nvlink, has_c2c) = (meter.gpu.has_nvlink(), meter.gpu.has_c2c());
        let gpm = match meter.gpu.supports_gpm() {
            Ok(true) => meter.gpu.gpm_sample().map_err(|error| format!("which failed: {error}")),
            Ok(false) => Err("which this GPU or its driver does not offer".into()),
            Err(error) => Err(format!("which this driver lacks: {error}")),
        };

        match (&has_nvlink, meter.read_counters(), &gpm) {
            (Ok(false), ..) if matches!(has_c2c, Ok(true)) => {
                absent(Metric::NvLink, "this GPU has no NVLink; its link is C2C".into());
            }
            (Ok(false), ..) => absent(Metric::NvLink, "this GPU has no NVLink that is up".into()),
            (_, Ok(counters), _) => meter.counters = Some((clock.now(), counters)),
            (Ok(true), Err(_), Ok(_)) => meter.by_gpm.push(Metric::NvLink),
            (_, Err(error), _) => {
                absent(Metric::NvLink, format!("NVLink's counters cannot be read: {error}"))
            }
        }
        match (has_c2c, &gpm) {
            (Ok(false), _) => absent(Metric::C2c, "this GPU has no C2C link".into()),
            (_, Ok(_)) => meter.by_gpm.push(Metric::C2c),
            (_, Err(why)) => absent(Metric::C2c, format!("C2C throughput needs NVML's GPM interface, {why}")),
        }
        meter.gpm = gpm.ok().filter(|_| !meter.by_gpm.is_empty()).map(|sample| (clock.now(), sample));
        meter
    }

    fn read_counters(&self) -> Result<[u64; 2], NvmlError> {
        let bytes = |field| self.gpu.field(field, nvml::ALL_LINKS).map(|kib| kib.wrapping_mul(1024));
        Ok([bytes(nvml::FIELD_NVLINK_SENT)?, bytes(nvml::FIELD_NVLINK_RECEIVED)?])
    }

    fn finding(
        &self,
        metric: Metric,
        start: Nanos,
        stop: Nanos,
        bytes: Result<[u64; 2], NvmlError>,
    ) -> Finding {
        match bytes {
            Ok([sent_bytes, received_bytes]) => {
                let device = self.uuid.clone();
                Finding::Sample(Throughput {
                    metric,
                    device,
                    start,
                    stop,
                    sent_bytes,
                    received_bytes,
                    faults: Vec::new(),
                })
            }
            Err(error) => Finding::absent(
                metric,
                &self.uuid,
                format_args!("{metric} throughput cannot be read: {error}"),
            ),
        }
    }

    pub fn sample(&mut self, is_last: bool, tell: &mut impl FnMut(Finding)) {
        if let Some((start, before)) = self.counters {
            let (after, stop) = (self.read_counters(), self.clock.now());
            self.counters = after.clone().ok().map(|after| (stop, after)).or(self.counters);
            let rise = after.map(|after| [0, 1].map(|way| after[way].saturating_sub(before[way])));
            tell(self.finding(Metric::NvLink, start, stop, rise));
        }
        self.sample_gpm(is_last, tell);
    }

    #[allow(
        clippy::cast_possible_truncation,
        reason = "the cast saturates, and makes 0 of what is no number"
    )]
    fn sample_gpm(&mut self, is_last: bool, tell: &mut impl FnMut(Finding)) {
        let Some((start, before)) = &self.gpm else { return };
        match SHORTEST_GPM_INTERVAL.checked_sub(Duration::from_nanos(self.clock.now() - start)) {
            // Even the shortest job gets one sample.
            Some(wait) if is_last && !self.has_reported_gpm => std::thread::sleep(wait),
            Some(_) => return,
            None => {}
        }
        let (after, stop) = (self.gpu.gpm_sample(), self.clock.now());
        let mib = f64::from(1 << 20) * Duration::from_nanos(stop - start).as_secs_f64();
        for &metric in &self.by_gpm {
            let ids = if metric == Metric::C2c { nvml::GPM_C2C } else { nvml::GPM_NVLINK };
            let rates = after.as_ref().map_err(Clone::clone).and_then(|after| after.since(before, ids));
            tell(self.finding(
                metric,
                *start,
                stop,
                rates.map(|rates| rates.map(|rate| (rate * mib) as u64)),
            ));
        }
        self.has_reported_gpm = true;
        self.gpm = after.ok().map(|after| (stop, after)).or(self.gpm.take());
    }
}
