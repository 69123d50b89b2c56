//! What the kernel or a replay has counted. Every view renders these types, and `--json` prints
//! them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Totals only, with no address in them: any user may read this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub interfaces: Vec<InterfaceStats>,
    /// Interfaces with a program that this user may not read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unreadable: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InterfaceStats {
    pub name: String,
    /// The ingress hook, or `tc` with egress rules alone.
    pub hook: Hook,
    #[serde(flatten)]
    pub total: Traffic,
    pub ingress: Traffic,
    pub egress: Traffic,
    /// Neighbour discovery, routing and the like, passed on their own budget.
    pub protected: Count,
    /// Frames with no readable IP header.
    pub unparsed: Count,
    /// Packets that passed the rules and that `fq` then dropped.
    pub queue_dropped: u64,
    /// Absent where no rule has keys.
    pub flow_table: Option<FlowTable>,
    /// Seconds until the earlier rules come back.
    pub trial_seconds_left: Option<f64>,
    /// What has been changed behind shaper's back, a sentence each.
    pub problems: Vec<String>,
    pub rules: Vec<RuleStats>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hook {
    #[default]
    Xdp,
    Tc,
    Replay,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub passed: Count,
    pub dropped: Count,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowTable {
    pub keys: u64,
    pub capacity: u64,
    /// New keys are arriving too fast for each to get a bucket.
    pub flooded: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RuleStats {
    pub name: String,
    /// `ingress`, `egress` or `both`.
    pub direction: String,
    /// `allow`, `drop`, `reject` or `delay`.
    pub action: String,
    /// `flow`, `src`, `dst` or `total`; absent for `allow`.
    pub per: Option<String>,
    pub enabled: bool,
    pub observe: bool,
    /// The rate in force now; absent for `allow` and `unlimited`.
    pub rate: Option<RateNow>,
    pub gauge: Option<GaugeStatus>,
    /// A connection rule counts only the packets that start a connection.
    #[serde(flatten)]
    pub traffic: Traffic,
    pub delayed: Count,
    pub marked: Count,
    /// Dropped packets whose sender was told.
    pub rejected: Count,
    pub would_drop: Count,
    /// Packets whose key had no bucket, and that so met only the shared limits.
    pub untracked: Count,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateNow {
    pub unit: Unit,
    #[serde(serialize_with = "whole_if_exact")]
    pub per_second: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Bytes,
    Packets,
    Connections,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GaugeStatus {
    /// The last reading that succeeded, if any has.
    pub reading: Option<f64>,
    pub age_seconds: Option<f64>,
}

/// Whose traffic a bucket holds. A part that the rule's key leaves out is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    pub subscriber: Option<String>,
    pub src: Option<IpNet>,
    pub dst: Option<IpNet>,
    pub proto: Option<u8>,
    pub sport: Option<u16>,
    pub dport: Option<u16>,
}

/// One bucket and its counters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flow {
    pub rule: String,
    /// `ingress` or `egress`.
    pub direction: String,
    #[serde(flatten)]
    pub key: Key,
    /// Under `observe`, `dropped` is what would have been.
    #[serde(flatten)]
    pub traffic: Traffic,
    /// Absent for a subscriber that has sent nothing.
    pub idle_seconds: Option<f64>,
}

/// One sampled refusal.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub time: std::time::SystemTime,
    pub interface: String,
    /// `ingress` or `egress`.
    pub direction: &'static str,
    pub rule: String,
    /// `rate`, `peak`, `window`, `queue`, `fair` or `connections`.
    pub reason: &'static str,
    /// The rule only observes, so the packet passed.
    pub observed: bool,
    pub subscriber: Option<String>,
    /// Source and destination; absent for a frame with no IP header.
    pub addresses: Option<(IpAddr, IpAddr)>,
    pub proto: Option<u8>,
    pub ports: Option<(u16, u16)>,
    pub bytes: u32,
}

/// Prints 375000, not 375000.0.
fn whole_if_exact<S: serde::Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    if value.fract() == 0.0 {
        serializer.serialize_u64(*value as u64)
    } else {
        serializer.serialize_f64(*value)
    }
}
