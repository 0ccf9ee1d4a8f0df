//! The few messages of OTLP that a request to export metrics needs, in both its encodings.

use std::time::SystemTime;

use prost::Message;
use serde::{Serialize, Serializer};

use super::metrics::{Family, Labels, Metrics};

const CUMULATIVE: i32 = 2;

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    #[prost(message, repeated, tag = "1")]
    resource_metrics: Vec<ResourceMetrics>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct ResourceMetrics {
    #[prost(message, required, tag = "1")]
    resource: Resource,
    #[prost(message, repeated, tag = "2")]
    scope_metrics: Vec<ScopeMetrics>,
}

#[derive(Message, Serialize)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<Attribute>,
}

#[derive(Message, Serialize)]
struct Attribute {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: Value,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Value {
    #[prost(string, required, tag = "1")]
    string_value: String,
}

#[derive(Message, Serialize)]
struct ScopeMetrics {
    #[prost(message, required, tag = "1")]
    scope: Scope,
    #[prost(message, repeated, tag = "2")]
    metrics: Vec<Metric>,
}

#[derive(Message, Serialize)]
struct Scope {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    version: String,
}

#[derive(Message, Serialize)]
struct Metric {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    description: String,
    #[prost(string, tag = "3")]
    unit: String,
    #[prost(message, optional, tag = "5")]
    #[serde(skip_serializing_if = "Option::is_none")]
    gauge: Option<Gauge>,
    #[prost(message, optional, tag = "7")]
    #[serde(skip_serializing_if = "Option::is_none")]
    sum: Option<Sum>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Gauge {
    #[prost(message, repeated, tag = "1")]
    data_points: Vec<Point>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Sum {
    #[prost(message, repeated, tag = "1")]
    data_points: Vec<Point>,
    #[prost(int32, tag = "2")]
    aggregation_temporality: i32,
    #[prost(bool, tag = "3")]
    is_monotonic: bool,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Point {
    #[prost(fixed64, tag = "2")]
    #[serde(serialize_with = "as_text")]
    start_time_unix_nano: u64,
    #[prost(fixed64, tag = "3")]
    #[serde(serialize_with = "as_text")]
    time_unix_nano: u64,
    /// One of a `oneof`, so a zero must be written too.
    #[prost(double, required, tag = "4")]
    as_double: f64,
    #[prost(message, repeated, tag = "7")]
    attributes: Vec<Attribute>,
}

fn as_text<S: Serializer>(number: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(number)
}

fn attribute(key: &str, value: &str) -> Attribute {
    Attribute { key: key.into(), value: Value { string_value: value.into() } }
}

fn unit(family: &Family) -> &'static str {
    let units = [("_bytes_per_second", "By/s"), ("_bytes", "By"), ("_seconds", "s")];
    units.into_iter().find(|(suffix, _)| family.name.ends_with(suffix)).map_or("", |(_, unit)| unit)
}

pub fn request(metrics: &Metrics) -> Request {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX);
    let point = |(labels, &as_double): (&Labels, &f64)| Point {
        start_time_unix_nano: metrics.start.min(now),
        time_unix_nano: now,
        as_double,
        attributes: labels.iter().map(|(name, value)| attribute(name, value)).collect(),
    };
    let metrics = metrics.families.iter().map(|(family, samples)| {
        let data_points = samples.iter().map(point).collect();
        let (gauge, sum) = match family.is_counter {
            true => {
                (None, Some(Sum { data_points, aggregation_temporality: CUMULATIVE, is_monotonic: true }))
            }
            false => (Some(Gauge { data_points }), None),
        };
        Metric {
            name: family.name.into(),
            description: family.help.into(),
            unit: unit(family).into(),
            gauge,
            sum,
        }
    });
    let scope = Scope { name: "braid".into(), version: env!("CARGO_PKG_VERSION").into() };
    let scope_metrics = vec![ScopeMetrics { scope, metrics: metrics.collect() }];
    let resource = Resource { attributes: vec![attribute("service.name", "braid")] };
    Request { resource_metrics: vec![ResourceMetrics { resource, scope_metrics }] }
}
