//! The program's `str` and `bytes`. They may be secret, and often they are only passed along.
//!
//! The interpreter works on a copy, which it knows by its identity. Until something looks at the copy, the guard is
//! only that text is there. After that it is on a hash. Guards and scripts that need the text take it from its path.
//!
//! ```text
//! {**batch}                 any text will do, and the result holds the caller's own
//! if mode == "sum"          a hash of mode
//! return f"Bearer {token}"  a hash of token, and the script joins "Bearer " to it
//! ```

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};
use rustc_hash::FxHashMap;
use stoker_ir::guard::{Access, Check, Literal, Path};

use crate::Obj;
use crate::known::address;
use crate::natives::NativeCall;
use crate::tracer::Tracer;

/// Shorter text is too likely to be part of another by chance.
const SHORTEST_PART: usize = 6;

/// The methods whose result the guards compute themselves, so that it is no more looked at than the receiver was.
const CONVERSIONS: &str = "capitalize casefold decode encode hex lower lstrip removeprefix removesuffix replace \
                           rstrip strip swapcase title upper";

#[derive(Default)]
pub struct Texts<'py> {
    /// By the address of each copy, which is held so that the address stays its own.
    copies: FxHashMap<usize, (Obj<'py>, Path)>,
    /// Where each value that was looked at was first found.
    seen: FxHashMap<Literal, Path>,
    /// Those among them that are long enough to be searched for, in order.
    long: Vec<(Obj<'py>, Path)>,
}

/// How a script can make text from some of the program's.
pub enum Spelling<'py> {
    Whole(Path),
    Slice(Path, usize, usize),
    Between(Obj<'py>, Path, Obj<'py>),
}

pub fn is_text(value: &Obj<'_>) -> bool {
    value.is_exact_instance_of::<PyString>() || value.is_exact_instance_of::<PyBytes>()
}

fn is_special(name: &str) -> bool {
    name.starts_with("__") && name.ends_with("__")
}

impl<'py> Tracer<'_, 'py> {
    /// Whether text at this path names a part of the program, as `__name__` does, and is not its data.
    pub fn holds_names(&self, mut path: Path) -> bool {
        let reads = self.reads.borrow();
        loop {
            path = match &reads.guards.paths[path.index()] {
                Access::Field(_, name) => return name != "cell_contents" && !name.contains("defaults"),
                Access::ClassAttr(_, name) | Access::SuperAttr(_, _, name) => return is_special(name),
                Access::Key(_, Literal::Str(name)) => return is_special(name),
                Access::Described(_, parent) | Access::Index(parent, _) => *parent,
                _ => return false,
            }
        }
    }

    pub(super) fn import_text(&self, path: Path, text: &Obj<'py>) -> PyResult<Obj<'py>> {
        self.check(path, Check::AnyText { is_bytes: text.is_instance_of::<PyBytes>() });
        let copy = stoker_cpython::copy_text(text)?;
        self.reads.borrow_mut().texts.copies.insert(address(&copy), (copy.clone(), path));
        Ok(copy)
    }

    /// Guards a literal that holds text.
    pub(super) fn check_hash(&self, path: Path, value: &Obj<'py>, literal: Literal) {
        self.check(path, Check::Hashed(stoker_ir::digest(&literal)));
        let texts = &mut self.reads.borrow_mut().texts;
        if let std::collections::hash_map::Entry::Vacant(unseen) = texts.seen.entry(literal) {
            unseen.insert(path);
            let is_long = is_text(value) && value.len().is_ok_and(|length| length >= SHORTEST_PART);
            texts.long.extend(is_long.then(|| (value.clone(), path)));
        }
    }

    /// Where the text was found of which this is the copy.
    pub fn text_path(&self, value: &Obj<'py>) -> Option<Path> {
        is_text(value).then(|| self.reads.borrow().texts.copies.get(&address(value)).map(|(_, path)| *path))?
    }

    /// The program's own text for a copy of it, under a guard. Anything else is returned as it is.
    pub fn look_at(&self, value: &Obj<'py>) -> Obj<'py> {
        let found = self.text_path(value).and_then(|path| Some((path, self.found(path)?)));
        let Some((path, text)) = found else { return value.clone() };
        if let Some(literal) = stoker_guards::literal_of(&text) {
            self.check_hash(path, &text, literal);
        }
        text
    }

    /// The literal for a value, with guards on all the text in it.
    pub fn literal(&self, value: &Obj<'py>) -> Option<Literal> {
        let literal = stoker_guards::literal_of(value)?;
        if literal.has_text() {
            self.plain(value).ok()?;
        }
        Some(literal)
    }

    /// The same read, with a path in place of any of the program's text.
    pub(super) fn without_text(&self, access: Access) -> Access {
        let reads = self.reads.borrow();
        let seen = |literal: &Literal| reads.texts.seen.get(literal).copied();
        let is_namespace =
            |dict: &Path| matches!(reads.guards.paths[dict.index()], Access::InstanceDict(_) | Access::Field(..));
        match access {
            Access::Key(dict, ref key @ (Literal::Str(_) | Literal::Bytes(_))) if !is_namespace(&dict) => {
                seen(key).map_or(access, |text| Access::KeyAt(dict, text))
            }
            Access::Call(callee, mut args) => match (0..).zip(&args).find_map(|(at, arg)| Some((at, seen(arg)?))) {
                Some((position, text)) => {
                    args[position as usize] = Literal::None;
                    Access::CallWithText(callee, args, position, text)
                }
                None => Access::Call(callee, args),
            },
            other => other,
        }
    }

    pub fn text_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let Some([receiver, rest @ ..]) = call.positional() else { return Ok(None) };
        let is_own = |_: &Path| call.callee.getattr("__objclass__").is_ok_and(|class| class.is(receiver.get_type()));
        let converts = |_: &Path| CONVERSIONS.split_whitespace().any(|method| method == call.method);
        let Some(path) = self.text_path(receiver).filter(converts).filter(is_own) else { return Ok(None) };
        let Some(args) = rest.iter().map(|arg| self.literal(arg)).collect() else { return Ok(None) };
        let converted = self.reading_method(path, call.method, args);
        // Where it raises, the real call is to say how.
        if self.found(self.path(converted.clone())).is_none() { Ok(None) } else { self.read(converted) }
    }

    /// `None` for text that owes nothing to the program's.
    pub fn spelling(&self, text: &Obj<'py>, literal: &Literal) -> PyResult<Option<Spelling<'py>>> {
        let texts = &self.reads.borrow().texts;
        if let Some(path) = texts.seen.get(literal) {
            return Ok(Some(Spelling::Whole(*path)));
        }
        if !is_text(text) || text.len()? < SHORTEST_PART {
            return Ok(None);
        }
        for (own, path) in texts.long.iter().filter(|(own, _)| own.get_type().is(text.get_type())) {
            if let Ok(start) = own.call_method1("find", (text,))?.extract::<usize>() {
                return Ok(Some(Spelling::Slice(*path, start, start + text.len()?)));
            }
            if text.contains(own)? {
                let (before, _, after): (_, Obj<'py>, _) = text.call_method1("partition", (own,))?.extract()?;
                return Ok(Some(Spelling::Between(before, *path, after)));
            }
        }
        Ok(None)
    }

    /// Whether a tuple must be built item by item, since one of them may be the program's text.
    pub fn may_hold_text(&self, value: &Obj<'py>, literal: &Literal) -> bool {
        value.is_exact_instance_of::<PyTuple>() && literal.has_text() && !self.reads.borrow().texts.copies.is_empty()
    }

    /// A message to be stored, with the program's text left out.
    pub fn blanked(&self, message: String) -> String {
        let reads = self.reads.borrow();
        let mut texts: Vec<&str> = reads.texts.copies.values().filter_map(|(copy, _)| copy.extract().ok()).collect();
        texts.retain(|text| text.len() >= SHORTEST_PART);
        texts.sort_by_key(|text| (std::cmp::Reverse(text.len()), *text));
        texts.into_iter().fold(message, |message, text| message.replace(text, "..."))
    }
}
