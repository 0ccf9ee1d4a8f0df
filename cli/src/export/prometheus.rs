//! Prometheus's text format.

use std::fmt::Write;

use super::metrics::Metrics;

pub fn render(metrics: &Metrics) -> String {
    let mut text = String::new();
    for (family, samples) in &metrics.families {
        let (suffix, kind) = if family.is_counter { ("_total", "counter") } else { ("", "gauge") };
        let name = format!("{}{suffix}", family.name);
        let _ = writeln!(text, "# HELP {name} {}\n# TYPE {name} {kind}", family.help);
        for (labels, value) in samples {
            let labels: Vec<_> =
                labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
            let _ = writeln!(text, "{name}{{{}}} {value}", labels.join(","));
        }
    }
    text
}

fn escape(value: &str) -> String {
    value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
