//! Loads and stores. Each takes the fastest form that its index allows, and goes lane by lane otherwise.

use stoker_ir::loops::{Binary, Memory, Target};
use stoker_ir::{Compare, DType, Size};

use crate::function::Function;
use crate::values::{Value, is_half, register_elem};

pub fn memory_elem(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool | DType::U8 => "u8",
        DType::I8 => "i8",
        DType::I16 | DType::F16 | DType::BF16 => "i16",
        _ => register_elem(dtype),
    }
}

/// What a register is just after a load and just before a store.
fn raw_type(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::U8 } else { dtype }
}

/// Where the vectors start that `everyN` in `c/memory.c` takes.
fn piece_offsets(stride: i64, lanes: i64) -> Option<Vec<i64>> {
    match stride {
        2 | 4 => Some((0..stride).map(|piece| piece * (lanes - 1)).collect()),
        3 => Some(vec![0, lanes, 2 * lanes - 2]),
        _ => None,
    }
}

impl Function<'_> {
    pub fn load(&mut self, memory: Memory, index: &Size, mask: Option<&Value>) -> Value {
        let dtype = self.kernel.dtype_of(memory);
        let raw = match self.step(index) {
            Some(Size::Const(0)) => self.load_one(memory, index, mask),
            Some(stride) => Value::new(self.load_strided(memory, index, &stride, mask), raw_type(dtype), true),
            None => {
                let element = format!("{memory}[{}]", self.lane_index(index));
                self.lane_by_lane(&element, raw_type(dtype), mask)
            }
        };
        if dtype == DType::Bool { self.ops.compare(Compare::Ne, &raw, &Value::int(0, DType::U8)) } else { raw }
    }

    fn load_one(&self, memory: Memory, index: &Size, mask: Option<&Value>) -> Value {
        let dtype = raw_type(self.kernel.dtype_of(memory));
        let element = format!("{memory}[{}]", self.index(index));
        let Some(mask) = mask else { return Value::new(element, dtype, false) };
        let wanted = if mask.varies() { self.active(Some(mask)).unwrap_or_else(|| mask.clone()) } else { mask.clone() };
        let value = Value::new(format!("({} ? {element} : 0)", self.ops.any(&wanted)), dtype, false);
        if mask.varies() { self.ops.select(mask, &value, &Value::new("0", dtype, false)) } else { value }
    }

    fn load_strided(&self, memory: Memory, index: &Size, stride: &Size, mask: Option<&Value>) -> String {
        let (dtype, lanes) = (self.kernel.dtype_of(memory), self.ops.lanes);
        let kind = self.ops.vector_of(memory_elem(dtype));
        let first = format!("{memory} + {}", self.index(index));
        let small_stride = stride.as_const().filter(|_| dtype.bytes() >= 4);
        let pieces = small_stride.and_then(|stride| piece_offsets(stride, lanes));
        let shuffled = |offsets: &[i64], load: &dyn Fn(i64) -> String| {
            format!("every{stride}_{kind}({})", offsets.iter().copied().map(load).collect::<Vec<_>>().join(", "))
        };

        let whole = match (stride, &pieces) {
            (Size::Const(1), _) => format!("load_{kind}({first})"),
            (_, Some(offsets)) => shuffled(offsets, &|offset| format!("load_{kind}({first} + {offset})")),
            _ if small_stride == Some(-1) => format!("reverse_{kind}(load_{kind}({first} - {}))", lanes - 1),
            _ => format!("gather_{kind}({first}, {})", self.index(stride)),
        };
        let Some(active) = self.active(mask) else { return whole };
        let active = self.ops.shaped(&active, true);
        let partial = match (stride, &pieces) {
            (Size::Const(1), _) => format!("load_where_{kind}({first}, {active})"),
            (Size::Const(stride), Some(offsets)) if self.target == Target::Avx512 => {
                let spread: u64 = (0..lanes).map(|lane| 1 << (lane * stride)).sum();
                let elements = format!("__builtin_ia32_pdep_di({active}, {spread:#x}ull)");
                shuffled(offsets, &|offset| format!("load_where_{kind}({first} + {offset}, {elements} >> {offset})"))
            }
            _ => format!("gather_where_{kind}({first}, {}, {active})", self.index(stride)),
        };
        // Even where a mask costs nothing itself, masked accesses stream from memory at half the speed.
        if mask.is_some() { partial } else { format!("(LIKELY(whole) ? {whole} : {partial})") }
    }

    /// The head of a C loop over the lanes that are on.
    fn each_lane(&self, mask: Option<&Value>) -> String {
        match self.active(mask) {
            Some(active) => format!("EACH_LANE(bits_maskx{}({}))", self.ops.lanes, self.ops.shaped(&active, true)),
            None => format!("for (u32 lane = 0; lane < {}; lane++)", self.ops.lanes),
        }
    }

    /// A vector of `element`, which is C that mentions `lane`. Lanes that are off hold zero.
    pub fn lane_by_lane(&mut self, element: &str, dtype: DType, mask: Option<&Value>) -> Value {
        let name = self.fresh_name("gathered");
        self.line(format!("{} {name} = {{0}};", self.ops.c_type(dtype, true)));
        self.line(format!("{} {name}[lane] = {element};", self.each_lane(mask)));
        Value::new(name, dtype, true)
    }

    fn sum_for_store(&self, old: &Value, value: &Value) -> Value {
        let computed = if is_half(value.dtype) { DType::F32 } else { value.dtype };
        let sum = self.ops.binary(Binary::Add, &self.ops.cast(old, computed), &self.ops.cast(value, computed));
        self.ops.cast(&sum, value.dtype)
    }

    fn store_one(&self, element: &str, value: &Value, add: bool) -> String {
        let old = self.ops.cast(&Value::new(element, raw_type(value.dtype), false), value.dtype);
        format!("{element} = {};", if add { self.sum_for_store(&old, value).code } else { value.code.clone() })
    }

    pub fn store(&mut self, memory: Memory, index: &Size, value: &Value, add: bool) {
        let step = self.step(index);
        if self.vector.is_none() || step == Some(Size::ZERO) && !value.varies() && !add {
            self.line(self.store_one(&format!("{memory}[{}]", self.index(index)), value, add));
        } else if step == Some(Size::ONE) {
            self.store_contiguous(memory, index, value, add);
        } else {
            let element = format!("{memory}[{}]", self.lane_index(index));
            self.line(format!("{} {}", self.each_lane(None), self.store_one(&element, &self.ops.in_lane(value), add)));
        }
    }

    fn store_contiguous(&mut self, memory: Memory, index: &Size, value: &Value, add: bool) {
        let old = add.then(|| self.load(memory, index, None));
        let value = old.map_or_else(|| value.clone(), |old| self.sum_for_store(&old, value));
        let raw = self.ops.cast(&value, raw_type(value.dtype));
        let raw = self.temporary("stored", &raw, true);
        let kind = self.ops.vector_of(memory_elem(value.dtype));
        let arguments = format!("{memory} + {}, {}", self.index(index), raw.code);
        let (whole, partial) =
            (format!("store_{kind}({arguments});"), format!("store_where_{kind}({arguments}, tail);"));
        self.line(match self.active(None) {
            None => whole,
            Some(_) => format!("if (LIKELY(whole)) {whole} else {partial}"),
        });
    }
}
