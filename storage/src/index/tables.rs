//! The trees of the index, kept in step with each other.

use std::fs::Metadata;
use std::time::{Duration, UNIX_EPOCH};

use bincode::{Decode, Encode};

use crate::envelope::HEADER;
use crate::notes::News;
use crate::record::{Artifact, KernelRecord, TuningsRecord};
use crate::{Digest, Error, Folder, Name, Tuning, decode, encode};

const TOTALS: &str = "totals";
const SAVINGS: &str = "savings";

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Entry {
    /// A library's size includes the records that lead to it.
    pub bytes: u64,
    /// Nanoseconds since 1970.
    pub last_used: u64,
    /// A plan's function.
    pub label: String,
    /// A library's kernels.
    pub kernels: Vec<Digest>,
}

impl Entry {
    /// A record that cannot be read still takes room, so it is listed and evicted like any other.
    pub(super) fn describe(folder: &Folder, name: &Name, about: &Metadata) -> Self {
        let (label, kernels) = match folder.read(name) {
            Ok(Some((_, Artifact::Plan(plan)))) => (plan.label, Vec::new()),
            Ok(Some((_, Artifact::Library(library)))) => (String::new(), library.kernels),
            Ok(None) | Err(_) => ("(unreadable)".to_owned(), Vec::new()),
        };
        let pointers = kernels.len() * (HEADER + size_of::<KernelRecord>());
        Self { bytes: about.len() + pointers as u64, last_used: 0, label, kernels }.redated(about)
    }

    pub(super) fn redated(self, about: &Metadata) -> Self {
        let age = about.modified().ok().and_then(|date| date.duration_since(UNIX_EPOCH).ok());
        Self { last_used: age.unwrap_or_default().as_nanos() as u64, ..self }
    }

    /// Big-endian, so that sled's order is the order of use.
    fn age_key(&self, name: &Name) -> Vec<u8> {
        [&self.last_used.to_be_bytes()[..], &encode(name)].concat()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Totals {
    pub plans: u64,
    pub libraries: u64,
    pub kernels: u64,
    pub bytes: u64,
}

impl Totals {
    fn count(&mut self, name: &Name, entry: &Entry, combine: fn(u64, u64) -> u64) {
        let records = if matches!(name, Name::Plan { .. }) { &mut self.plans } else { &mut self.libraries };
        *records = combine(*records, 1);
        self.kernels = combine(self.kernels, entry.kernels.len() as u64);
        self.bytes = combine(self.bytes, entry.bytes);
    }
}

/// What a record has been good for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Worth {
    pub hits: u64,
    /// How long it took to make. It is zero for what came from elsewhere.
    pub cost: Duration,
}

/// What the cache has been good for, records that are gone included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Savings {
    pub plan_hits: u64,
    pub time: Duration,
}

/// They need no transactions: an index that was not closed is thrown away.
pub struct Tables {
    database: sled::Db,
    /// From a name to its entry.
    entries: sled::Tree,
    /// From a date of last use to a name.
    ages: sled::Tree,
    /// From a name to its worth.
    worths: sled::Tree,
    /// From a key to a tuning.
    tunings: sled::Tree,
}

impl Tables {
    pub fn open(config: sled::Config) -> Result<Self, Error> {
        let database = config.flush_every_ms(None).cache_capacity(32 << 20).open()?;
        let [entries, ages, worths, tunings] =
            ["entries", "ages", "worths", "tunings"].map(|name| database.open_tree(name));
        Ok(Self { entries: entries?, ages: ages?, worths: worths?, tunings: tunings?, database })
    }

    pub fn close(self) -> Result<(), Error> {
        self.database.flush()?;
        Ok(())
    }

    pub fn get(&self, name: &Name) -> Result<Option<Entry>, Error> {
        self.entries.get(encode(name))?.map(|bytes| decoded(&bytes)).transpose()
    }

    pub fn set(&self, name: &Name, new: Option<&Entry>) -> Result<(), Error> {
        let old = self.get(name)?;
        if old.as_ref() == new {
            return Ok(());
        }
        let mut totals = self.totals()?;
        if let Some(old) = old {
            totals.count(name, &old, u64::saturating_sub);
            self.ages.remove(old.age_key(name))?;
        }
        if let Some(new) = new {
            totals.count(name, new, u64::saturating_add);
            self.ages.insert(new.age_key(name), encode(name))?;
            self.entries.insert(encode(name), encode(new))?;
        } else {
            self.entries.remove(encode(name))?;
            self.worths.remove(encode(name))?;
        }
        self.database.insert(TOTALS, encode(&totals))?;
        Ok(())
    }

    pub fn worth(&self, name: &Name) -> Result<Worth, Error> {
        self.worths.get(encode(name))?.map_or(Ok(Worth::default()), |bytes| decoded(&bytes))
    }

    pub fn hear(&self, name: &Name, news: &[News]) -> Result<(), Error> {
        let (mut worth, mut savings) = (self.worth(name)?, self.savings()?);
        for piece in news {
            match *piece {
                News::Cost(cost) => worth.cost = cost,
                News::Hit => {
                    worth.hits += 1;
                    savings.plan_hits += u64::from(matches!(name, Name::Plan { .. }));
                    savings.time = savings.time.saturating_add(worth.cost);
                }
            }
        }
        if self.entries.contains_key(encode(name))? {
            self.worths.insert(encode(name), encode(&worth))?;
        }
        self.database.insert(SAVINGS, encode(&savings))?;
        Ok(())
    }

    pub fn savings(&self) -> Result<Savings, Error> {
        self.database.get(SAVINGS)?.map_or(Ok(Savings::default()), |bytes| decoded(&bytes))
    }

    pub fn set_tuning(&self, key: &Digest, tuning: Tuning) -> Result<(), Error> {
        self.tunings.insert(encode(key), encode(&tuning))?;
        Ok(())
    }

    pub fn tunings(&self) -> Result<TuningsRecord, Error> {
        self.tunings
            .iter()
            .map(|pair| pair.map_err(Error::from).and_then(|(key, way)| Ok((decoded(&key)?, decoded(&way)?))))
            .collect()
    }

    pub fn totals(&self) -> Result<Totals, Error> {
        self.database.get(TOTALS)?.map_or(Ok(Totals::default()), |bytes| decoded(&bytes))
    }

    pub fn by_age(&self) -> impl DoubleEndedIterator<Item = Result<(Name, Entry), Error>> {
        self.ages.iter().values().map(|name| {
            let name = decoded(&name?)?;
            Ok((name, self.get(&name)?.ok_or_else(|| inconsistent("a date has no entry"))?))
        })
    }
}

fn decoded<T: Decode<()>>(bytes: &[u8]) -> Result<T, Error> {
    decode(bytes).map_err(|damage| inconsistent(&damage.to_string()))
}

fn inconsistent(problem: &str) -> Error {
    Error::Index(sled::Error::Unsupported(problem.to_owned()))
}
