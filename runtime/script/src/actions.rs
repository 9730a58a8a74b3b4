//! A script's actions, with all that is constant made ahead of time.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{ffi, intern};
use stoker_autograd::Executable;
use stoker_cpython::{Obj, call_from};
use stoker_fx::Export;
use stoker_guards::to_python;
use stoker_ir::Bindings;
use stoker_ir::script::{Action, Label, Make, Var};
use stoker_tensors::RunError;

/// The object that an action needs on every run: its value, its attribute's name or its keywords.
pub(crate) fn constant(py: Python<'_>, action: &Action) -> PyResult<Option<Py<PyAny>>> {
    let Action::Let(_, make) = action else { return Ok(None) };
    let constant = match make {
        Make::Literal(literal) => to_python(py, literal)?,
        Make::Global { module, name } => {
            let mut parts = name.split('.').filter(|part| !part.is_empty());
            parts.try_fold(py.import(module)?.into_any(), |scope, part| scope.getattr(part))?
        }
        Make::Attr(_, name) => PyString::intern(py, name).into_any(),
        Make::Call { args, keywords, .. } | Make::CallFrom { args, keywords, .. } if keywords.len() > args.len() => {
            return Err(PyValueError::new_err("a call in the script has more keywords than arguments"));
        }
        Make::Call { keywords, .. } | Make::CallFrom { keywords, .. } if !keywords.is_empty() => {
            PyTuple::new(py, keywords.iter().map(|keyword| PyString::intern(py, keyword)))?.into_any()
        }
        _ => return Ok(None),
    };
    Ok(Some(constant.unbind()))
}

/// A lock of the program's, which is released when this is dropped.
struct Held<'py>(Obj<'py>);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        // This fails only if the program has released it from another thread.
        let _ = self.0.call_method0(intern!(self.0.py(), "release"));
    }
}

/// One run of a script.
pub(crate) struct Run<'py> {
    py: Python<'py>,
    vars: Vec<Option<Obj<'py>>>,
    /// In the order of the script's `Found` actions.
    found: std::vec::IntoIter<Obj<'py>>,
    bindings: Bindings,
    held: Vec<Held<'py>>,
    pub committed: bool,
    /// Runs the graphs in place of their schedules.
    pub backend: Option<Obj<'py>>,
}

impl<'py> Run<'py> {
    pub fn new(py: Python<'py>, vars: u32, found: stoker_guards::Match<'py>) -> Run<'py> {
        let vars = vec![None; vars as usize];
        Run {
            py,
            vars,
            found: found.found.into_iter(),
            bindings: found.bindings,
            held: Vec::new(),
            committed: false,
            backend: None,
        }
    }

    pub fn get(&self, var: Var) -> Result<&Obj<'py>, RunError> {
        self.vars[var.index()]
            .as_ref()
            .ok_or_else(|| RunError::Fault(format!("the script uses {var} before setting it")))
    }

    fn all(&self, vars: &[Var]) -> Result<Vec<Obj<'py>>, RunError> {
        vars.iter().map(|var| self.get(*var).cloned()).collect()
    }

    /// Gives the label at which to go on, if not at the next action.
    pub fn act(
        &mut self,
        action: &Action,
        constant: Option<&Obj<'py>>,
        graphs: &[(Arc<Executable>, Export)],
    ) -> Result<Option<Label>, RunError> {
        match action {
            Action::Let(var, make) => self.vars[var.index()] = Some(self.make(make, constant)?),
            Action::Graph { graph, inputs, objects, outputs } => {
                let (inputs, objects) = (self.all(inputs)?, self.all(objects)?);
                let ((graph, export), bindings, committed) = (&graphs[*graph], &mut self.bindings, &mut self.committed);
                let results = match &self.backend {
                    None => graph.run(self.py, &inputs, &objects, bindings, committed)?,
                    Some(backend) => export.run(&graph.graph, backend, &inputs, &objects, bindings, committed)?,
                };
                for (var, result) in outputs.iter().zip(results) {
                    self.vars[var.index()] = Some(result);
                }
            }
            Action::Commit => self.committed = true,
            Action::Require(condition) if !self.get(*condition)?.is_truthy().map_err(RunError::Raise)? => {
                return Err(RunError::Retry);
            }
            Action::Recheck(untouched) if !self.committed && !self.get(*untouched)?.is(PyBool::new(self.py, true)) => {
                return Err(RunError::Retry);
            }
            Action::Require(_) | Action::Recheck(_) | Action::Label(_) => {}
            Action::Hold(lock) => {
                let lock = self.get(*lock)?.clone();
                let taken = lock.call_method1(intern!(self.py, "acquire"), (self.committed,));
                if !taken.and_then(|taken| taken.is_truthy()).map_err(RunError::Raise)? {
                    return Err(RunError::Retry);
                }
                self.held.push(Held(lock));
            }
            Action::Jump { to, unless: Some(condition) } => {
                return Ok((!self.get(*condition)?.is_truthy().map_err(RunError::Raise)?).then_some(*to));
            }
            Action::Jump { to, unless: None } => {
                // A loop may be long, or endless.
                self.py.detach(|| ());
                self.py.check_signals().map_err(RunError::Raise)?;
                return Ok(Some(*to));
            }
        }
        Ok(None)
    }

    fn make(&mut self, make: &Make, constant: Option<&Obj<'py>>) -> Result<Obj<'py>, RunError> {
        let py = self.py;
        let linked = || constant.expect("linking made this action's constant");
        let made = match make {
            Make::Found(_) => Ok(self.found.next().expect("the guards hand out each path that the script finds")),
            Make::Literal(_) | Make::Global { .. } => Ok(linked().clone()),
            Make::Int(size) => Ok(PyInt::new(py, size.eval(&self.bindings.ints)).into_any()),
            Make::Real(real) => Ok(PyFloat::new(py, real.eval(&self.bindings)).into_any()),
            Make::Bool(condition) => Ok(PyBool::new(py, condition.eval(&self.bindings)).to_owned().into_any()),
            Make::Tuple(items) => PyTuple::new(py, self.all(items)?).map(Bound::into_any),
            Make::List(items) => PyList::new(py, self.all(items)?).map(Bound::into_any),
            Make::Dict(entries) => {
                let dict = PyDict::new(py);
                for (key, value) in entries {
                    dict.set_item(self.get(*key)?, self.get(*value)?).map_err(RunError::Raise)?;
                }
                Ok(dict.into_any())
            }
            Make::Attr(object, _) => self.get(*object)?.getattr(linked().cast().expect("a name is a string")),
            Make::Item(sequence, index) => self.get(*sequence)?.get_item(index),
            Make::CallFrom { function, line, callee, args, .. } => {
                let keywords = constant.map_or(&[][..], |names| names.cast::<PyTuple>().expect("linked so").as_slice());
                call_from(self.get(*function)?, *line, self.get(*callee)?, &self.all(args)?, keywords)
            }
            Make::Call { callee, args, keywords } => {
                let args = args.iter().map(|var| Ok(self.get(*var)?.as_ptr())).collect::<Result<Vec<_>, RunError>>()?;
                let (callee, positional) = (self.get(*callee)?.as_ptr(), args.len() - keywords.len());
                let names = constant.map_or(std::ptr::null_mut(), Bound::as_ptr);
                // SAFETY: `vars` keeps the objects alive, and `names` is null or a tuple that names the last ones.
                unsafe {
                    Bound::from_owned_ptr_or_err(py, ffi::PyObject_Vectorcall(callee, args.as_ptr(), positional, names))
                }
            }
        };
        made.map_err(RunError::Raise)
    }
}
