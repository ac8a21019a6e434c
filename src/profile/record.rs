//! Records of any kind, which a release can join, keep and forget without knowing the kind.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::join_maps;
use crate::lattice::{Join, join_max};

/// The records of one owner, the job or a function, by kind. They are forgotten with their owner.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Records(BTreeMap<Arc<str>, Table>);

/// The records of one kind, by key. A function's record whose key is the name of a source is
/// forgotten with that source too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Table {
    /// Records of a lower generation are gone. Raising this is how a kind stays bounded.
    pub(crate) floor: u64,
    pub(crate) rows: BTreeMap<Arc<str>, Record>,
}

/// Of two under one key, the higher generation wins, and then the greater bytes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Record {
    pub(crate) generation: u64,
    pub(crate) payload: Arc<[u8]>,
}

impl Records {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many records there are, of all kinds.
    pub(crate) fn count(&self) -> usize {
        self.0.values().map(|table| table.rows.len()).sum()
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = (&str, &Table)> {
        self.0.iter().map(|(kind, table)| (&**kind, table))
    }

    pub(crate) fn of_kind(&self, kind: &str) -> impl Iterator<Item = (&str, &Record)> {
        let rows = self.0.get(kind).into_iter().flat_map(|table| &table.rows);
        rows.map(|(key, record)| (&**key, record))
    }

    pub(crate) fn get(&self, kind: &str, key: &str) -> Option<&Record> {
        self.0.get(kind)?.rows.get(key)
    }

    /// Whether every record of `other` would lose or tie in a join.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let mut rows =
            other.0.iter().flat_map(|(kind, it)| it.rows.iter().map(move |row| (kind, row)));
        rows.all(|(kind, (key, record))| self.get(kind, key) >= Some(record))
    }

    /// Joins one record.
    pub(crate) fn put(&mut self, kind: &str, key: &str, record: Record) -> bool {
        self.join_table(kind, &Table { floor: 0, rows: BTreeMap::from([(key.into(), record)]) })
    }

    /// Removes the records of `kind` whose generation is below `floor`, wherever a copy turns up.
    pub(crate) fn raise_floor(&mut self, kind: &str, floor: u64) -> bool {
        self.join_table(kind, &Table { floor, rows: BTreeMap::new() })
    }

    pub(crate) fn join_table(&mut self, kind: &str, table: &Table) -> bool {
        match self.0.get_mut(kind) {
            Some(mine) => mine.join(table),
            None => {
                let mut mine = Table::default();
                mine.join(table) && self.0.insert(kind.into(), mine).is_none()
            }
        }
    }

    /// A copy that removes nothing from the records that it is joined with.
    pub(super) fn without_floors(&self) -> Self {
        let mut copy = self.clone();
        copy.0.values_mut().for_each(|table| table.floor = 0);
        copy.retain(|_| true);
        copy
    }

    /// Keeps the records whose key passes.
    pub(super) fn retain(&mut self, keep: impl Fn(&Arc<str>) -> bool) {
        self.0.retain(|_, table| {
            table.rows.retain(|key, _| keep(key));
            *table != Table::default()
        });
    }
}

impl Join for Records {
    fn join(&mut self, other: &Self) -> bool {
        join_maps(&mut self.0, &other.0, Join::join)
    }
}

impl Join for Table {
    fn join(&mut self, other: &Self) -> bool {
        let mut changed = join_max(&mut self.floor, &other.floor);
        let floor = self.floor;
        if changed {
            self.rows.retain(|_, record| record.generation >= floor);
        }
        for (key, record) in other.rows.iter().filter(|(_, record)| record.generation >= floor) {
            changed |= match self.rows.get_mut(key) {
                Some(mine) => join_max(mine, record),
                None => self.rows.insert(Arc::clone(key), record.clone()).is_none(),
            };
        }
        changed
    }
}
