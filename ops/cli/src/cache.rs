//! `stoker cache`.

use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;
use stoker_config::Settings;
use stoker_storage::bundle::{self, Contents};
use stoker_storage::index::{self, Entry, Index, Removed};
use stoker_storage::{Error, FORMAT, Folder, Name, hex};

use crate::{Outcome, Report, count};

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the cached plans and libraries, most recently used first
    #[command(name = "ls")]
    List,
    /// Show the cache's folder, contents and size, and the compile time that it has saved
    Stats,
    /// Check every record, and exit with 1 if any is damaged
    Verify,
    /// Remove what is damaged, and what exceeds the size limit
    #[command(name = "gc")]
    Collect,
    /// Remove everything
    Clear,
    /// Write the cache to a bundle
    Export { file: PathBuf },
    /// Add a bundle to the cache; it holds machine code, so import only what you trust
    Import { file: PathBuf },
    /// What a training process runs after it has stored something: take in the journal, and apply the size limit
    #[command(hide = true)]
    Index,
}

impl Action {
    pub fn run(self, settings: &Settings) -> Outcome {
        let folder = Folder::open(settings)?;
        Ok(match self {
            Self::List => inspect(&folder, list)?,
            Self::Stats => inspect(&folder, |index| stats(index, settings))?,
            Self::Verify => verify(&folder),
            Self::Collect => removal(change(&folder, |index| {
                let (damaged, evicted) = (index.remove_damaged()?, index.evict(settings.cache_size)?);
                Ok(Removed { records: damaged.records + evicted.records, bytes: damaged.bytes + evicted.bytes })
            })?),
            Self::Index => removal(change(&folder, |index| index.evict(settings.cache_size))?),
            Self::Clear => {
                let index = Index::open(&folder)?;
                index.reconcile()?;
                removal(index.clear()?)
            }
            Self::Export { file } => transfer("Exported", bundle::export(&folder, &file)?),
            Self::Import { file } => {
                let contents = bundle::import(&folder, &file).map_err(|error| match error {
                    Error::Damaged { .. } => format!("this is not a usable bundle, and nothing was imported: {error}"),
                    other => other.to_string(),
                })?;
                // Evicting now would drop part of what was just asked for, so the user decides.
                if change(&folder, Index::totals)?.bytes > settings.cache_size {
                    crate::log("the cache now exceeds cache_size; raise it, or the next compile will evict records");
                }
                transfer("Imported", contents)
            }
        })
    }
}

fn change<T>(folder: &Folder, work: impl FnOnce(&Index) -> Result<T, Error>) -> Result<T, Error> {
    let index = Index::open(folder)?;
    let result = work(&index)?;
    index.close();
    Ok(result)
}

fn inspect(folder: &Folder, read: impl FnOnce(&Index) -> Result<Report, Error>) -> Result<Report, Error> {
    change(folder, |index| index.reconcile().and_then(|()| read(index)))
}

fn list(index: &Index) -> Result<Report, Error> {
    let mut lines = vec![format!("{:<8}{:<14}{:>10}  {:<12}CONTENTS", "KIND", "ID", "SIZE", "USED")];
    let mut records = Vec::new();
    for record in index.by_age().rev() {
        let (name, Entry { bytes, last_used, label, kernels }) = record?;
        let (id, last_used) = (hex(name.id()), Duration::from_nanos(last_used));
        let (kind, contents, mut object) = match name {
            // A function's name is the user's text, and must not drive their terminal.
            Name::Plan { key, .. } => {
                ("plan", label.replace(char::is_control, "?"), json!({"function": label, "key": hex(&key)}))
            }
            Name::Library { .. } => {
                ("library", count(kernels.len() as u64, "kernel"), json!({"kernels": kernels.len()}))
            }
        };
        let used = ago((UNIX_EPOCH + last_used).elapsed().unwrap_or_default());
        lines.push(format!("{kind:<8}{:<14}{:>10}  {used:<12}{contents}", &id[..12], size(bytes)));
        object["kind"] = kind.into();
        object["id"] = id.into();
        object["bytes"] = bytes.into();
        object["last_used"] = last_used.as_secs().into();
        let worth = index.worth(&name)?;
        object["hits"] = worth.hits.into();
        object["cost_seconds"] = worth.cost.as_secs_f64().into();
        records.push(object);
    }
    let text = if records.is_empty() { "The cache is empty.".to_owned() } else { lines.join("\n") };
    Ok(Report { text, json: records.into(), succeeded: true })
}

fn stats(index: &Index, settings: &Settings) -> Result<Report, Error> {
    let index::Totals { plans, libraries, kernels, bytes } = index.totals()?;
    let (folder, limit) = (settings.cache_dir.to_string_lossy(), settings.cache_size);
    let (savings, tunings) = (index.savings()?, index.tunings()?);
    let lines = [
        format!("folder     {folder}"),
        format!("format     {FORMAT}"),
        format!("plans      {plans}"),
        format!("kernels    {kernels}"),
        format!("libraries  {libraries}"),
        format!("size       {} of {}", size(bytes), size(limit)),
        format!("tunings    {tunings}"),
        format!("hits       {}", savings.plan_hits),
        format!("saved      {:.1} s of compiling", savings.time.as_secs_f64()),
    ];
    let json = json!({
        "folder": folder, "format": FORMAT, "plans": plans, "kernels": kernels, "libraries": libraries,
        "bytes": bytes, "limit_bytes": limit, "tunings": tunings, "hits": savings.plan_hits,
        "saved_seconds": savings.time.as_secs_f64(),
    });
    Ok(Report { text: lines.join("\n"), json, succeeded: true })
}

fn verify(folder: &Folder) -> Report {
    let verdict = index::verify(folder);
    let problems: Vec<_> = verdict.problems.iter().map(Error::to_string).collect();
    let checked = count(verdict.checked, "record");
    let summary = match problems.len() {
        0 => format!("Checked {checked}: all are intact."),
        bad => format!("Checked {checked}: {bad} cannot be used. `stoker cache gc` removes damaged records."),
    };
    let text = [&problems[..], &[summary]].concat().join("\n");
    Report { text, succeeded: problems.is_empty(), json: json!({"checked": verdict.checked, "problems": problems}) }
}

fn removal(Removed { records, bytes }: Removed) -> Report {
    let text = format!("Removed {} ({}).", count(records, "record"), size(bytes));
    Report { text, json: json!({"removed": records, "bytes": bytes}), succeeded: true }
}

fn transfer(verb: &str, Contents { plans, kernels }: Contents) -> Report {
    let text = format!("{verb} {} and {}.", count(plans, "plan"), count(kernels, "kernel"));
    Report { text, json: json!({"plans": plans, "kernels": kernels}), succeeded: true }
}

fn size(bytes: u64) -> String {
    let units = [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    let unit = units.into_iter().find(|(scale, _)| bytes as f64 >= *scale);
    unit.map_or(format!("{bytes} B"), |(scale, unit)| format!("{:.1} {unit}", bytes as f64 / scale))
}

fn ago(age: Duration) -> String {
    let unit = [(86_400, "d"), (3600, "h"), (60, "min")].into_iter().find(|(seconds, _)| age.as_secs() >= *seconds);
    unit.map_or("just now".to_owned(), |(seconds, unit)| format!("{} {unit} ago", age.as_secs() / seconds))
}
