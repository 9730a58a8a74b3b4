//! Guards on what an operator is. One of another library may be defined anew, in this process or in the next.

use pyo3::prelude::*;
use pyo3::types::PyType;
use stoker_ir::guard::{Access, Check, Literal, Path};

use crate::Obj;
use crate::known::has_type;
use crate::tracer::Tracer;

/// How many wrappers torch may put around a `register_fake` function.
const WRAPPERS: usize = 3;

impl<'py> Tracer<'_, 'py> {
    /// Guards which operator an `OpOverload` or its packet is.
    pub fn pin_operator(&self, operator: &Obj<'py>) -> PyResult<()> {
        let Some(path) = self.outside(operator).filter(|_| !operator.is_instance_of::<PyType>()) else { return Ok(()) };
        let packet_name = self.pin(self.own(path, "_qualified_op_name"));
        let Some(name) = packet_name.clone().or_else(|| self.pin(self.own(path, "_name"))) else { return Ok(()) };
        if name.to_string().starts_with("aten::") {
            return Ok(());
        }
        if packet_name.is_none() {
            return self.pin_definition(path);
        }
        for overload in self.collect(&self.read_existing(self.own(path, "_overload_names"))?)? {
            let overload = Some(self.look_at(&overload).to_string()).filter(|name| !name.is_empty());
            self.pin_definition(self.path(Access::Filled(path, overload.unwrap_or_else(|| "default".to_owned()))))?;
        }
        Ok(())
    }

    /// An entry of an object's instance dict.
    fn own(&self, object: Path, name: &str) -> Access {
        Access::Key(self.path(Access::InstanceDict(object)), Literal::Str(name.to_owned()))
    }

    /// The schema says what an overload takes and writes, and its `register_fake` function what it returns.
    fn pin_definition(&self, overload: Path) -> PyResult<()> {
        let own = |object, name| self.path(self.own(object, name));
        self.pin(self.reading_method(own(overload, "_schema"), "__str__", Vec::new()));
        let Some(name) = self.found(own(overload, "_name")) else { return Ok(()) };
        let registry = own(self.path(Access::Module("torch._library.simple_registry".to_owned())), "singleton");
        let entry = self.path(Access::Key(own(registry, "_data"), Literal::Str(name.to_string())));
        let kernels = own(own(entry, "fake_impl"), "kernels");
        let count = self.found(kernels).map_or(Ok(0), |kernels| kernels.len())? as u32;
        self.check(self.path(Access::Index(kernels, count)), Check::Missing);
        match count.checked_sub(1) {
            Some(newest) => self.pin_fake(own(self.path(Access::Index(kernels, newest)), "func"), WRAPPERS),
            None => Ok(()),
        }
    }

    /// Guards the code of a function, and of those in its closure. There a `custom_op` leads to the user's own.
    fn pin_fake(&self, path: Path, depth: usize) -> PyResult<()> {
        let Some(found) = self.found(path) else { return Ok(()) };
        if !has_type(&found, &self.known.function) {
            if let Some(name) = self.native_name(&found) {
                self.check(path, Check::Native(name.to_string()));
            }
            return Ok(());
        }
        self.check(path, Check::Function(self.code(&found.getattr("__code__")?)?.hash));
        let Some(depth) = depth.checked_sub(1) else { return Ok(()) };
        let closure = self.path(Access::Field(path, "__closure__".to_owned()));
        for position in 0..found.getattr("__closure__")?.len().unwrap_or(0) as u32 {
            let held =
                self.path(Access::Field(self.path(Access::Index(closure, position)), "cell_contents".to_owned()));
            self.pin_fake(held, depth)?;
            let registered = self.own(held, "_abstract_fn");
            // It is `None` until the user registers one.
            if self.pin(registered.clone()).is_none() {
                self.pin_fake(self.path(registered), depth)?;
            }
        }
        Ok(())
    }
}
