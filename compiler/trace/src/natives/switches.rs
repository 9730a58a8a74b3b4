//! The marks that programs leave for `torch.compile`.

use pyo3::prelude::*;
use stoker_ir::guard::{Access, Literal};

use crate::Obj;
use crate::tracer::{Args, Tracer};

impl<'py> Tracer<'_, 'py> {
    /// `assume_constant_result`: runs the function once for each set of plain arguments. The result is kept on the
    /// function, where guards find it, so no plan carries one process's answer into another.
    pub fn constant_result(&self, function: &Obj<'py>, args: &Args<'py>) -> PyResult<Option<Obj<'py>>> {
        let literals = args.values().map(|value| self.literal(value)).collect::<Option<Vec<_>>>();
        let Some((path, literals)) = self.outside(function).zip(literals) else { return Ok(None) };
        self.pin_function(function)?;
        let keywords: Vec<_> = args.keywords.iter().map(|(name, _)| name).collect();
        let code = self.code(&function.getattr("__code__")?)?.hash;
        let digest = stoker_ir::digest(&(code, literals, keywords));
        let key = digest.iter().take(8).fold("_stoker_result_".to_owned(), |key, byte| format!("{key}{byte:02x}"));
        if !function.hasattr(&key)? {
            let result = args.apply(function).map_err(|error| self.raises(error.to_string()))?;
            function.setattr(&key, result)?;
        }
        self.read_existing(Access::Key(self.path(Access::InstanceDict(path)), Literal::Str(key))).map(Some)
    }
}
