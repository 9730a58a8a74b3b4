//! The journal: what training processes tell the index, since they may not open it.
//!
//! A note is a file named after its subject. Each line in it is one piece of news.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use crate::folder::{At, entries, remove_file};
use crate::{Digest, Error, Folder, Name, from_hex, hex};

/// The way to do a product that was found fastest. `None` is the rules' own choice.
pub type Tuning = Option<u8>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum News {
    Hit,
    /// How long the record took to make.
    Cost(Duration),
}

pub(crate) enum Note {
    /// The record has also come, gone or been used, which its file shows.
    Record(Name, Vec<News>),
    Tuning(Digest, Tuning),
}

const TUNING: &str = "tuning-";

impl Folder {
    pub(crate) fn note(&self, name: &Name, news: Option<News>) -> Result<(), Error> {
        let line = match news {
            None => String::new(),
            Some(News::Hit) => "hit\n".to_owned(),
            Some(News::Cost(cost)) => format!("cost {}\n", cost.as_millis()),
        };
        self.add_line(&name.to_string(), &line)
    }

    pub(crate) fn note_tuning(&self, key: &Digest, tuning: Tuning) -> Result<(), Error> {
        let way = tuning.map_or("rules".to_owned(), |way| way.to_string());
        self.add_line(&format!("{TUNING}{}", hex(key)), &format!("{way}\n"))
    }

    fn add_line(&self, subject: &str, line: &str) -> Result<(), Error> {
        let path = self.join("journal").join(subject);
        self.create(&path)?.write_all(line.as_bytes()).at(&path)
    }

    /// The tunings that the index has not taken in yet.
    pub(crate) fn noted_tunings(&self) -> impl Iterator<Item = (Digest, Tuning)> {
        entries(&self.join("journal")).filter_map(|entry| match read(&entry.path())? {
            Note::Tuning(key, tuning) => Some((key, tuning)),
            Note::Record(..) => None,
        })
    }

    /// Each note is removed before it is handed over, so that one left again in the meantime is not lost.
    pub(crate) fn take_notes(&self, mut take: impl FnMut(Note) -> Result<(), Error>) -> Result<(), Error> {
        entries(&self.join("journal")).try_for_each(|entry| {
            let note = read(&entry.path());
            remove_file(&entry.path())?;
            note.map_or(Ok(()), &mut take)
        })
    }
}

fn read(path: &Path) -> Option<Note> {
    let (subject, text) = (path.file_name()?.to_str()?, std::fs::read_to_string(path).unwrap_or_default());
    if let Some(key) = subject.strip_prefix(TUNING) {
        return Some(Note::Tuning(from_hex(key)?, text.lines().last()?.parse().ok()));
    }
    let news = text.lines().filter_map(|line| match line {
        "hit" => Some(News::Hit),
        _ => Some(News::Cost(Duration::from_millis(line.strip_prefix("cost ")?.parse().ok()?))),
    });
    Some(Note::Record(Name::parse(subject)?, news.collect()))
}
