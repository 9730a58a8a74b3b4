//! `contextvars.ContextVar`. A value may be set in a trace, if it is reset before the graph ends.

use pyo3::exceptions::PyLookupError;
use pyo3::prelude::*;
use stoker_ir::guard::Literal;

use super::NativeCall;
use crate::Obj;
use crate::tracer::Tracer;

/// What `set` returns. It cannot be rebuilt, so a break moves back to before that call.
#[pyclass(frozen, immutable_type, module = "stoker._native")]
struct ContextToken;

/// A `set` that has not been reset yet.
pub struct ContextWrite<'py> {
    variable: Obj<'py>,
    value: Obj<'py>,
    token: Obj<'py>,
}

impl<'py> Tracer<'_, 'py> {
    pub(super) fn context_intrinsic(&self, call: &NativeCall<'_, 'py>) -> PyResult<Option<Obj<'py>>> {
        let ("_contextvars.ContextVar", Some([variable, rest @ ..])) = (call.owner, call.positional()) else {
            return Ok(None);
        };
        self.rely_on_identity(variable);
        let mut writes = self.effects.context_writes.borrow_mut();
        let latest = writes.iter().rposition(|write| write.variable.is(variable));
        Ok(Some(match (call.method, rest, latest) {
            ("get", _, Some(latest)) => writes[latest].value.clone(),
            ("get", default, None) => self.context_value(variable, default.first())?,
            ("set", [value], _) => {
                let token = Bound::new(self.py, ContextToken)?.into_any();
                self.note_birth(&token);
                writes.push(ContextWrite { variable: variable.clone(), value: value.clone(), token: token.clone() });
                token
            }
            ("reset", [token], Some(latest)) if writes[latest].token.is(token) => {
                writes.remove(latest);
                self.none()
            }
            _ => return Ok(None),
        }))
    }

    /// A value that was set wins over the default given here, and that over the variable's own.
    fn context_value(&self, variable: &Obj<'py>, default: Option<&Obj<'py>>) -> PyResult<Obj<'py>> {
        let path = self.outside(variable).ok_or_else(|| self.opaque(variable))?;
        let marker = default.iter().map(|_| Literal::NotImplemented).collect();
        let found = self.read(self.reading_method(path, "get", marker))?;
        let found = found.filter(|found| !found.is(self.py.NotImplemented()));
        found.or(default.cloned()).ok_or_else(|| PyLookupError::new_err("the context variable has no value"))
    }

    /// The token of the earliest `set` that is still in force.
    pub fn open_context_token(&self) -> Option<Obj<'py>> {
        self.effects.context_writes.borrow().first().map(|write| write.token.clone())
    }
}
