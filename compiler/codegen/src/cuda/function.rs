//! One form of a kernel as one CUDA function: its arguments, its grid and its simple statements.

use std::collections::HashMap;

use stoker_ir::loops::{Expr, Kernel, Memory, Reduce, Reg, Stmt, wrap_int};
use stoker_ir::{DType, Size};

use super::accesses::{Accesses, filled_row_by_row};
use super::forms::{Form, MOST_BLOCKS};
use super::geometry::Geometry;
use super::homes::Home;
use super::indices::{Indices, literal};
use super::packets::PACKET_BYTES;
use crate::index::Lanes;

/// A reduction whose loop is open.
#[derive(Clone, Copy)]
pub struct Open {
    pub op: Reduce,
    /// Whether each thread of the team holds only a part of it.
    pub is_spread: bool,
}

pub struct Function<'a> {
    pub kernel: &'a Kernel,
    pub geometry: &'a Geometry,
    pub indices: &'a Indices,
    /// How many vector loops have been written.
    pub loops_written: usize,
    /// The vector loop being written. It is `None` where the whole team does the same.
    pub vector: Option<Lanes>,
    pub reductions: HashMap<Reg, Open>,
    /// What some thread may have done since the team last waited.
    pub pending: Accesses,
    /// Memory in which no thread meets another's elements.
    private: Vec<Memory>,
    text: String,
    indent: usize,
}

pub fn c_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::U8 => "u8",
        DType::I8 => "i8",
        DType::I16 => "i16",
        DType::I32 => "i32",
        DType::I64 => "i64",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "f32",
        DType::F64 => "f64",
        other => unreachable!("kernels cannot hold {}", other.name()),
    }
}

pub fn element_type(dtype: DType) -> &'static str {
    c_type(if dtype == DType::Bool { DType::U8 } else { dtype })
}

pub fn write(form: &Form, name: &str) -> String {
    let Form { kernel, geometry, indices, .. } = form;
    let arrays = (0..kernel.scratch.len() as u32).map(Memory::Scratch);
    let mut function = Function {
        kernel,
        geometry,
        indices,
        loops_written: 0,
        vector: None,
        reductions: HashMap::new(),
        pending: Accesses::default(),
        private: arrays.filter(|array| geometry.is_in_registers(*array)).chain(filled_row_by_row(kernel)).collect(),
        text: String::new(),
        indent: 0,
    };
    function.take_arguments(name);
    for (position, divisor) in form.divisors.iter().enumerate() {
        let kind = if form.is_narrow() { "i32" } else { "i64" };
        function.line(format!("const {kind} s{position} = (u64)given{position} / {divisor};"));
    }
    for position in 0..kernel.reals {
        function.line(format!("if (reals_at) r{position} = argument<const f64 *>(reals_at)[{position}];"));
    }
    function.form_teams();
    function.walk_grid();
    function.close();
    function.text
}

/// Each with its type.
fn parameters(kernel: &Kernel) -> Vec<(String, String)> {
    let accesses = Accesses::of(&kernel.body);
    // Threads see each other's stores, so only what nobody writes may be promised to the compiler as theirs alone.
    let buffer = |(position, dtype): (u32, &DType)| match accesses.stores(Memory::Buffer(position)) {
        true => (format!("{} *", element_type(*dtype)), format!("b{position}")),
        false => (format!("const {} *", element_type(*dtype)), format!("__restrict__ b{position}")),
    };
    let buffers = (0..).zip(&kernel.buffers).map(buffer);
    let ints = (0..kernel.ints).map(|position| ("i64 ".to_owned(), format!("given{position}")));
    let reals = (0..kernel.reals).map(|position| ("f64 ".to_owned(), format!("r{position}")));
    let reals_at = (kernel.reals > 0).then(|| ("i64 ".to_owned(), "reals_at".to_owned()));
    buffers.chain(ints).chain(reals).chain(reals_at).collect()
}

impl Function<'_> {
    pub fn line(&mut self, code: impl AsRef<str>) {
        self.text += &format!("{:indent$}{}\n", "", code.as_ref(), indent = 2 * self.indent);
    }

    pub fn open(&mut self, head: impl AsRef<str>) {
        self.line(format!("{} {{", head.as_ref()).trim_start_matches(' '));
        self.indent += 1;
    }

    pub fn close(&mut self) {
        self.indent -= 1;
        self.line("}");
    }

    fn take_arguments(&mut self, name: &str) {
        let (threads, parameters) = (self.geometry.threads, parameters(self.kernel));
        let blocks = self.geometry.least_blocks(self.kernel).map(|blocks| format!(", {blocks}")).unwrap_or_default();
        let head = format!("\nextern \"C\" __global__ void __launch_bounds__({threads}{blocks}) {name}");
        if self.kernel.is_listed {
            self.open(format!("{head}(const IN_PLACE List list)"));
            self.line(format!("const i32 entry = list.entry_of_block<{}>();", parameters.len() + 1));
            self.line("const u32 block = blockIdx.x - (u32)list.words[entry];");
            for (position, (kind, name)) in (1..).zip(parameters) {
                self.line(format!("{kind}{name} = argument<{kind}>(list.words[entry + {position}]);"));
            }
        } else {
            let listed: String = parameters.iter().map(|(kind, name)| format!("{kind}{name}, ")).collect();
            self.open(format!("{head}({listed}u8 *workspace)"));
            self.line("const u32 block = blockIdx.x;");
        }
    }

    fn form_teams(&mut self) {
        let (kernel, team, teams) = (self.kernel, self.geometry.team, self.geometry.teams());
        self.line(format!("typedef Team<{team}> team;"));
        let seat = if teams == 1 { "0".to_owned() } else { format!("threadIdx.x / {team}") };
        self.line(format!("const i32 rank = threadIdx.x % {team}, seat = {seat};"));
        self.line(format!("const i64 first = (i64)block * {teams} + seat;"));
        let padded = |(dtype, length): &(DType, Size)| {
            (length.maximum(&Size::ZERO) * dtype.bytes() as i64).ceil_div(&64.into()) * 64
        };
        let all = kernel.scratch.iter().map(padded).fold(Size::ZERO, |total, bytes| total + bytes);
        let mut before = Size::ZERO;
        for (position, array) in kernel.scratch.iter().enumerate() {
            let element = element_type(array.0);
            let pointer = |start: String| format!("{element} *const t{position} = ({element} *)({start});");
            match self.geometry.homes[position] {
                Home::Registers(share) => self.line(format!("{element} t{position}[{share}] = {{}};")),
                Home::Shared(length) => {
                    let packets = (length as usize * array.0.bytes()).div_ceil(PACKET_BYTES);
                    self.line(format!("__shared__ Packet<u32, 4> shared{position}[{teams}][{packets}];"));
                    self.line(pointer(format!("shared{position}[seat]")));
                }
                Home::Workspace => {
                    let (all, before) = (self.indices.code(&all), self.indices.code(&before));
                    self.line(pointer(format!("workspace + first * {all} + {before}")));
                }
            }
            before = before + padded(array);
        }
    }

    fn walk_grid(&mut self) {
        let (kernel, teams) = (self.kernel, self.geometry.teams());
        // The launch has seen to it that there are points, and so that each extent is positive.
        let points = Size::product(kernel.grid.iter().map(|(_, extent)| extent));
        let few = self.indices.upper_bound(&points).is_some_and(|points| points <= MOST_BLOCKS);
        let (count, unsigned) = (self.indices.code(&points), if few { "u32" } else { "u64" });
        let has_one_point = few && !self.geometry.uses_workspace();
        if has_one_point {
            self.open(format!("if (const i64 point = first; point < {count})"));
        } else {
            self.line("#pragma unroll 1");
            self.open(format!("for (i64 point = first; point < {count}; point += (i64)gridDim.x * {teams})"));
        }
        self.line(format!("{unsigned} rest = point;"));
        for (axis, (var, extent)) in kernel.grid.iter().enumerate().rev() {
            let kind = self.indices.c_type(&Size::from(*var));
            if axis == 0 {
                self.line(format!("const {kind} {var} = rest;"));
            } else {
                let extent = self.indices.code(extent);
                self.line(format!("const {kind} {var} = rest % ({unsigned}){extent};"));
                self.line(format!("rest /= ({unsigned}){extent};"));
            }
        }
        self.block(&kernel.body);
        if !has_one_point && !kernel.scratch.is_empty() {
            self.wait();
        }
        self.close();
    }

    fn wait(&mut self) {
        self.pending = Accesses::default();
        if self.geometry.team > 1 {
            self.line("team::sync();");
        }
    }

    pub fn shared_accesses(&self, body: &[Stmt]) -> Accesses {
        Accesses::of(body).without(&self.private)
    }

    /// In registers, `slot` counts the elements that this thread has met in the vector loop.
    fn place(&self, memory: Memory, index: &Size) -> String {
        match self.vector.as_ref().filter(|_| self.geometry.is_in_registers(memory)) {
            Some(lanes) => format!("{memory}[slot + {} / {}]", index - lanes.var, self.geometry.team),
            None => format!("{memory}[{}]", self.indices.code(index)),
        }
    }

    pub fn block(&mut self, body: &[Stmt]) {
        for stmt in body {
            if self.vector.is_none() && !matches!(stmt, Stmt::Loop(inner) if !inner.vector) {
                let accesses = self.shared_accesses(std::slice::from_ref(stmt));
                if accesses.conflict_with(&self.pending) {
                    self.wait();
                }
                self.pending.extend(accesses);
            }
            self.stmt(stmt);
        }
    }

    pub fn stmt(&mut self, stmt: &Stmt) {
        match stmt {
            Stmt::Let(reg, expr) => self.define(*reg, &self.expr(expr, self.kernel.regs[reg.index()])),
            Stmt::Index { var, value, bound, mask } => {
                let (kind, bound) = (self.indices.c_type(&Size::from(*var)), self.indices.code(bound));
                let on = mask.map_or("true".to_owned(), |mask| mask.to_string());
                self.line(format!("require(!{on} || ({value} >= 0 && {value} < {bound}));"));
                self.line(format!("const {kind} {var} = {on} ? {value} : 0;"));
            }
            Stmt::Check(reg) => self.line(format!("require({reg});")),
            Stmt::Store { memory, index, value, add } => {
                let place = self.place(*memory, index);
                let dtype = self.kernel.dtype_of(*memory);
                let is_contended = self.vector.as_ref().is_some_and(|lanes| lanes_may_share(lanes, index));
                let store = match *add && is_contended && has_atomic_add(dtype) {
                    true => format!("add_atomically(&{place}, {value});"),
                    false => self.assignment(&place, *value, *add),
                };
                self.line(if self.vector.is_some() { store } else { format!("if (rank == 0) {store}") });
            }
            Stmt::Accumulate { target, value } => {
                let Open { op, is_spread } = self.reductions[target];
                let once = if is_spread && self.vector.is_none() { "if (rank == 0) " } else { "" };
                self.line(format!("{once}{target} = op_{}({target}, {value});", op.combine().name()));
            }
            Stmt::Loop(inner) => self.write_loop(inner),
        }
    }

    pub fn define(&mut self, reg: Reg, code: &str) {
        self.line(format!("const {} {reg} = {code};", c_type(self.kernel.regs[reg.index()])));
    }

    pub fn assignment(&self, place: &str, value: Reg, add: bool) -> String {
        let kind = c_type(self.kernel.regs[value.index()]);
        if add { format!("{place} = op_add(({kind}){place}, {value});") } else { format!("{place} = {value};") }
    }

    pub fn expr(&self, expr: &Expr, dtype: DType) -> String {
        let kind = c_type(dtype);
        match expr {
            Expr::Int(value) => format!("({kind}){}", literal(wrap_int(dtype, *value))),
            Expr::Float(value) => match value.get() {
                value if value.is_finite() => format!("cast<{kind}>({value:e})"),
                value => format!("cast<{kind}>(__uint_as_float({:#x}u))", (value as f32).to_bits()),
            },
            Expr::Param(position) => format!("cast<{kind}>(r{position})"),
            Expr::Index(index) => self.indices.code(index),
            Expr::Load { memory, index, mask: None } => self.place(*memory, index),
            Expr::Load { memory, index, mask: Some(mask) } => {
                format!("{mask} ? {memory}[{}] : {}{{}}", self.indices.code(index), element_type(dtype))
            }
            Expr::Cast(a) => format!("cast<{kind}>({a})"),
            Expr::Unary(op, a) => format!("op_{}({a})", op.name()),
            Expr::Binary(op, a, b) => format!("op_{}({a}, {b})", op.name()),
            Expr::Compare(op, a, b) => format!("{a} {} {b}", op.symbol()),
            Expr::Select { cond, then, otherwise } => format!("{cond} ? {then} : {otherwise}"),
        }
    }
}

/// Whether two iterations of the vector loop may have this index in common.
pub fn lanes_may_share(lanes: &Lanes, index: &Size) -> bool {
    let (step, rest) = index.split_multiples(&lanes.var.into());
    let is_steady = !rest.mentions(lanes.var) && !lanes.gathered.iter().any(|symbol| rest.mentions(*symbol));
    !is_steady || step.as_const().is_none_or(|step| step == 0)
}

pub fn has_atomic_add(dtype: DType) -> bool {
    dtype.bytes() >= 4
}
