//! The tensors that a node holds for its backward.
//!
//! Autograd checks and frees all that a Python function saved at once, while eager does so node by node. So the tensors
//! are held here, unless saved-tensor hooks must see them or they are the node's own results.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use stoker_ir::graph::{Base, Graph, Write};
use stoker_ir::history::Backward;
use stoker_ir::program::{Lowered, Saved};
use stoker_torch::Obj;

use crate::autograd;
use stoker_tensors::views::{detach, tensor, version};

struct Place {
    saved: Saved,
    /// The caller can write to it.
    is_shown: bool,
    /// It is a result of this node.
    is_own: bool,
    /// Its history comes to lead to this node, so holding it as it is would make a cycle.
    leads_here: bool,
    /// Eager saved a view of it, which keeps its memory if the caller assigns its `.data`.
    is_viewed: bool,
}

/// What a part holds: the saved tensors of its programs, and then those that are only watched for writes.
pub struct Keeping {
    places: Vec<Place>,
    saved: usize,
    /// By member, the places that it watches.
    watches: Vec<Vec<usize>>,
    /// The root's results that it saved and that no place holds, as the caller may write to those of a checkpoint.
    /// The context has them last and without their contents, since a second derivative needs their history.
    hollow: Vec<usize>,
}

pub fn find<'a, 'py>(saved: Saved, inputs: &'a [Obj<'py>], outputs: &'a [Obj<'py>]) -> &'a Obj<'py> {
    match saved {
        Saved::Input(position) => &inputs[position],
        Saved::Output(position) => &outputs[position],
    }
}

impl Keeping {
    pub fn of_each_part(graph: &Graph, backward: &Backward, lowered: &Lowered) -> Vec<Keeping> {
        let mut makers = rustc_hash::FxHashMap::default();
        for (position, part) in backward.parts.iter().enumerate() {
            let results = part.outlets.iter().filter_map(|outlet| outlet.result);
            makers.extend(results.map(|result| (Saved::Output(result), position)));
        }
        let is_rewritten =
            |input| graph.writes.iter().any(|it| matches!(it, Write::Tracked { .. }) && it.input() == input);
        let of_part = |(position, part): (usize, &stoker_ir::history::Part)| {
            let mut all = lowered.parts[position].saved.clone();
            let mut place_of = |base: &Base| {
                let saved = match *base {
                    Base::Input(input) => Saved::Input(input),
                    Base::Result(result) => Saved::Output(result),
                };
                all.iter().position(|known| *known == saved).unwrap_or_else(|| {
                    all.push(saved);
                    all.len() - 1
                })
            };
            let watches: Vec<Vec<usize>> =
                part.members.iter().map(|member| member.watches.iter().map(&mut place_of).collect()).collect();
            let viewed = part.members.iter().zip(&watches).flat_map(|(member, places)| {
                member.slots().into_iter().filter(|slot| slot.is_view).filter_map(|slot| Some(places[slot.watch?]))
            });
            let viewed: rustc_hash::FxHashSet<usize> = viewed.collect();
            let place = |(place, saved): (usize, Saved)| Place {
                is_viewed: viewed.contains(&place) && place < lowered.parts[position].saved.len(),
                saved,
                is_shown: !matches!(saved, Saved::Output(output) if output >= graph.results.len()),
                is_own: makers.get(&saved) == Some(&position),
                leads_here: makers.get(&saved).is_some_and(|maker| *maker >= position)
                    || matches!(saved, Saved::Input(input) if is_rewritten(input)),
            };
            let is_unheld = |result: &usize| !lowered.parts[position].saved.contains(&Saved::Output(*result));
            Keeping {
                hollow: part.saved_results().into_iter().flatten().filter(is_unheld).collect(),
                places: all.into_iter().enumerate().map(place).collect(),
                saved: lowered.parts[position].saved.len(),
                watches,
            }
        };
        backward.parts.iter().enumerate().map(of_part).collect()
    }

    fn is_in_context(&self, place: usize, saves_all: bool) -> bool {
        place < self.saved && (saves_all || self.places[place].is_own)
    }

    /// The tensors for autograd to save, and whether those are all of them.
    pub fn for_context<'py>(
        &self,
        py: Python<'py>,
        inputs: &[Obj<'py>],
        outputs: &[Obj<'py>],
        has_hooks: bool,
    ) -> PyResult<(Bound<'py, PyTuple>, bool)> {
        let tensors = || self.places.iter().map(|place| find(place.saved, inputs, outputs));
        // Autograd refuses an inference tensor in eager's words.
        let saves_all = has_hooks || tensors().any(|object| tensor(object).is_ok_and(|found| found.is_inference()));
        let chosen = tensors().enumerate().filter(|(place, _)| self.is_in_context(*place, saves_all));
        let all = chosen.map(|(_, object)| object).chain(self.hollow.iter().map(|result| &outputs[*result]));
        Ok((PyTuple::new(py, all.collect::<Vec<_>>())?, saves_all))
    }

    /// For once the node has been made, of which `outlet` is a result.
    pub fn hollow_out(&self, outlet: &Obj<'_>) -> PyResult<()> {
        if !self.hollow.is_empty() {
            autograd(outlet.py())?.skin.bind(outlet.py()).call_method1("hollow_out", (outlet, self.hollow.len()))?;
        }
        Ok(())
    }

    pub fn keep(&self, inputs: &[Obj<'_>], outputs: &[Obj<'_>], saves_all: bool) -> PyResult<Vec<Kept>> {
        let kept = |(position, place): (usize, &Place)| match find(place.saved, inputs, outputs) {
            _ if self.is_in_context(position, saves_all) => Ok(Kept::InContext),
            _ if saves_all => Ok(Kept::Unwatched),
            object => place.hold(object),
        };
        self.places.iter().enumerate().map(kept).collect()
    }

    /// Raises as eager does if one of these members has seen a write.
    pub fn check(&self, py: Python<'_>, kept: &[Kept], looking: &[bool]) -> PyResult<()> {
        let members = self.watches.iter().enumerate().rev().filter(|(member, _)| looking[*member]);
        for place in members.flat_map(|(_, places)| places) {
            if let Some(Kept::Held(object, Some(then))) = kept.get(*place)
                && version(object.bind(py))? != *then
            {
                autograd(py)?.skin.bind(py).call_method1("raise_modified", (object, then))?;
            }
        }
        Ok(())
    }

    /// Whether the caller has written to one of the saved tensors.
    pub fn is_written(&self, py: Python<'_>, kept: &[Kept]) -> PyResult<bool> {
        for kept in kept.iter().take(self.saved) {
            if let Kept::Held(object, Some(then)) = kept
                && version(object.bind(py))? != *then
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The saved tensors, and then the hollow ones. Unpacking those in the context runs their hooks.
    pub fn unpack<'py>(&self, context: &Obj<'py>, kept: &[Kept]) -> PyResult<[Vec<Obj<'py>>; 2]> {
        let py = context.py();
        let mut unpacked = Vec::new().into_iter();
        if !self.hollow.is_empty() || kept.iter().any(|kept| matches!(kept, Kept::InContext)) {
            unpacked = context.getattr(intern!(py, "saved_tensors"))?.extract::<Vec<Obj<'py>>>()?.into_iter();
        }
        let object = |kept: &Kept| match kept {
            Kept::Held(object, _) => Some(object.bind(py).clone()),
            Kept::InContext | Kept::Unwatched => unpacked.next(),
        };
        Ok([kept[..self.saved].iter().filter_map(object).collect(), unpacked.collect()])
    }

    /// By member, the tensors that it watches. `saved` is from [`Self::unpack`].
    pub fn watched<'py>(&self, py: Python<'py>, kept: &[Kept], saved: &[Obj<'py>]) -> Vec<Vec<Option<Obj<'py>>>> {
        let object = |place: &usize| match kept.get(*place)? {
            Kept::Held(object, _) => Some(object.bind(py).clone()),
            Kept::InContext | Kept::Unwatched => saved.get(*place).cloned(),
        };
        self.watches.iter().map(|places| places.iter().map(object).collect()).collect()
    }

    /// For when autograd is about to free the context, though members remain that have not run.
    pub fn take_over(&self, kept: &mut [Kept], saved: &[Obj<'_>]) -> PyResult<()> {
        for ((kept, object), place) in kept.iter_mut().zip(saved).zip(&self.places) {
            if matches!(kept, Kept::InContext) {
                *kept = place.hold(object)?;
            }
        }
        Ok(())
    }

    /// One of the node's own results, among what [`Self::unpack`] gave.
    pub fn own_result<'a, 'py>(
        &self,
        result: usize,
        saved: &'a [Obj<'py>],
        hollow: &'a [Obj<'py>],
    ) -> Option<&'a Obj<'py>> {
        match self.places[..self.saved].iter().position(|place| place.saved == Saved::Output(result)) {
            Some(position) => saved.get(position),
            None => hollow.get(self.hollow.iter().position(|own| *own == result)?),
        }
    }
}

impl Place {
    fn hold(&self, object: &Obj<'_>) -> PyResult<Kept> {
        let held = if self.leads_here || self.is_viewed { detach(object)? } else { object.clone() };
        Ok(Kept::Held(held.unbind(), self.is_shown.then(|| version(object)).transpose()?))
    }
}

pub enum Kept {
    InContext,
    /// With the version that it must keep, if the caller can write to it.
    Held(Py<PyAny>, Option<i64>),
    /// Under saved-tensor hooks eager checks no versions.
    Unwatched,
}

impl Kept {
    pub fn clone_ref(&self, py: Python<'_>) -> Kept {
        match self {
            Kept::InContext => Kept::InContext,
            Kept::Held(object, then) => Kept::Held(object.clone_ref(py), *then),
            Kept::Unwatched => Kept::Unwatched,
        }
    }
}
