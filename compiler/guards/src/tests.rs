//! The shortcut must agree with a full walk, whatever happens to the objects between calls.

use std::ffi::CString;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use stoker_cpython::{Obj, code_hash};
use stoker_ir::guard::{Access, Check, Guards, Literal, Path};

use crate::describe::Words;
use crate::program::Program;
use crate::{Linked, describe};

const WORLD: &str = "
import abc, collections, functools, gc, weakref
class Base:
    rate = 1000
    def forward(self, x=1000): return x
class Slotted(Base): __slots__ = 'slot',
class Model(Slotted): pass
class Other(Slotted): pass
class Kind(abc.ABC): pass
def closure():
    inner = 1000
    return lambda: inner
def build():
    model = Model()
    model.slot, model.gain, model.sizes, model.read = 1000, 1000, [1000, (1000,)], closure()
    model.table = collections.OrderedDict(a=Base(), b=Base())
    model.kind, model.cached = Kind, functools.cache(lambda: setting)
    return model
setting, thousand = 1000, 1000
model = build()
";

/// Each is a change that the guards must notice, and how to undo it.
const CHANGES: [(&str, &str); 17] = [
    ("model.gain = None; model.gain = thousand + 1", "model.gain = None; model.gain = thousand + 0"),
    ("model.slot = None; model.slot = thousand + 1", "model.slot = None; model.slot = thousand + 0"),
    ("model.gain = 1000.0", "model.gain = 1000"),
    ("del model.slot", "model.slot = 1000"),
    ("model.rate = 1", "del model.rate"),
    ("Base.rate += 1", "Base.rate -= 1"),
    ("model.sizes[0] = None; model.sizes[0] = thousand + 1", "model.sizes[0] = None; model.sizes[0] = thousand + 0"),
    ("model.sizes[1] = None; model.sizes[1] = (thousand + 1,)", "model.sizes[1] = None; model.sizes[1] = (thousand,)"),
    ("model.sizes += [0] * 50", "del model.sizes[2:]"),
    ("model.table.move_to_end('a')", "model.table.move_to_end('b')"),
    ("model.table['b'] = model.table['a']", "model.table['b'] = Base()"),
    ("model.table['b'].extra = 1", "del model.table['b'].extra"),
    ("model.read.__closure__[0].cell_contents += 1", "model.read.__closure__[0].cell_contents -= 1"),
    ("code = Base.forward.__code__; Base.forward.__code__ = build.__code__", "Base.forward.__code__ = code"),
    ("model.__class__ = Other; Other.rate = 1", "del Other.rate"),
    ("setting = 1; model.cached.cache_clear()", "setting = 1000; model.cached.cache_clear()"),
    ("model.kind = abc.ABCMeta('K', (), {}); check(); model.kind.register(Base)", "model.kind = Kind"),
];

/// Changes that the guards must not mind.
const NOISE: [&str; 5] = [
    "model.steps = object()",
    "Base.count = object()",
    "model = None; model = build()",
    "model.__dict__ = dict(vars(model))",
    "pass",
];

fn guards(forward: &Obj) -> Guards {
    let mut guards = Guards::default();
    let mut path = |access| {
        guards.paths.push(access);
        Path::new(guards.paths.len() - 1)
    };
    let text = |name: &str| Literal::Str(name.to_owned());
    let model = path(Access::Input(0));
    let (class, dict) = (path(Access::TypeOf(model)), path(Access::InstanceDict(model)));
    let [gain, rate, sizes, read, table, kind, cached] =
        ["gain", "rate", "sizes", "read", "table", "kind", "cached"].map(|name| path(Access::Key(dict, text(name))));
    let [class_rate, method, member] =
        ["rate", "forward", "slot"].map(|name| path(Access::ClassAttr(class, name.into())));
    let pair = path(Access::Index(sizes, 1));
    let cells = path(Access::Field(read, "__closure__".into()));
    let cell = path(Access::Index(cells, 0));
    let items = path(Access::Items(table));
    let values = [1, 3].map(|index| path(Access::Index(items, index)));
    let value_dict = path(Access::InstanceDict(values[1]));
    let accesses = [
        Access::Described(model, member),
        Access::Index(sizes, 0),
        Access::Index(pair, 0),
        Access::Field(cell, "cell_contents".into()),
        Access::Call(cached, Vec::new()),
    ];
    let thousands = [gain, class_rate].into_iter().chain(accesses.map(&mut path));
    guards.checks = thousands.map(|path| (path, Check::Equals(Literal::Int(1000)))).collect();
    guards.checks.extend([
        (rate, Check::Missing),
        (sizes, Check::Len(2)),
        (table, Check::Keys(vec![text("a"), text("b")])),
        (value_dict, Check::Keys(Vec::new())),
        (method, Check::Function(code_hash(&forward.getattr("__code__").unwrap()))),
        (class, Check::VirtualSubclass(kind, false)),
    ]);
    guards.distinct.push(values.to_vec());
    guards
}

struct World<'py> {
    globals: Bound<'py, PyDict>,
    guards: Guards,
}

impl<'py> World<'py> {
    fn with(test: impl FnOnce(World)) {
        Python::initialize();
        Python::attach(|py| {
            let mut world = World { globals: PyDict::new(py), guards: Guards::default() };
            world.run(WORLD);
            world.guards = guards(&world.eval("Base.forward"));
            test(world);
        });
    }

    fn run(&self, source: &str) {
        self.globals.py().run(&CString::new(source).unwrap(), Some(&self.globals), None).unwrap();
    }

    fn eval(&self, source: &str) -> Obj<'py> {
        self.globals.py().eval(&CString::new(source).unwrap(), Some(&self.globals), None).unwrap()
    }

    fn passes(&self, linked: &Linked) -> bool {
        linked.find_in(self.globals.py(), &[self.eval("model")]).is_some()
    }

    fn failure(&self) -> String {
        let (py, names) = (self.globals.py(), []);
        let program = Program::link(py, &self.guards, &[]).unwrap();
        let mut walk = program.start();
        let failure = program.walk(py, &[self.eval("model")], &mut walk, |_, _| ()).unwrap_err();
        failure.in_words(&Words::new(&self.guards, &names), &|path| walk.object(py, path), &walk.bindings)
    }
}

#[test]
fn every_change_is_noticed_whatever_came_before() {
    World::with(|world| {
        let mut seed = 1u64;
        let mut below = |bound: usize| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) as usize % bound
        };
        for _ in 0..25 {
            let linked = Linked::new(world.globals.py(), &world.guards).unwrap();
            for _ in 0..12 {
                world.run(NOISE[below(NOISE.len())]);
                assert!((0..[1, 3, 40][below(3)]).all(|_| world.passes(&linked)));
                let (change, undo) = CHANGES[below(CHANGES.len())];
                for part in change.split("; check(); ") {
                    assert!(world.passes(&linked), "before {part}");
                    world.run(part);
                }
                assert!(!world.passes(&linked), "{change}");
                world.run(undo);
            }
        }
    });
}

#[test]
fn guards_keep_no_object_or_class_alive() {
    World::with(|world| {
        let linked = Linked::new(world.globals.py(), &world.guards).unwrap();
        assert!((0..5).all(|_| world.passes(&linked)));
        world.run("refs = [weakref.ref(x) for x in (model, Model, Base.forward, model.read, model.table['a'])]");
        world.run("del model, Model, Other, Slotted, Base; gc.collect()");
        assert_eq!(world.eval("[ref() for ref in refs]").to_string(), "[None, None, None, None, None]");
    });
}

#[test]
fn a_failure_names_the_place_and_both_values() {
    for (change, expected) in [
        ("model.sizes[1] = ('x',)", "self.sizes[1][0] was 1000, and is now text with hash"),
        ("model.rate = build", "self.rate was absent, and is now a function with code"),
        ("del model.slot", "self.slot was 1000, and is now absent"),
        (
            "model.table.move_to_end('a')",
            "self.table was a dict with keys ['a', 'b'], and is now a dict with keys ['b', 'a']",
        ),
        ("model.table['a'] = model.table['b']", "self.table['a'] and self.table['b'] were distinct"),
    ] {
        World::with(|world| {
            world.run(change);
            assert!(world.failure().starts_with(expected), "{}", world.failure());
        });
    }
}

#[test]
fn a_modules_registries_read_as_attributes() {
    let key = |dict, name: &str| Access::Key(Path(dict), Literal::Str(name.to_owned()));
    let mut paths = vec![Access::Input(0)];
    for (registry, name) in [("_modules", "layers"), ("_modules", "0"), ("_parameters", "weight")] {
        let owner = paths.len() as u32 - 1;
        paths.extend([Access::InstanceDict(Path(owner)), key(owner + 1, registry), key(owner + 2, name)]);
    }
    assert_eq!(describe(&Guards { paths, ..Guards::default() }, Path(9)), "self.layers[0].weight");
}
