//! The values of one dimension over all calls, in bounded memory.

use foldhash::HashMap;
use num_integer::Integer;

use crate::profile::site::{BINS_KEPT, Spread};

/// Exact until there are too many values. Then those that agree in their leading bits share a bin.
#[derive(Clone, Debug)]
pub(super) struct Histogram {
    least: i64,
    divisor: u64,
    sum: i128,
    leading_bits: u32,
    bins: HashMap<i128, Bin>,
}

#[derive(Clone, Copy, Debug)]
struct Bin {
    greatest: i64,
    calls: u64,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { least: i64::MAX, divisor: 0, sum: 0, leading_bits: 64, bins: HashMap::default() }
    }
}

impl Histogram {
    pub(super) fn add(&mut self, value: i64, calls: u64) {
        self.least = self.least.min(value);
        if self.divisor != 1 {
            self.divisor = self.divisor.gcd(&value.unsigned_abs());
        }
        self.sum = self.sum.saturating_add(i128::from(value) * i128::from(calls));
        self.insert(Bin { greatest: value, calls });
        while self.bins.len() > BINS_KEPT {
            self.leading_bits -= 1;
            std::mem::take(&mut self.bins).into_values().for_each(|bin| self.insert(bin));
        }
    }

    pub(super) fn into_spread(self) -> Spread {
        let bins = self.bins.into_values().map(|bin| (bin.greatest, bin.calls));
        let bins: std::collections::BTreeMap<_, _> = bins.collect();
        Spread {
            least: self.least,
            greatest: bins.last_key_value().map_or(self.least, |(value, _)| *value),
            divisor: self.divisor,
            sum: self.sum.clamp(i64::MIN.into(), i64::MAX.into()) as i64,
            bins,
        }
    }

    fn insert(&mut self, new: Bin) {
        let bits = u64::BITS - new.greatest.unsigned_abs().leading_zeros();
        let below_step = (1 << bits.saturating_sub(self.leading_bits)) - 1;
        // Rounding up leaves round numbers, the likely buckets, at the top of their bins.
        let rounded = (i128::from(new.greatest) + below_step) & !below_step;
        let bin = self.bins.entry(rounded).or_insert(Bin { calls: 0, ..new });
        bin.greatest = bin.greatest.max(new.greatest);
        bin.calls += new.calls;
    }
}
