//! Runs a line of Python as if it stood in the user's function, so that warnings, logging and tracebacks point there.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyCode, PyDict, PyTuple};

use crate::Obj;
use crate::code::notes;
use crate::resume::function_like;
use crate::tables::first_line_entries;

/// What a snippet calls its operands.
const OPERANDS: [&str; 3] = ["a", "b", "c"];

/// Runs `body` in a frame with the file, name and globals of `function`, at `line`. Its operands are `a`, `b` and `c`.
///
/// The body must use no global names, and hold none of the user's text.
pub fn run_snippet<'py>(function: &Obj<'py>, line: u32, body: &str, operands: &[&Obj<'py>]) -> PyResult<Obj<'py>> {
    let py = function.py();
    let code = function.getattr(pyo3::intern!(py, "__code__"))?;
    let make = |_: &_| compile(&code, line, body, operands.len()).map(Arc::new);
    let snippet = notes(&code)?.snippets.get_or_make((line, body.to_owned()), make)?;
    let result = function_like(function, snippet.bind(py))?.call1(PyTuple::new(py, operands)?);
    // In the user's own frame the operands would be gone from the stack, and a traceback could not keep them alive.
    if let Some(traceback) = result.as_ref().err().and_then(|error| error.traceback(py)) {
        let frame = traceback.getattr("tb_frame")?;
        if frame.getattr("f_code")?.is(snippet.bind(py)) {
            frame.call_method0("clear")?;
        }
    }
    result
}

/// Makes a call from such a frame. The last arguments go by the names in `keywords`.
pub fn call_from<'py>(
    function: &Obj<'py>,
    line: u32,
    callee: &Obj<'py>,
    args: &[Obj<'py>],
    keywords: &[Obj<'py>],
) -> PyResult<Obj<'py>> {
    let py = function.py();
    let (positional, named) = args.split_at(args.len() - keywords.len());
    let positional = PyTuple::new(py, positional)?;
    if keywords.is_empty() {
        return run_snippet(function, line, "return a(*b)", &[callee, &positional]);
    }
    let named = keywords.iter().zip(named).into_py_dict(py)?;
    run_snippet(function, line, "return a(*b, **c)", &[callee, &positional, &named])
}

fn compile(like: &Obj, line: u32, body: &str, operands: usize) -> PyResult<Py<PyAny>> {
    let py = like.py();
    let source = format!("def snippet({}): {body}", OPERANDS[..operands].join(", "));
    let module = py.import("builtins")?.call_method1("compile", (source, "<snippet>", "exec", 0, true))?;
    let constants = module.getattr("co_consts")?.cast_into::<PyTuple>()?;
    let code = constants.iter().find(|constant| constant.is_instance_of::<PyCode>());
    let code = code.ok_or_else(|| PyValueError::new_err("a snippet compiled to no function"))?;

    let changes = PyDict::new(py);
    for name in ["co_filename", "co_name", "co_qualname"] {
        changes.set_item(name, like.getattr(name)?)?;
    }
    changes.set_item("co_firstlineno", line)?;
    changes.set_item("co_linetable", PyBytes::new(py, &first_line_entries(code.getattr("co_code")?.len()?)))?;
    Ok(code.call_method("replace", (), Some(&changes))?.unbind())
}
