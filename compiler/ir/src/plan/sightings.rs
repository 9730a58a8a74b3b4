//! The sizes and numbers that traces have seen. Those that are seen to change become symbols in the next trace.

use std::collections::BTreeMap;

use bincode::{Decode, Encode};

/// By a hash of the path where they were found. `None` marks one that has been seen to change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Sightings(BTreeMap<u64, Vec<Option<i64>>>);

impl Sightings {
    pub fn note(&mut self, place: u64, values: Vec<Option<i64>>) {
        self.0.insert(place, values);
    }

    /// `later`, without the values that differ from those seen at this place. Another rank starts afresh.
    pub fn merged_with(&self, place: u64, later: &[Option<i64>]) -> Vec<Option<i64>> {
        match self.0.get(&place).filter(|earlier| earlier.len() == later.len()) {
            Some(earlier) => {
                earlier.iter().zip(later).map(|(earlier, later)| later.filter(|_| earlier == later)).collect()
            }
            None => later.to_vec(),
        }
    }

    /// Adds what one more plan saw.
    pub fn merge(&mut self, newer: &Sightings) {
        newer.0.iter().for_each(|(place, values)| self.note(*place, self.merged_with(*place, values)));
    }

    pub fn keep_places_of(&mut self, other: &Sightings) {
        self.0.retain(|place, _| other.0.contains_key(place));
    }

    /// Whether a plan made with these fixes a value that differs `now`, so that one with a symbol would serve both.
    /// A size of 0 or 1 is never a symbol.
    pub fn are_outdated_by(&self, now: &Sightings) -> bool {
        let differs = |pair: (&Option<i64>, &Option<i64>)| matches!(pair, (Some(old), Some(new)) if old != new);
        let mut changes = now.0.iter().flat_map(|(place, values)| {
            let earlier = self.0.get(place).filter(|earlier| earlier.len() == values.len());
            earlier.into_iter().flatten().zip(values).filter(move |pair| differs(*pair))
        });
        changes.clone().next().is_some()
            && changes.all(|(old, new)| ![old, new].iter().any(|it| matches!(it, Some(0 | 1))))
    }
}
