//! One kernel as one C function: its arguments, its grid and its statements.

use std::collections::HashMap;

use stoker_ir::loops::{Binary, Expr, Kernel, Reg, Stmt, Target, Unary, Varying};
use stoker_ir::{Compare, DType, Size, Sym};

use crate::index::{IndexWriter, Lanes};
use crate::loops::Partial;
use crate::memory::memory_elem;
use crate::values::{Ops, Shape, Value};

/// Steeper ramps might overflow 32-bit lanes.
const STEEPEST_RAMP: i64 = 1 << 20;

pub struct VectorLoop {
    pub lanes: Lanes,
    pub varying: Varying,
    /// Whether the last vector may be short. If so, C has the mask `tail` and the flag `whole`.
    pub ragged: bool,
    /// The loops that enclose its body.
    pub depth: usize,
    /// Which of an iteration's interleaved vectors is being written.
    pub copy: usize,
}

pub struct Function<'a> {
    pub kernel: &'a Kernel,
    pub target: Target,
    pub text: String,
    pub ops: Ops,
    pub vector: Option<VectorLoop>,
    /// For each enclosing loop.
    pub partials: Vec<Vec<Partial>>,
    /// By register and [`VectorLoop::copy`]. Values from outside the loop have only the first copy.
    regs: HashMap<(Reg, usize), Value>,
    names: usize,
    indent: usize,
}

pub fn write(kernel: &Kernel, name: &str, target: Target) -> String {
    let mut function = Function {
        kernel,
        target,
        text: String::new(),
        ops: Ops::new(1),
        vector: None,
        partials: Vec::new(),
        regs: HashMap::new(),
        names: 0,
        indent: 0,
    };
    let parameters = "void *const *buffers, const i64 *ints, const f64 *reals, i64 begin, i64 end, void *scratch";
    function.open(&format!("\ni32 {name}({parameters})"));
    function.line("if (begin >= end) return 0;");
    function.unpack_arguments();
    function.walk_grid();
    function.line("return 0;");
    function.close();
    function.text
}

impl Function<'_> {
    pub fn line(&mut self, code: impl AsRef<str>) {
        self.text += &format!("{:indent$}{}\n", "", code.as_ref(), indent = 2 * self.indent);
    }

    pub fn open(&mut self, head: &str) {
        self.line(format!("{head} {{").trim_start_matches(' '));
        self.indent += 1;
    }

    pub fn close(&mut self) {
        self.indent -= 1;
        self.line("}");
    }

    pub fn fresh_name(&mut self, role: &str) -> String {
        self.names += 1;
        format!("{role}{}", self.names)
    }

    pub fn temporary(&mut self, role: &str, value: &Value, vector: bool) -> Value {
        let name = self.fresh_name(role);
        self.line(format!("{} {name} = {};", self.ops.c_type(value.dtype, vector), self.ops.shaped(value, vector)));
        Value::new(name, value.dtype, vector)
    }

    pub fn assign(&mut self, variable: &Value, value: &Value) {
        self.line(format!("{} = {};", variable.code, self.ops.shaped(value, variable.varies())));
    }

    pub fn copy(&self) -> usize {
        self.vector.as_ref().map_or(0, |vector| vector.copy)
    }

    pub fn define(&mut self, reg: Reg, value: Value) {
        let name = if self.copy() == 0 { reg.to_string() } else { format!("{reg}_{}", self.copy()) };
        let kind = self.ops.c_type(value.dtype, value.shape == Shape::Vector);
        self.line(format!("const {kind} {name} = {};", value.code));
        self.regs.insert((reg, self.copy()), Value { code: name, ..value });
    }

    pub fn reg(&self, reg: Reg) -> Value {
        self.regs.get(&(reg, self.copy())).unwrap_or_else(|| &self.regs[&(reg, 0)]).clone()
    }

    fn first_lane(&self, symbol: Sym) -> String {
        match &self.vector {
            Some(VectorLoop { lanes, copy: copy @ 1.., .. }) if lanes.var == symbol => {
                format!("({symbol} + {})", *copy as i64 * lanes.count)
            }
            _ => symbol.to_string(),
        }
    }

    /// The index in the first lane.
    pub fn index(&self, index: &Size) -> String {
        IndexWriter { ints: self.kernel.ints, symbol: &|symbol| self.first_lane(symbol) }.size(index)
    }

    /// The index in the lane that the C variable `lane` names.
    pub fn lane_index(&self, index: &Size) -> String {
        let symbol = |symbol: Sym| match &self.vector {
            Some(vector) if vector.lanes.var == symbol => format!("({} + lane)", self.first_lane(symbol)),
            Some(vector) if vector.lanes.gathered.contains(&symbol) => format!("{symbol}[lane]"),
            _ => symbol.to_string(),
        };
        IndexWriter { ints: self.kernel.ints, symbol: &symbol }.size(index)
    }

    pub fn step(&self, index: &Size) -> Option<Size> {
        self.vector.as_ref().map_or(Some(Size::ZERO), |vector| vector.lanes.step(index))
    }

    /// The lanes of `mask` that are not past the loop's end. `None` means all of them.
    pub fn active(&self, mask: Option<&Value>) -> Option<Value> {
        let tail = self.vector.as_ref().filter(|vector| vector.ragged).map(|_| Value::new("tail", DType::Bool, true));
        tail.into_iter().chain(mask.cloned()).reduce(|tail, mask| self.ops.binary(Binary::And, &tail, &mask))
    }

    fn unpack_arguments(&mut self) {
        let kernel = self.kernel;
        for (position, dtype) in kernel.buffers.iter().enumerate() {
            self.line(format!("{} *const b{position} = buffers[{position}];", memory_elem(*dtype)));
        }
        (0..kernel.ints).for_each(|position| self.line(format!("const i64 s{position} = ints[{position}];")));
        (0..kernel.reals).for_each(|position| self.line(format!("const f64 r{position} = reals[{position}];")));
        for (position, (dtype, length)) in kernel.scratch.iter().enumerate() {
            self.line(format!("{} *const t{position} = scratch;", memory_elem(*dtype)));
            let bytes = length.maximum(&Size::ZERO) * dtype.bytes() as i64;
            self.line(format!("scratch = (u8 *)scratch + (({} + 63) & -64);", self.index(&bytes)));
        }
    }

    /// Divides once to find the first point, and counts on from there.
    fn walk_grid(&mut self) {
        let grid = &self.kernel.grid;
        self.line("u64 rest = begin;");
        for (var, extent) in grid.iter().rev() {
            self.line(format!("const i64 {var}_extent = max_i64({}, 1);", self.index(extent)));
            self.line(format!("i64 {var} = rest % {var}_extent;"));
            self.line(format!("rest /= {var}_extent;"));
        }
        self.open("for (i64 point = begin; point < end; point++)");
        self.block(&self.kernel.body);
        for (axis, (var, _)) in grid.iter().enumerate().rev() {
            if axis == 0 {
                self.line(format!("{var}++;"));
            } else {
                self.line(format!("if (++{var} < {var}_extent) continue;"));
                self.line(format!("{var} = 0;"));
            }
        }
        self.close();
    }

    pub fn block(&mut self, body: &[Stmt]) {
        for stmt in body {
            match stmt {
                Stmt::Let(reg, expr) => {
                    let value = self.expr(expr, self.kernel.regs[reg.index()]);
                    self.define(*reg, value);
                }
                Stmt::Index { var, value, bound, mask } => self.bind(*var, &self.reg(*value), bound, *mask),
                Stmt::Check(reg) => self.fail_where(&self.ops.unary(Unary::Not, &self.reg(*reg))),
                Stmt::Store { memory, index, value, add } => self.store(*memory, index, &self.reg(*value), *add),
                Stmt::Accumulate { target, value } => self.accumulate(*target, &self.reg(*value)),
                Stmt::Loop(inner) => self.write_loop(inner),
            }
        }
        if let Some(vector) = &mut self.vector {
            let bound_here =
                |symbol: &Sym| body.iter().any(|stmt| matches!(stmt, Stmt::Index { var, .. } if var == symbol));
            vector.lanes.gathered.retain(|symbol| !bound_here(symbol));
        }
    }

    /// Returns at once: after a bad index, even element zero may not exist.
    fn fail_where(&mut self, bad: &Value) {
        let bad = self.active(Some(bad)).filter(|_| bad.varies()).unwrap_or_else(|| bad.clone());
        self.line(format!("if (!LIKELY(!{})) return 1;", self.ops.any(&bad)));
    }

    fn bind(&mut self, var: Sym, value: &Value, bound: &Size, mask: Option<Reg>) {
        let (bound, zero) = (self.index_value(bound), Value::int(0, DType::I64));
        let (below, above) =
            (self.ops.compare(Compare::Lt, value, &zero), self.ops.compare(Compare::Ge, value, &bound));
        let outside = self.ops.binary(Binary::Or, &below, &above);
        let (bad, value) = match mask.map(|mask| self.reg(mask)) {
            Some(mask) => (self.ops.binary(Binary::And, &outside, &mask), self.ops.select(&mask, value, &zero)),
            None => (outside, value.clone()),
        };
        self.fail_where(&bad);
        let varies = value.varies();
        self.line(format!(
            "const {} {var} = {};",
            self.ops.c_type(DType::I64, varies),
            self.ops.shaped(&value, varies)
        ));
        if varies && let Some(vector) = &mut self.vector {
            vector.lanes.gathered.insert(var);
        }
    }

    fn index_value(&mut self, index: &Size) -> Value {
        let shape = match self.step(index) {
            Some(Size::Const(0)) => Shape::Scalar,
            Some(Size::Const(step)) if (-STEEPEST_RAMP..=STEEPEST_RAMP).contains(&step) => Shape::Ramp(step as i32),
            _ => return self.lane_by_lane(&self.lane_index(index), DType::I64, None),
        };
        Value { code: format!("(i64){}", self.index(index)), dtype: DType::I64, shape }
    }

    fn expr(&mut self, expr: &Expr, dtype: DType) -> Value {
        match expr {
            Expr::Int(value) => Value::int(*value, dtype),
            Expr::Float(value) => self.ops.float(value.get(), dtype),
            Expr::Param(position) => self.ops.cast(&Value::new(format!("r{position}"), DType::F64, false), dtype),
            Expr::Index(index) => self.index_value(index),
            Expr::Load { memory, index, mask } => self.load(*memory, index, mask.map(|mask| self.reg(mask)).as_ref()),
            Expr::Cast(a) => self.ops.cast(&self.reg(*a), dtype),
            Expr::Unary(op, a) => self.ops.unary(*op, &self.reg(*a)),
            Expr::Binary(op, a, b) => self.ops.binary(*op, &self.reg(*a), &self.reg(*b)),
            Expr::Compare(op, a, b) => self.ops.compare(*op, &self.reg(*a), &self.reg(*b)),
            Expr::Select { cond, then, otherwise } => {
                self.ops.select(&self.reg(*cond), &self.reg(*then), &self.reg(*otherwise))
            }
        }
    }
}
