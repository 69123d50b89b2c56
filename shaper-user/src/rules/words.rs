//! The values that are one word out of a few.

use std::fmt;

use super::{Direction, GaugeSpec, HookChoice, Invalid, Over, Per, quoted};
use crate::refuse;

/// A value with a fixed set of spellings, in any letter case.
pub trait Word: Copy + 'static {
    const WORDS: &'static [(&'static str, Self)];

    fn word(self) -> &'static str;

    fn from_word(text: &str) -> Result<Self, Invalid> {
        match Self::WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim())) {
            Some(&(_, value)) => Ok(value),
            None => refuse!("{} is not one of {}", quoted(text), Self::words().join(", ")),
        }
    }

    fn words() -> Vec<&'static str> {
        Self::WORDS.iter().map(|(word, _)| *word).collect()
    }
}

macro_rules! words {
    ($type:ty { $($word:literal => $variant:ident $({ $($field:ident),* })?),* }) => {
        impl Word for $type {
            const WORDS: &'static [(&'static str, Self)] =
                &[$(($word, Self::$variant $({ $($field: None),* })?)),*];

            fn word(self) -> &'static str {
                match self {
                    $(Self::$variant { .. } => $word),*
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.word())
            }
        }
    };
}

words!(Direction { "ingress" => Ingress, "egress" => Egress, "both" => Both });
words!(Per { "flow" => Flow, "src" => Src, "dst" => Dst, "total" => Total });
words!(HookChoice { "auto" => Auto, "xdp" => Xdp, "tc" => Tc });
words!(Over { "drop" => Drop, "delay" => Delay { queue, initial_queue }, "reject" => Reject });

pub(super) fn switch(text: &str) -> Result<bool, Invalid> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => refuse!("{} is neither true nor false", quoted(text)),
    }
}

impl fmt::Display for GaugeSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HostMemory => f.write_str("memory:host"),
            Self::CgroupMemory(path) => write!(f, "memory:cgroup:{}", path.display()),
            Self::ProcessMemory(pid) => write!(f, "memory:pid:{pid}"),
            Self::File(path) => write!(f, "file:{}", path.display()),
            Self::Custom(name) => write!(f, "custom:{name}"),
        }
    }
}
