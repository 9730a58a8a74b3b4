//! The C helpers in `c/`, of which a file gets only those that it names, since `cc`'s time is the user's wait.
//!
//! A helper is called `stem_elem` for scalars and `stem_elemxLANES` for vectors: `exp_f32`, `select_i64x8`.
//! Its template follows a line of the form
//!
//! ```text
//! //> STEM[:ARGUMENT]... | scalar-or-vector [ELEM-or-VECTOR]... | [TARGET]...
//! ```
//!
//! The first template that fits is taken. An empty list fits all, and the stem `_` is the vector type itself.
//! [`Helper::placeholder`] lists what `$` stands for. `${...}` is a list with one entry for each lane, `#`.
//!
//! A stem that ends in `_by4` is the plain one on four vectors at once: see [`interleaved`].

use std::collections::HashSet;
use std::sync::LazyLock;

use stoker_ir::loops::Target;

use crate::target::register_bits;

const PRELUDE: &str = concat!(include_str!("c/prelude.c"), include_str!("c/probe.c"));
const SOURCES: [&str; 5] = [
    include_str!("c/masks.c"),
    include_str!("c/arithmetic.c"),
    include_str!("c/casts.c"),
    include_str!("c/memory.c"),
    include_str!("c/math.c"),
];
const ELEMS: [&str; 8] = ["mask", "u8", "i8", "i16", "i32", "i64", "f32", "f64"];

struct Template {
    /// Each with its argument.
    stems: Vec<(&'static str, &'static str)>,
    vector: bool,
    elems: Vec<&'static str>,
    targets: Vec<&'static str>,
    /// Without comments, which would be read as names.
    text: String,
}

static TEMPLATES: LazyLock<Vec<Template>> =
    LazyLock::new(|| SOURCES.iter().flat_map(|source| source.split("\n//> ").skip(1)).map(Template::parse).collect());

impl Template {
    fn parse(section: &'static str) -> Template {
        let (header, text) = section.split_once('\n').expect("a template follows its header");
        let mut fields = header.split(" | ").map(str::split_whitespace);
        let stems = fields.next().into_iter().flatten().map(|stem| stem.split_once(':').unwrap_or((stem, "")));
        let mut types = fields.next().expect("a header names its types");
        let code = text.lines().filter(|line| !line.is_empty() && !line.trim_start().starts_with("//"));
        Template {
            stems: stems.collect(),
            vector: types.next() == Some("vector"),
            elems: types.collect(),
            targets: fields.flatten().collect(),
            text: code.flat_map(|line| [line, "\n"]).collect(),
        }
    }

    /// The stem's argument, if this template makes the helper.
    fn argument_for(&self, helper: &Helper) -> Option<&'static str> {
        let target = match helper.target {
            Target::Sse2 => "sse2",
            Target::Avx2 => "avx2",
            Target::Avx512 => "avx512",
            Target::Neon => "neon",
            Target::Cuda(_) => unreachable!("a GPU gets no vector C"),
        };
        let allows = |list: &[&str], item| list.is_empty() || list.contains(&item);
        let has_type = allows(&self.elems, helper.elem) || self.elems.contains(&helper.kind);
        let fits = self.vector == helper.vector && has_type && allows(&self.targets, target);
        self.stems.iter().find(|(stem, _)| fits && *stem == helper.stem).map(|(_, argument)| *argument)
    }
}

struct Helper<'a> {
    stem: &'a str,
    /// The rest of the name.
    kind: &'a str,
    elem: &'static str,
    vector: bool,
    /// For a scalar, those of a full register of 32-bit values.
    lanes: usize,
    target: Target,
}

impl<'a> Helper<'a> {
    fn named(name: &'a str, target: Target) -> Option<Helper<'a>> {
        let (stem, kind) = name.rsplit_once('_').unwrap_or(("_", name));
        let (elem, lanes) = match kind.split_once('x') {
            Some((elem, lanes)) => (elem, Some(lanes.parse().ok()?)),
            None => (kind, None),
        };
        let elem = ELEMS.into_iter().find(|known| *known == elem)?;
        Some(Helper {
            stem,
            kind,
            elem,
            vector: lanes.is_some(),
            lanes: lanes.unwrap_or(register_bits(target) / 32),
            target,
        })
    }

    fn placeholder(&self, letter: char, argument: &str) -> String {
        let Helper { stem, elem, lanes, target, .. } = *self;
        let bits = elem[1..].parse().unwrap_or(32_usize);
        let size_suffix = ["b", "w", "d", "q"][(bits / 8).ilog2() as usize];
        match letter {
            // The stem, and its argument.
            'F' => stem.to_owned(),
            'X' => argument.to_owned(),
            // The element, its bits, and the lanes.
            'T' => elem.to_owned(),
            'B' => bits.to_string(),
            'N' => lanes.to_string(),
            // The vector, the integers of its width, the register that it is loaded into, and its mask.
            'V' => format!("{elem}x{lanes}"),
            'I' => format!("i{bits}x{lanes}"),
            'R' => format!("{}x{lanes}", if bits < 32 { "i32" } else { elem }),
            'M' => format!("maskx{lanes}"),
            // A lane of a mask, where masks are vectors.
            'L' => format!("i{}", register_bits(target) / lanes),
            // The suffix of C's math functions.
            'C' => if elem == "f32" { "f" } else { "" }.to_owned(),
            // Parts of x86 mnemonics: the prefix, the size, and the type or its widening.
            'P' => if target == Target::Sse2 { "" } else { "v" }.to_owned(),
            'Z' => size_suffix.to_owned(),
            'S' => match elem {
                "f32" => "ps".to_owned(),
                "f64" => "pd".to_owned(),
                "u8" => "zxbd".to_owned(),
                "i8" | "i16" => format!("sx{size_suffix}d"),
                _ => size_suffix.to_owned(),
            },
            // NEON's arrangement.
            'A' => format!("{lanes}{}", if bits == 64 { 'd' } else { 's' }),
            _ => panic!("no placeholder ${letter}"),
        }
    }

    fn expand(&self, mut text: &str, argument: &str) -> String {
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once('$') {
            expanded += before;
            if let Some((entry, rest)) = after.strip_prefix('{').and_then(|list| list.split_once('}')) {
                let entry = self.expand(entry, argument);
                let entries: Vec<_> = (0..self.lanes).map(|lane| entry.replace('#', &lane.to_string())).collect();
                expanded += &entries.join(", ");
                text = rest;
            } else {
                expanded += &self.placeholder(after.chars().next().expect("a letter follows $"), argument);
                text = &after[1..];
            }
        }
        expanded + text
    }

    fn definition(&self) -> Option<String> {
        if let Some((stem, copies)) = self.stem.rsplit_once("_by") {
            let plain = Helper { stem, ..*self }.definition()?;
            return Some(interleaved(&plain, self.stem, &self.placeholder('V', ""), copies.parse().ok()?));
        }
        TEMPLATES.iter().find_map(|template| Some(self.expand(&template.text, template.argument_for(self)?)))
    }
}

/// Makes `void stem_V(V x0, V *result0, V x1, ...)` of `V plain(V x)`, by writing each line once for each operand.
///
/// The plain function must be straight-line code, whose variables alone are named by lower-case letters only.
fn interleaved(plain: &str, stem: &str, vector: &str, copies: usize) -> String {
    let parameters: Vec<_> = (0..copies).map(|copy| format!("{vector} x{copy}, {vector} *result{copy}")).collect();
    let mut text = format!("INLINE void {stem}_{vector}({}) {{\n", parameters.join(", "));
    for line in plain.lines().filter(|line| line.starts_with(' ')) {
        for copy in 0..copies {
            for piece in line.replace("return", "*result =").split_inclusive(ends_name) {
                let (name, mark) = piece.split_at(piece.trim_end_matches(ends_name).len());
                let is_variable = !name.is_empty() && name.bytes().all(|letter| letter.is_ascii_lowercase());
                text += &if is_variable { format!("{name}{copy}{mark}") } else { piece.to_owned() };
            }
            text += "\n";
        }
    }
    text + "}\n"
}

fn ends_name(c: char) -> bool {
    !c.is_ascii_alphanumeric() && c != '_'
}

fn define_names_in(code: &str, target: Target, seen: &mut HashSet<String>, file: &mut String) {
    for name in code.split(ends_name) {
        if let Some(helper) = Helper::named(name, target)
            && !seen.contains(name)
        {
            seen.insert(name.to_owned());
            if let Some(definition) = helper.definition() {
                define_names_in(&definition, target, seen, file);
                *file += &definition;
            }
        }
    }
}

/// `code`, after all that it needs.
pub fn with_helpers(code: &str, target: Target) -> String {
    let mut file = PRELUDE.to_owned();
    define_names_in(code, target, &mut HashSet::new(), &mut file);
    file + code
}
