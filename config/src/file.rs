//! `stoker.toml`, and `[tool.stoker]` in `pyproject.toml`.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use crate::keys::{Given, KEYS};
use crate::{ConfigError, Settings, nearest};

const LARGEST_FILE: u64 = 1 << 20;

pub struct SettingsFile {
    pub path: PathBuf,
    text: String,
}

/// The nearest file in `start` or above it.
pub fn find(start: &Path) -> Result<Option<SettingsFile>, ConfigError> {
    // A file can name a compiler to run, so the search does not climb into a folder such as /tmp.
    let open_to_all = |folder: &Path| folder.metadata().is_ok_and(|about| about.permissions().mode() & 0o002 != 0);
    for folder in start.ancestors().take_while(|folder| *folder == start || !open_to_all(folder)) {
        let own = folder.join("stoker.toml");
        if own.is_file() {
            return read(&own).map(Some);
        }
        let project = folder.join("pyproject.toml");
        if read_bytes(&project).is_ok_and(|bytes| has_our_table(&String::from_utf8_lossy(&bytes))) {
            return read(&project).map(Some);
        }
    }
    Ok(None)
}

pub fn read(path: &Path) -> Result<SettingsFile, ConfigError> {
    let error = |problem| ConfigError { place: path.display().to_string(), problem };
    let bytes = read_bytes(path).map_err(|cause| error(format!("cannot read it: {cause}")))?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(error("it is larger than 1 MiB, the limit for a settings file".to_owned()));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| error("it is not UTF-8 text, as TOML must be; save it as UTF-8".to_owned()))?;
    Ok(SettingsFile { path: path.to_owned(), text })
}

fn read_bytes(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A mistake in a `pyproject.toml` that does not concern us is not ours to report.
fn has_our_table(pyproject: &str) -> bool {
    DeTable::parse(pyproject).map_or(pyproject.contains("[tool.stoker"), |root| our_table(root.get_ref()).is_some())
}

impl SettingsFile {
    pub fn apply(&self, settings: &mut Settings, home: Option<&Path>) -> Result<(), ConfigError> {
        let root = DeTable::parse(&self.text).map_err(|cause| {
            let at = cause.span().map_or(0, |span| span.start);
            self.error_at(at, format!("this is not valid TOML: {}{}", cause.message(), self.lookalike_hint(at)))
        })?;
        if self.path.ends_with("pyproject.toml") {
            return our_table(root.get_ref()).map_or(Ok(()), |table| self.apply_table(table, "", settings, home));
        }
        self.apply_table(root.get_ref(), "", settings, home)
    }

    /// `[cache]` with `dir` in it means `cache_dir`. A `[tool.stoker]` or `[stoker]` heading changes nothing.
    fn apply_table(
        &self,
        table: &DeTable,
        prefix: &str,
        settings: &mut Settings,
        home: Option<&Path>,
    ) -> Result<(), ConfigError> {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        let mut entries: Vec<_> = table.iter().collect();
        entries.sort_by_key(|(written, _)| written.span().start);
        for (written, value) in entries {
            let name = format!("{prefix}{}", written.get_ref().replace('-', "_"));
            if let Some(inner) = value.get_ref().as_table() {
                let prefix = if name == "tool" || name == "stoker" { String::new() } else { format!("{name}_") };
                self.apply_table(inner, &prefix, settings, home)?;
                continue;
            }
            let error = |problem| self.error_at(written.span().start, problem);
            let Some(key) = KEYS.iter().find(|key| key.name == name) else {
                let suggestion = nearest(&name, KEYS.iter().map(|key| key.name));
                return Err(error(format!("there is no setting {name:?}; did you mean {suggestion:?}?")));
            };
            as_text(value.get_ref(), key.name)
                .and_then(|text| (key.set)(settings, Given { text: text.trim(), folder, home }))
                .map_err(|problem| error(format!("{name}: {problem}")))?;
        }
        Ok(())
    }

    /// Text pasted from a web page or a document can hold characters that only look like TOML's own.
    fn lookalike_hint(&self, offset: usize) -> &'static str {
        match self.text.lines().nth(self.line_of(offset) - 1) {
            Some(line) if line.contains('\u{a0}') => "; the line has a no-break space, so type it again",
            Some(line) if line.contains(['“', '”', '‘', '’']) => {
                "; the line has curly quotes, so type it again"
            }
            _ => "",
        }
    }

    fn line_of(&self, offset: usize) -> usize {
        1 + self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
    }

    fn error_at(&self, offset: usize, problem: String) -> ConfigError {
        let line = self.line_of(offset);
        ConfigError { place: format!("{}:{line}", self.path.display()), problem }
    }
}

fn our_table<'a, 'text>(pyproject: &'a DeTable<'text>) -> Option<&'a DeTable<'text>> {
    pyproject.get("tool")?.get_ref().get("stoker")?.get_ref().as_table()
}

/// The value as it would be written in the environment, so that one reader serves both.
fn as_text(value: &DeValue, key: &str) -> Result<String, String> {
    match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(switch) => Ok(switch.to_string()),
        DeValue::Float(number) => Ok(number.as_str().to_owned()),
        DeValue::Integer(number) => match i128::from_str_radix(number.as_str(), number.radix()) {
            Ok(number) => Ok(number.to_string()),
            Err(cause) => Err(cause.to_string()),
        },
        DeValue::Array(items) if key == "log" || key == "cc" => {
            let words = items.iter().map(|item| item.get_ref().as_str().ok_or("expected a list of strings"));
            shlex::try_join(words.collect::<Result<Vec<_>, _>>()?).map_err(|cause| cause.to_string())
        }
        DeValue::Array(_) | DeValue::Table(_) | DeValue::Datetime(_) => {
            Err(format!("expected one string, number or boolean, but found a TOML {}", value.type_str()))
        }
    }
}
