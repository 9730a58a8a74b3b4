//! What autograd knows of views.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use stoker_ir::graph::ViewMaker;

use crate::{Obj, TensorRef, Torch};

const NAMES: [(ViewMaker, &str); 5] = [
    (ViewMaker::Ordinary, "DEFAULT"),
    (ViewMaker::CustomFunction, "IN_CUSTOM_FUNCTION"),
    (ViewMaker::Several, "MULTI_OUTPUT_NODE"),
    (ViewMaker::NoGrad, "NO_GRAD_MODE"),
    (ViewMaker::Inference, "INFERENCE_MODE"),
];

struct Entries {
    get: Py<PyAny>,
    set: Py<PyAny>,
    values: Vec<(ViewMaker, Py<PyAny>)>,
}

fn entries(py: Python<'_>) -> PyResult<&'static Entries> {
    static ENTRIES: PyOnceLock<Entries> = PyOnceLock::new();
    ENTRIES.get_or_try_init(py, || {
        let autograd = Torch::get(py)?.module(py).getattr("_C")?.getattr("_autograd")?;
        let value = |&(maker, name): &_| Ok((maker, autograd.getattr("CreationMeta")?.getattr::<&str>(name)?.unbind()));
        Ok(Entries {
            get: autograd.getattr("_get_creation_meta")?.unbind(),
            set: autograd.getattr("_set_creation_meta")?.unbind(),
            values: NAMES.iter().map(value).collect::<PyResult<_>>()?,
        })
    })
}

fn is_view(tensor: &Obj<'_>) -> PyResult<bool> {
    Ok(base_of(tensor)?.is_some())
}

/// The tensor that this is a view of. No override is asked.
pub fn base_of<'py>(tensor: &Obj<'py>) -> PyResult<Option<Obj<'py>>> {
    let torch = Torch::get(tensor.py())?;
    let _no_overrides = torch.with_grad(torch.grad_enabled());
    Ok(Some(tensor.getattr(intern!(tensor.py(), "_base"))?).filter(|base| !base.is_none()))
}

/// For a tensor that another thread may be using. torch's own `is_leaf` and `grad_fn` make a written view's node
/// anew, under a lock. The other thread may hold that while it waits for the GIL, or be halfway through the write.
pub fn is_leaf(tensor: &Obj<'_>) -> PyResult<bool> {
    let has_node = |tensor: &Obj<'_>| TensorRef::of(tensor).is_some_and(TensorRef::has_node);
    let will_get_one =
        || PyResult::Ok(base_of(tensor)?.is_some_and(|base| has_node(&base)) && !is_fragile_view(tensor)?);
    Ok(!has_node(tensor) && !will_get_one()?)
}

/// A tensor that is no view counts as an ordinary one.
pub fn view_maker(tensor: &Obj<'_>) -> PyResult<ViewMaker> {
    if is_view(tensor)? {
        let entries = entries(tensor.py())?;
        let found = entries.get.bind(tensor.py()).call1((tensor,))?;
        for (maker, value) in &entries.values {
            if found.eq(value)? {
                return Ok(*maker);
            }
        }
    }
    Ok(ViewMaker::Ordinary)
}

/// Does nothing to a tensor that is no view.
pub fn set_view_maker(tensor: &Obj<'_>, maker: ViewMaker) -> PyResult<()> {
    let entries = entries(tensor.py())?;
    match entries.values.iter().find(|(own, _)| *own == maker) {
        Some((_, value)) if is_view(tensor)? => entries.set.call1(tensor.py(), (tensor, value)).map(drop),
        _ => Ok(()),
    }
}

/// Whether this is a view that autograd refuses to use after a write, such as a result of `split` or of a custom function.
pub fn is_fragile_view(tensor: &Obj<'_>) -> PyResult<bool> {
    Ok(view_maker(tensor)? != ViewMaker::Ordinary)
}

/// Whether that write has come to such a view. No other thread may be using it.
pub fn is_spoilt(tensor: &Obj<'_>) -> PyResult<bool> {
    let _no_overrides = Torch::get(tensor.py())?.with_grad(true);
    Ok(tensor.getattr(intern!(tensor.py(), "is_leaf")).is_err())
}
