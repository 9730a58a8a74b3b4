//! The autograd node of one part, in one call.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyWeakrefReference};
use pyo3::{PyTraverseError, PyVisit, intern};
use stoker_ir::history::{Callee, Kind, WayBack};
use stoker_torch::{History, Obj, State};

use crate::kept::Kept;
use crate::unfold::Unfolding;
use crate::{Call, PartOf, autograd};
use stoker_tensors::Failure;
use stoker_tensors::views::tensor;

/// Where an edge leads, so that an unfolding can lead there too.
pub enum End {
    Leaf(Py<PyAny>),
    Inner(History),
}

#[derive(Default)]
struct Held {
    kept: Vec<Kept>,
    /// By member: the backward that has freed what it saved, by its number. Empty until one has.
    spent: Vec<Option<i64>>,
    /// The same, for those members whose hidden node has been run by itself.
    hidden_spent: Vec<(usize, i64)>,
}

/// The running backward's number, if it frees what it has used.
fn freeing_task(py: Python<'_>) -> PyResult<Option<i64>> {
    let keeps = autograd(py)?.keeps_graph.call0(py)?.is_truthy(py)?;
    (!keeps).then(|| autograd(py)?.current_task.call0(py)?.extract(py)).transpose()
}

/// A hook for the unfolded twin of a member. A second derivative that runs the twin checks and uses up the member.
#[pyclass(frozen, module = "stoker")]
pub struct Twin {
    pub node: Py<Node>,
    pub member: usize,
    /// It is for the operator's own node inside that of a write through a view, which is not freed along with that.
    pub is_hidden: bool,
}

#[pymethods]
impl Twin {
    fn __call__(&self, any: &Obj<'_>) -> PyResult<()> {
        let (py, node) = (any.py(), self.node.get());
        let (task, members) = (freeing_task(py)?, 0..node.of().part.members.len());
        let running: Vec<bool> = members.map(|member| member == self.member).collect();
        let is_gone = |&(member, by): &(usize, i64)| member == self.member && Some(by) != task;
        let is_checked = !self.is_hidden || node.held(|held| held.hidden_spent.iter().any(is_gone));
        let looking: Vec<bool> = running.iter().map(|runs| *runs && is_checked).collect();
        node.of().linked.keeping.check(py, &node.kept_for(py, &looking, task)?, &running)?;
        if let Some(task) = task {
            node.spend(Some(&running), task);
            node.held(|held| held.hidden_spent.extend(self.is_hidden.then_some((self.member, task))));
        }
        Ok(())
    }
}

#[pyclass(frozen, module = "stoker")]
pub struct Node {
    call: Arc<Call>,
    part: usize,
    objects: Vec<Py<PyAny>>,
    ends: Vec<End>,
    /// For [`stoker_ir::history::WayBack::View`]. That view holds this node.
    view: OnceLock<Py<PyWeakrefReference>>,
    /// Locked only under the GIL, and never across a call into Python.
    held: Mutex<Held>,
}

impl Node {
    pub(crate) fn new(call: Arc<Call>, part: usize, objects: &[Obj<'_>], ends: &[Obj<'_>]) -> PyResult<Node> {
        let end = |object: &Obj<'_>| match object.getattr(intern!(object.py(), "is_leaf"))?.is_truthy()? {
            true => Ok(End::Leaf(object.clone().unbind())),
            false => call.executable.torch.history_of(object).map(End::Inner),
        };
        let ends = ends.iter().map(end).collect::<PyResult<_>>()?;
        let objects = objects.iter().map(|object| object.clone().unbind()).collect();
        Ok(Node { call, part, objects, ends, view: OnceLock::new(), held: Mutex::default() })
    }

    fn of(&self) -> PartOf<'_> {
        self.call.executable.part(self.part)
    }

    fn held<T>(&self, read: impl FnOnce(&mut Held) -> T) -> T {
        read(&mut self.held.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn keep(&self, inputs: &[Obj<'_>], outputs: &[Obj<'_>], saves_all: bool) -> PyResult<()> {
        let kept = self.of().linked.keeping.keep(inputs, outputs, saves_all)?;
        self.held(|held| held.kept = kept);
        Ok(())
    }

    /// `outputs` are the graph's views, each with its position.
    pub fn keep_view(&self, outputs: &[(usize, Obj<'_>)]) -> PyResult<()> {
        let root = self.of().part.members.last().and_then(|root| root.way_back());
        if let Some((_, view)) = outputs.iter().find(|(output, _)| root == Some(WayBack::View(*output))) {
            let _ = self.view.set(PyWeakrefReference::new(view)?.unbind());
        }
        Ok(())
    }

    /// By edge, whether the running backward wants its gradient. `None` if it wants all.
    fn wanted(&self, context: &Obj<'_>) -> PyResult<Option<Vec<bool>>> {
        let (py, torch) = (context.py(), self.call.executable.torch);
        if !torch.backward_is_selective() {
            return Ok(None);
        }
        let (_tracked, mut wanted) = (torch.pristine(), Vec::with_capacity(self.ends.len()));
        for (end, edge) in self.ends.iter().zip(context.getattr(intern!(py, "next_functions"))?.try_iter()?) {
            wanted.push(match end {
                End::Inner(_) => autograd(py)?.will_run.call1(py, (edge?.get_item(0)?,))?.is_truthy(py)?,
                // The engine does not say of a leaf, but any of torch's nodes leaves out what is not wanted.
                End::Leaf(leaf) => {
                    let alias = leaf.bind(py).get_item(py.Ellipsis())?;
                    !alias.getattr(intern!(py, "grad_fn"))?.call1((alias,))?.is_none()
                }
            });
        }
        Ok(wanted.contains(&false).then_some(wanted))
    }

    /// Raises as eager does if an earlier backward has freed one of the members that are to run.
    fn kept_for(&self, py: Python<'_>, looking: &[bool], task: Option<i64>) -> PyResult<Vec<Kept>> {
        let is_gone = |(member, by): (usize, &Option<i64>)| by.is_some() && *by != task && looking[member];
        let (kept, is_spent) = self.held(|held| {
            (held.kept.iter().map(|kept| kept.clone_ref(py)).collect(), held.spent.iter().enumerate().any(is_gone))
        });
        if is_spent || self.of().part.kind == Kind::Spent {
            autograd(py)?.skin.bind(py).call_method0("raise_freed")?;
        }
        Ok(kept)
    }

    /// Says whether that was the last of what the members had saved.
    fn spend(&self, running: Option<&[bool]>, task: i64) -> bool {
        let members = &self.of().part.members;
        let holders = || (0..members.len()).filter(|member| members[*member].holds);
        self.held(|Held { spent, .. }| {
            spent.resize(members.len(), None);
            holders()
                .filter(|member| running.is_none_or(|runs| runs[*member]))
                .for_each(|member| spent[member] = Some(task));
            holders().next().is_some() && holders().all(|member| spent[member].is_some())
        })
    }

    /// Frees the saved tensors now, so that each goes as soon as the program has done with it. As in eager, they stay
    /// for members that have not run.
    fn release(&self, context: &Obj<'_>, is_last: bool, mut kept: Vec<Kept>, saved: &[Obj<'_>]) -> PyResult<()> {
        if is_last {
            kept.clear();
        }
        self.of().linked.keeping.take_over(&mut kept, saved)?;
        drop(self.held(|held| std::mem::replace(&mut held.kept, kept)));
        context.call_method0(intern!(context.py(), "maybe_clear_saved_tensors")).map(drop)
    }

    fn objects<'py>(&self, py: Python<'py>) -> Vec<Obj<'py>> {
        self.objects.iter().map(|object| object.bind(py).clone()).collect()
    }

    fn unfolding<'a, 'py>(
        &'a self,
        py: Python<'py>,
        objects: &'a [Obj<'py>],
        watched: &'a [Vec<Option<Obj<'py>>>],
        hollow: &'a [Obj<'py>],
    ) -> Unfolding<'a, 'py> {
        let view = self.view.get().and_then(|view| view.bind(py).upgrade());
        Unfolding { py, of: self.of(), objects, bindings: &self.call.bindings, ends: &self.ends, watched, hollow, view }
    }

    /// By edge. `tangents` goes by outlet.
    fn gradients<'py>(
        &self,
        context: &Obj<'py>,
        tangents: &[Option<Obj<'py>>],
    ) -> Result<Vec<Option<Obj<'py>>>, Failure> {
        let (py, of) = (context.py(), self.of());
        let wanted = self.wanted(context)?;
        let running = wanted.as_ref().map(|wanted| of.part.running(wanted));
        let task = freeing_task(py)?;
        let arrived: Vec<bool> = tangents.iter().map(Option::is_some).collect();
        let looking = of.part.looking(running.as_deref(), &arrived);
        let kept = self.kept_for(py, &looking, task)?;

        let state = State::capture(py)?;
        let is_ordinary = tangents.iter().flatten().all(|it| tensor(it).is_ok_and(|found| !found.is_wrapper()));
        let has_function = || of.part.members.iter().any(|member| matches!(member.callee, Callee::Function(_)));
        let is_idle = !arrived.contains(&true) && !has_function()
            || wanted.as_ref().is_some_and(|wanted| !wanted.contains(&true));
        // With everything freed, only members that saved nothing are left to run.
        let is_bare = kept.len() < of.lowered.saved.len();
        let is_outdated = !of.lowered.reruns.is_empty() && of.linked.keeping.is_written(py, &kept)?;
        let suits_programs = is_ordinary
            && !is_outdated
            && !is_idle
            && !is_bare
            && !state.grad_enabled()
            && (state.allows_plans() || !of.part.can_unfold());
        let program = if suits_programs { of.program(py, &arrived, wanted.as_deref())? } else { None };
        of.linked.keeping.check(py, &kept, &looking)?;
        // Autograd checks the root's own result as it unpacks it, even where eager's node would not look.
        let is_unseen = |error: &PyErr| {
            is_idle && looking.last() == Some(&false) && error.to_string().contains("modified by an inplace operation")
        };
        let [saved, hollow] = match (!is_bare).then(|| of.linked.keeping.unpack(context, &kept)) {
            Some(Err(error)) if is_unseen(&error) => Default::default(),
            unpacked => unpacked.transpose()?.unwrap_or_default(),
        };
        let watched = if state.grad_enabled() { of.linked.keeping.watched(py, &kept, &saved) } else { Vec::new() };
        match task {
            Some(task) => self.release(context, self.spend(running.as_deref(), task), kept, &saved)?,
            None => drop(kept),
        }

        let objects = self.objects(py);
        match program {
            _ if is_idle => Ok(vec![None; self.ends.len()]),
            Some(program) => of.run(py, &program, saved, tangents, &objects, &mut self.call.bindings.clone()),
            None => {
                stoker_tensors::note_unfolding(if state.grad_enabled() {
                    "create_graph=True"
                } else if is_outdated {
                    "a write to a checkpoint's weight"
                } else {
                    "unusual gradients or a dispatch mode"
                });
                let unfolding = self.unfolding(py, &objects, &watched, &hollow);
                let node = context.getattr(intern!(py, "node"))?.cast_into().map_err(PyErr::from)?;
                Ok(unfolding.gradients(&saved, tangents, wanted.as_deref(), state.grad_enabled().then_some(&node))?)
            }
        }
    }
}

#[pymethods]
impl Node {
    /// Takes a gradient or `None` for each outlet, and returns one for each argument of `attach`.
    fn backward<'py>(&self, context: &Obj<'py>, arrived: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let dense = |tangent: Obj<'py>| {
            let is_sparse = tensor(&tangent)?.storage_id() == 0 && !tensor(&tangent)?.is_wrapper();
            // The result of a collective that is still under way gives a plain tensor once it is used.
            if tensor(&tangent)?.has_python_dispatch() && !self.of().part.can_unfold() {
                return tangent.call_method0("clone");
            }
            if is_sparse { tangent.call_method0("to_dense") } else { Ok(tangent) }
        };
        let tangents = arrived.iter().map(|tangent| (!tangent.is_none()).then(|| dense(tangent)).transpose());
        let found =
            self.gradients(context, &tangents.collect::<PyResult<Vec<_>>>()?).map_err(Failure::into_exception)?;
        PyTuple::new(context.py(), std::iter::once(None).chain(found).collect::<Vec<_>>())
    }

    /// Makes the twins once more, only for `rerun` to collect what those under checkpoints save now.
    fn unfold_again<'py>(
        &self,
        rerun: &Obj<'py>,
        saved: Vec<Obj<'py>>,
        watched: Vec<Vec<Option<Obj<'py>>>>,
    ) -> PyResult<()> {
        self.unfolding(rerun.py(), &self.objects(rerun.py()), &watched, &[]).save_again(&saved, rerun)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.objects.iter().try_for_each(|object| visit.call(object))
    }
}
