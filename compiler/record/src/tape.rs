//! The graphs under construction, and what each stand-in means in them.
//!
//! A storage has one current value. A stand-in is a chain of views on a storage, so reading it applies the chain to
//! that value, and writing through it gives the storage a new one.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use stoker_ir::Operator;
use stoker_ir::graph::{Arg, Aten, Effect, Graph, Node, Op, Value, View};
use stoker_ir::{DType, Size, TensorType};

use crate::changing::Changing;
use crate::checkpoints::Checkpoints;
use crate::copies::Copies;
use crate::history::origins::Origins;
use crate::numbers::Symbols;
use crate::{Failure, Obj, TensorId, unsupported};

stoker_ir::index_type!(
    /// The memory that a tensor shares with its views, within one segment.
    StorageId, "m"
);

stoker_ir::index_type!(
    /// A storage as a whole, or a view of another window.
    WindowId, "w"
);

pub struct Storage {
    pub segment: usize,
    pub whole: WindowId,
    pub value: Value,
    /// Counts the writes.
    pub version: u32,
    /// The first stand-in that was made after the last write.
    pub written_before: Option<TensorId>,
    /// The first of the storages that may be the same memory at run time. Each segment has its own for it.
    pub family: StorageId,
    /// Its position among the segment's inputs.
    pub input: Option<usize>,
    /// Its first contents, if the code wrote them out.
    pub constant: Option<Py<PyAny>>,
    /// It is a copy of this storage, or was copied, where eager makes a view if a size that depends on data is 1.
    pub maybe_shared: Option<StorageId>,
    /// It was made in inference mode.
    pub is_inference: bool,
    /// The first stand-in for it, which is its views' base.
    pub owner: Option<TensorId>,
}

pub struct Window {
    pub storage: StorageId,
    parent: Option<(WindowId, View)>,
    pub ty: TensorType,
    /// From the storage's first element.
    pub offset: Size,
    /// Its value at one version of the storage.
    cached: Option<(u32, Value)>,
}

pub struct Input {
    /// The script's name for the real tensor.
    pub handle: TensorId,
    /// What this segment computes with.
    pub stand_in: TensorId,
    /// Where gradients end, if it requires them. It is `stand_in` unless that has a history.
    pub leaf: Option<TensorId>,
    /// Its `grad_fn` when the segment began.
    pub history: Py<PyAny>,
    pub storage: StorageId,
    pub value: Value,
    /// Since the last write to it, a view of it from before that write has been used.
    pub has_stale_use: bool,
    /// It has been written without autograd's seeing that.
    pub has_unseen_write: bool,
}

impl Input {
    /// Whether its sizes or strides have been changed in place.
    pub fn is_moved(&self, tape: &Tape) -> bool {
        tape.window_of(self.stand_in) != tape.storage(self.storage).whole
    }
}

/// A segment under construction.
#[derive(Default)]
pub struct Draft {
    pub graph: Graph,
    pub inputs: Vec<Input>,
    pub objects: Vec<Py<PyAny>>,
    /// The traced code has run a backward in it.
    pub is_differentiated: bool,
    pub origins: Origins,
}

pub struct Tape {
    symbols: Symbols,
    stand_ins: Vec<(Py<PyAny>, WindowId)>,
    by_address: FxHashMap<usize, TensorId>,
    /// The same for wrapper subclasses.
    shells: FxHashMap<usize, TensorId>,
    windows: Vec<Window>,
    pub storages: Vec<Storage>,
    pub drafts: Vec<Draft>,
    /// The segment that new nodes join.
    pub segment: usize,
    pub in_backward: bool,
    /// The first stand-in that the segment's backward made.
    first_of_backward: TensorId,
    /// While this is set, it gathers the operands of each operator.
    pub operands_seen: Option<Vec<TensorId>>,
    /// How many operators on lists of tensors are being expanded.
    pub open_lists: usize,
    /// Whether the current call was made in inference mode.
    pub in_inference: bool,
    /// Whether the current call has done something that must not be done twice.
    pub call_has_effects: bool,
    /// Storages from this one on are the current call's temporaries.
    first_temporary: usize,
    /// Families with several of the caller's tensors in them. No guard keeps other tensors apart from these.
    pub overlapping: FxHashSet<StorageId>,
    pub written: FxHashSet<StorageId>,
    pub writes_to_inputs: u64,
    pub copies: Copies,
    /// The earliest storage that has been written since this was last taken.
    pub earliest_written: Option<StorageId>,
    /// Tensors that may be views, and whose memory only eager can write rightly, each with the reason.
    pub unwritable_views: Vec<(TensorId, &'static str)>,
    /// The storage offset of each of the caller's tensors, and whether the plan depends on it.
    pub offsets: BTreeMap<TensorId, (i64, bool)>,
    /// The current call has a segment to itself.
    pub is_isolated: bool,
    /// A custom operator only gives stand-ins of the right types.
    pub is_predicting: bool,
    pub checkpoints: Checkpoints,
    /// Set while an input is given a history, by a `clone` that the graph must not see.
    pub next_clone_aliases: bool,
    pub lines: crate::lines::Lines,
    /// How many `torch.func` transforms are open.
    pub transforms: usize,
    /// How many operators are in the hands of a wrapper subclass.
    pub open_wrappers: usize,
    /// The next operator is left to the wrapper among its arguments.
    pub declines_next: bool,
    /// The open checkpoint has a policy.
    pub asks_what_is_saved: bool,
    /// Floats that torch has been given as their hints. See [`crate::changing`].
    pub changing: Vec<Changing>,
    /// Counts the collectives.
    pub collectives: usize,
}

impl Tape {
    pub fn new(symbols: Symbols) -> Tape {
        Tape {
            symbols,
            stand_ins: Vec::new(),
            by_address: FxHashMap::default(),
            windows: Vec::new(),
            storages: Vec::new(),
            drafts: vec![Draft::default()],
            segment: 0,
            in_backward: false,
            first_of_backward: TensorId(0),
            operands_seen: None,
            open_lists: 0,
            in_inference: false,
            call_has_effects: false,
            first_temporary: 0,
            overlapping: FxHashSet::default(),
            unwritable_views: Vec::new(),
            written: FxHashSet::default(),
            writes_to_inputs: 0,
            copies: Copies::default(),
            earliest_written: None,
            offsets: BTreeMap::new(),
            is_isolated: false,
            is_predicting: false,
            checkpoints: Checkpoints::default(),
            next_clone_aliases: false,
            lines: Default::default(),
            transforms: 0,
            shells: FxHashMap::default(),
            open_wrappers: 0,
            declines_next: false,
            asks_what_is_saved: false,
            changing: Vec::new(),
            collectives: 0,
        }
    }

    pub fn draft(&mut self) -> &mut Draft {
        &mut self.drafts[self.segment]
    }

    pub fn find(&self, object: &Obj<'_>) -> Option<TensorId> {
        self.by_address.get(&(object.as_ptr() as usize)).copied()
    }

    pub fn find_with_shells(&self, object: &Obj<'_>) -> Option<TensorId> {
        self.find(object).or_else(|| self.shells.get(&(object.as_ptr() as usize)).copied())
    }

    pub fn add_shell(&mut self, wrapper: &Obj<'_>, ty: TensorType) -> TensorId {
        let (value, shell) = (self.draft().graph.add_value(ty), self.next_tensor());
        let window = self.add_storage(value);
        self.shells.insert(wrapper.as_ptr() as usize, shell);
        self.stand_ins.push((wrapper.clone().unbind(), window));
        shell
    }

    pub fn is_shell(&self, tensor: TensorId) -> bool {
        self.shells.contains_key(&(self.stand_ins[tensor.index()].0.as_ptr() as usize))
    }

    pub fn object<'py>(&self, py: Python<'py>, tensor: TensorId) -> Obj<'py> {
        self.stand_ins[tensor.index()].0.bind(py).clone()
    }

    /// The input of this segment that a stand-in is.
    pub fn input(&self, tensor: TensorId) -> Option<&Input> {
        let position = self.position_of_input(tensor)?;
        Some(&self.drafts[self.segment].inputs[position]).filter(|input| input.stand_in == tensor)
    }

    /// The position of the input in whose memory a stand-in of this segment lies.
    pub fn position_of_input(&self, tensor: TensorId) -> Option<usize> {
        self.storage(self.storage_of(tensor)).input.filter(|_| self.is_current(tensor))
    }

    /// What the next stand-in will be called.
    pub fn next_tensor(&self) -> TensorId {
        TensorId::new(self.stand_ins.len())
    }

    pub fn next_storage(&self) -> StorageId {
        StorageId::new(self.storages.len())
    }

    /// Gives the position of its first node.
    pub fn start_backward(&mut self) -> usize {
        self.flush_assertions();
        (self.in_backward, self.first_of_backward) = (true, self.next_tensor());
        self.draft().graph.nodes.len()
    }

    pub fn is_from_forward(&self, tensor: TensorId) -> bool {
        tensor < self.first_of_backward
    }

    pub fn is_current(&self, tensor: TensorId) -> bool {
        self.storage(self.storage_of(tensor)).segment == self.segment
    }

    pub fn window_of(&self, tensor: TensorId) -> WindowId {
        self.stand_ins[tensor.index()].1
    }

    pub fn window(&self, window: WindowId) -> &Window {
        &self.windows[window.index()]
    }

    pub fn storage_of(&self, tensor: TensorId) -> StorageId {
        self.window(self.window_of(tensor)).storage
    }

    pub fn storage(&self, storage: StorageId) -> &Storage {
        &self.storages[storage.index()]
    }

    pub fn storage_mut(&mut self, storage: StorageId) -> &mut Storage {
        &mut self.storages[storage.index()]
    }

    /// The type and offset, as simple as the guards so far make them.
    pub fn geometry(&self, window: WindowId) -> (TensorType, Size) {
        let window = self.window(window);
        (self.symbols.simplify(&window.ty), self.symbols.simplify(&window.offset))
    }

    pub fn add_stand_in(&mut self, object: &Obj<'_>, window: WindowId) -> TensorId {
        let tensor = self.next_tensor();
        self.by_address.insert(object.as_ptr() as usize, tensor);
        self.stand_ins.push((object.clone().unbind(), window));
        self.storage_mut(self.window(window).storage).owner.get_or_insert(tensor);
        tensor
    }

    pub fn rebind(&mut self, tensor: TensorId, window: WindowId) {
        self.stand_ins[tensor.index()].1 = window;
    }

    /// New memory that holds this value.
    pub fn add_storage(&mut self, value: Value) -> WindowId {
        let (storage, whole) = (self.next_storage(), WindowId::new(self.windows.len()));
        let ty = self.draft().graph.ty(value).clone();
        self.windows.push(Window { storage, parent: None, ty, offset: Size::ZERO, cached: None });
        let (segment, family) = (self.segment, storage);
        self.storages.push(Storage {
            segment,
            whole,
            value,
            version: 0,
            written_before: None,
            family,
            input: None,
            constant: None,
            maybe_shared: None,
            is_inference: self.in_inference,
            owner: None,
        });
        whole
    }

    /// `offset` counts from the storage's first element, whatever the view.
    pub fn add_view(&mut self, source: WindowId, view: View, ty: TensorType, offset: Size) -> WindowId {
        let window = self.window(source);
        if window.ty == ty && window.offset == offset && !matches!(view, View::Permute(_)) {
            return source;
        }
        let storage = window.storage;
        let parent = if matches!(view, View::AsStrided { .. }) { self.storage(storage).whole } else { source };
        self.windows.push(Window { storage, parent: Some((parent, view)), ty, offset, cached: None });
        WindowId::new(self.windows.len() - 1)
    }

    pub fn flush_assertions(&mut self) {
        for cond in self.symbols.take_assertions() {
            self.draft().graph.nodes.push(Node { op: Op::Assert(cond), args: Vec::new(), results: Vec::new() });
        }
    }

    pub fn emit(&mut self, op: Op, args: Vec<Arg<Value>>, types: Vec<Option<TensorType>>) -> Vec<Option<Value>> {
        self.flush_assertions();
        self.call_has_effects |= matches!(&op, Op::Aten(Aten { effect: Effect::Random | Effect::Opaque, .. }));
        let line = self.lines.now();
        let graph = &mut self.draft().graph;
        let results: Vec<Option<Value>> = types.into_iter().map(|ty| ty.map(|ty| graph.add_value(ty))).collect();
        if line.is_some() {
            graph.lines.resize(graph.types.len(), line);
        }
        graph.nodes.push(Node { op, args, results: results.clone() });
        results
    }

    pub fn emit_one(&mut self, op: Op, args: Vec<Arg<Value>>, ty: TensorType) -> Value {
        self.emit(op, args, vec![Some(ty)])[0].expect("a type was given")
    }

    pub fn emit_view(&mut self, view: View, source: Value, ty: TensorType) -> Value {
        self.emit_one(Op::View(view), vec![Arg::Tensor(source)], ty)
    }

    /// The window's current value. Views enter the graph only here, so those that nothing reads never do.
    pub fn read(&mut self, window: WindowId) -> Value {
        let &Storage { version, value, segment, .. } = self.storage(self.window(window).storage);
        assert_eq!(segment, self.segment, "a stand-in was used outside its segment");
        self.note_read_for_checkpoint(self.window(window).storage);
        let mut unread = Vec::new();
        let mut next = window;
        let mut value = loop {
            match self.window(next) {
                Window { cached: Some((seen, value)), .. } if *seen == version => break *value,
                Window { parent: Some((parent, view)), .. } => {
                    unread.push((next, view.clone()));
                    next = *parent;
                }
                Window { parent: None, .. } => break value,
            }
        };
        for (window, view) in unread.into_iter().rev() {
            value = self.emit_view(view, value, self.window(window).ty.clone());
            self.windows[window.index()].cached = Some((version, value));
        }
        value
    }

    /// Makes the next read start from the storage's value.
    pub fn forget_value(&mut self, window: WindowId) {
        self.windows[window.index()].cached = None;
    }

    /// The same for every view of these storages that have been written, which may remember what was put into it.
    pub fn forget_written(&mut self, is_chosen: impl Fn(StorageId) -> bool) {
        for window in &mut self.windows {
            if self.storages[window.storage.index()].version > 0 && is_chosen(window.storage) {
                window.cached = None;
            }
        }
    }

    pub fn read_tensor(&mut self, tensor: TensorId) -> Value {
        self.read(self.window_of(tensor))
    }

    pub fn is_view(&self, tensor: TensorId) -> bool {
        self.storage(self.storage_of(tensor)).owner != Some(tensor)
    }

    pub fn family_of(&self, tensor: TensorId) -> StorageId {
        self.storage(self.storage_of(tensor)).family
    }

    /// Where the tensor's memory starts in the real storage, in elements of this dtype. `None` if no guard can say.
    pub fn guard_storage_offset(&mut self, tensor: TensorId, dtype: DType) -> Option<i64> {
        let storage = self.storage(self.storage_of(tensor));
        let Some(position) = storage.input else { return Some(0) };
        let same_width = self.window(storage.whole).ty.dtype.bytes() == dtype.bytes();
        let handle = self.drafts[self.segment].inputs[position].handle;
        let (offset, is_guarded) = self.offsets.get_mut(&handle).filter(|_| same_width)?;
        *is_guarded = true;
        Some(*offset)
    }

    pub fn merge_families(&mut self, families: &FxHashSet<StorageId>, into: StorageId) {
        for storage in self.storages.iter_mut().filter(|storage| families.contains(&storage.family)) {
            storage.family = into;
        }
        self.checkpoints.merge_families(families, into);
    }

    /// This segment's other inputs that may be the same memory.
    pub fn rivals(&self, storage: StorageId) -> impl Iterator<Item = &Storage> {
        let family = self.storage(storage).family;
        let others = self.drafts[self.segment].inputs.iter().filter(move |input| input.storage != storage);
        others.map(|input| self.storage(input.storage)).filter(move |other| other.family == family)
    }

    pub fn start_call(&mut self) {
        (self.call_has_effects, self.first_temporary) = (false, self.storages.len());
    }

    pub fn note_change(&mut self, storage: StorageId) {
        self.call_has_effects |= storage.index() < self.first_temporary;
        self.writes_to_inputs += u64::from(self.storage(storage).input.is_some());
        self.earliest_written = Some(self.earliest_written.map_or(storage, |earliest| earliest.min(storage)));
    }

    pub fn start_segment(&mut self) {
        self.flush_assertions();
        self.carry_checkpoint_over();
        self.drafts.push(Draft::default());
        self.segment += 1;
    }

    pub fn check_write_for_views(&self, storage: StorageId) -> Result<(), Failure> {
        match self.unwritable_views.iter().find(|(view, _)| self.family_of(*view) == self.storage(storage).family) {
            Some((_, reason)) => unsupported(*reason),
            None => Ok(()),
        }
    }

    /// The input in whose memory a stand-in of this segment lies.
    pub fn input_around(&mut self, tensor: TensorId) -> Option<&mut Input> {
        let position = self.position_of_input(tensor)?;
        Some(&mut self.draft().inputs[position])
    }

    /// For a stand-in through which a gradient may flow.
    pub fn note_tracked_use(&mut self, tensor: TensorId) {
        let is_stale = Some(tensor) < self.storage(self.storage_of(tensor)).written_before;
        if let Some(input) = self.input_around(tensor) {
            input.has_stale_use |= is_stale && tensor != input.stand_in;
        }
    }

    /// Replaces the window's elements by a value of its sizes and dtype.
    pub fn write(&mut self, window: WindowId, new: Value) -> Result<(), Failure> {
        let id = self.window(window).storage;
        self.check_write_for_copies(id)?;
        let storage = self.storage(id);
        if storage.maybe_shared.is_some() {
            return unsupported("a write to a tensor of which it depends on data whether it shares memory");
        }
        if storage.input.is_some() && self.in_backward {
            return unsupported("a backward that writes to an input");
        }
        self.check_write_for_views(id)?;
        let is_exposed = self.overlapping.contains(&storage.family) && !self.is_isolated;
        if storage.input.is_some() && (is_exposed || self.rivals(id).next().is_some()) {
            return unsupported("a write to an input that shares memory with another input");
        }
        if let Some(position) = storage.input {
            self.draft().inputs[position].has_stale_use = false;
        }
        let (value, next) = (self.written_back(window, new), self.next_tensor());
        let storage = self.storage_mut(id);
        storage.written_before = Some(next);
        (storage.value, storage.version) = (value, storage.version + 1);
        let (version, family) = (storage.version, storage.family);
        if self.drafts[self.segment].graph.ty(new) == &self.window(window).ty {
            self.windows[window.index()].cached = Some((version, new));
        }
        self.written.insert(family);
        self.checkpoints.note_write(family);
        self.note_change(id);
        Ok(())
    }

    /// The whole storage after that write.
    fn written_back(&mut self, mut window: WindowId, mut new: Value) -> Value {
        // A reshape or a permutation loses no element, so it can be undone rather than written through.
        while let Some((parent, view)) = self.window(window).parent.clone() {
            let inverse = match view {
                View::Reshape => View::Reshape,
                View::Permute(dims) => {
                    let mut inverse: Vec<usize> = (0..dims.len()).collect();
                    inverse.sort_by_key(|&dim| dims[dim]);
                    View::Permute(inverse)
                }
                _ => break,
            };
            new = self.emit_view(inverse, new, self.window(parent).ty.clone());
            window = parent;
        }
        let storage = self.storage(self.window(window).storage);
        let (old, ty) = (storage.value, self.window(storage.whole).ty.clone());
        let mut chain = Vec::new();
        let mut next = self.window(window);
        while let Some((parent, view)) = &next.parent {
            chain.push((view.clone(), next.ty.clone()));
            next = self.window(*parent);
        }
        chain.reverse();
        if chain.iter().any(|(view, _)| *view == View::Expand) {
            let Window { ty, offset, .. } = self.window(window);
            chain = vec![(View::AsStrided { offset: offset.clone() }, ty.clone())];
        }
        if !chain.is_empty() {
            self.emit_one(Op::Update(chain), vec![Arg::Tensor(old), Arg::Tensor(new)], ty)
        } else if self.symbols.simplify(self.drafts[self.segment].graph.ty(new)) == self.symbols.simplify(&ty) {
            new
        } else {
            self.emit_copy(old, new, ty)
        }
    }

    /// `source`, broadcast and converted to the type of the tensor that it replaces.
    pub fn emit_copy(&mut self, replaced: Value, source: Value, ty: TensorType) -> Value {
        self.emit_one(
            Op::pure(Operator::CopyFrom),
            vec![Arg::Tensor(replaced), Arg::Tensor(source), Arg::Bool(false)],
            ty,
        )
    }
}
