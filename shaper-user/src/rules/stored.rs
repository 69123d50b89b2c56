//! The form in which [`Limits`](super::Limits) are kept in the kernel.
//!
//! A later release must read what an earlier one stored, and a compact format knows fields and
//! variants only by position. So a new variant goes last, and any other change to the model needs
//! a new format version. A frozen sample in the tests holds the model to this.

/// A float as its bits, which no format rounds.
pub(super) mod float {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(value.to_bits())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        u64::deserialize(deserializer).map(f64::from_bits)
    }
}

/// A table as its few distinct plans, and rows that each name one by its index.
pub(super) mod table {
    use std::sync::Arc;

    use foldhash::HashMap;
    use ipnet::IpNet;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

    use crate::rules::{Rate, Size, Subscriber, Table};

    #[derive(Serialize, Deserialize)]
    struct Stored<Name, Addresses> {
        plans: Vec<(Rate, Option<Size>)>,
        rows: Vec<(Name, Addresses, usize)>,
    }

    pub fn serialize<S: Serializer>(
        table: &Option<Arc<Table>>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        let stored = table.as_deref().map(|table| {
            let (mut plans, mut rows, mut known) = (Vec::new(), Vec::new(), HashMap::default());
            for Subscriber { name, addresses, rate, burst } in &table.subscribers {
                let plan = *known.entry((*rate, *burst)).or_insert_with(|| {
                    plans.push((*rate, *burst));
                    plans.len() - 1
                });
                rows.push((name, addresses, plan));
            }
            Stored { plans, rows }
        });
        stored.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Arc<Table>>, D::Error> {
        let stored = Option::<Stored<String, Vec<IpNet>>>::deserialize(deserializer)?;
        let Some(Stored { plans, rows }) = stored else { return Ok(None) };
        let subscriber = |(name, addresses, plan): (_, _, usize)| match plans.get(plan) {
            Some(&(rate, burst)) => Ok(Subscriber { name, addresses, rate, burst }),
            None => Err(D::Error::custom("a subscriber has no plan")),
        };
        let subscribers = rows.into_iter().map(subscriber).collect::<Result<_, _>>()?;
        Ok(Some(Arc::new(Table { subscribers })))
    }
}
