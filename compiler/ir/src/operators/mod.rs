//! The operators of torch's dispatcher that the compiler knows anything about. `table.rs` declares each once.

mod table;

use std::fmt;
use std::sync::{LazyLock, Mutex, PoisonError};

use bincode::de::Decoder;
use bincode::enc::Encoder;
use bincode::error::{DecodeError, EncodeError};
use bincode::{Decode, Encode};
use rustc_hash::{FxHashMap, FxHashSet};

pub use self::table::{Operator, Shape, parameters};

const LIBRARY: &str = "aten.";

/// The name of an argument, as torch's schema has it but in capitals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter(&'static str);

impl Parameter {
    pub fn is(self, schema_name: &str) -> bool {
        self.0.eq_ignore_ascii_case(schema_name)
    }
}

/// The family in `compiler/passes` that turns an operator into primitives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lowering {
    Arithmetic,
    Activation,
    Reduction,
    Norm,
    Loss,
    Factory,
    Shaping,
    Indexing,
    Pooling,
    Resampling,
    Product,
    Convolution,
    Attention,
    /// A view, which moves no data.
    View,
    /// It stays a call to ATen.
    Aten,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trait {
    /// It may raise for the values in its tensors.
    Checks,
    /// It raises if it divides integers by zero.
    Divides,
    /// It reports a bad index as an `IndexError`, and not as a `RuntimeError`.
    RaisesIndexError,
    /// It neither waits for the GPU nor reads a tensor on the host, so a CUDA graph can hold it.
    Capturable,
    /// It converts its `value` to the type of its tensor, and raises if that overflows.
    Fills,
    /// It reads only the type of its first argument.
    Overwrites,
    /// Its tensors may be on different devices.
    MixesDevices,
    /// In training it writes the running statistics, whatever its schema says.
    UpdatesStatistics,
    /// One of the fused attention kernels for GPUs, or its backward.
    GpuAttention,
    DrawsFloats,
    DrawsInts,
    /// On a GPU it may round its operands to TF32.
    UsesCudnn,
}

/// A row of the table.
struct Declaration {
    operator: Operator,
    /// Without the library, and without the overload if that is `default`.
    name: &'static str,
    parameters: &'static [Parameter],
    shape: Shape,
    lowering: Lowering,
    traits: &'static [Trait],
}

impl Operator {
    /// Takes a whole name, such as `aten.add.Tensor`.
    pub fn named(name: &str) -> Operator {
        static DECLARED: LazyLock<FxHashMap<String, Operator>> =
            LazyLock::new(|| Operator::declared().map(|operator| (operator.to_string(), operator)).collect());
        // Operators live as long as torch does, and so may their names.
        static OTHERS: LazyLock<Mutex<FxHashSet<&'static str>>> = LazyLock::new(Mutex::default);
        DECLARED.get(name).copied().unwrap_or_else(|| {
            let mut others = OTHERS.lock().unwrap_or_else(PoisonError::into_inner);
            let kept = others.get(name).copied().unwrap_or_else(|| String::leak(name.to_owned()));
            others.insert(kept);
            Operator::Other(kept)
        })
    }

    pub fn declared() -> impl Iterator<Item = Operator> {
        table::TABLE.iter().map(|row| row.operator)
    }

    pub fn is_aten(self) -> bool {
        !matches!(self, Operator::Other(name) if !name.starts_with(LIBRARY))
    }

    /// As `add`, for all of its overloads.
    pub fn base(self) -> &'static str {
        let (name, part) = match self {
            Operator::Other(name) => (name, 1),
            declared => (declared.declaration().map_or("", |row| row.name), 0),
        };
        name.split('.').nth(part).unwrap_or_default()
    }

    /// The operator that leaves this one's result in its first argument. torch may have none.
    pub fn in_place(self) -> Operator {
        let name = self.to_string();
        let (packet, overload) = name.rsplit_once('.').unwrap_or((&name, ""));
        Operator::named(&format!("{packet}_.{overload}"))
    }

    pub fn parameters(self) -> &'static [Parameter] {
        self.declaration().map_or(&[], |row| row.parameters)
    }

    pub fn position(self, parameter: Parameter) -> Option<usize> {
        self.parameters().iter().position(|own| *own == parameter)
    }

    pub fn shape(self) -> Shape {
        self.declaration().map_or(Shape::Tried, |row| row.shape)
    }

    pub fn lowering(self) -> Lowering {
        self.declaration().map_or(Lowering::Aten, |row| row.lowering)
    }

    pub fn has(self, wanted: Trait) -> bool {
        self.declaration().is_some_and(|row| row.traits.contains(&wanted))
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self, self.declaration().map_or("", |row| row.name)) {
            (Operator::Other(name), _) => f.write_str(name),
            (_, name) if name.contains('.') => write!(f, "{LIBRARY}{name}"),
            (_, name) => write!(f, "{LIBRARY}{name}.default"),
        }
    }
}

impl Operator {
    /// One of the functional collectives, whose results are ready only once they have been waited for.
    pub fn is_collective(self) -> bool {
        matches!(self, Operator::Other(name) if name.starts_with("_c10d_functional."))
    }
}

/// Plans hold the name, so the table's order means nothing.
impl Encode for Operator {
    fn encode<E: Encoder>(&self, encoder: &mut E) -> Result<(), EncodeError> {
        self.to_string().encode(encoder)
    }
}

impl<Context> Decode<Context> for Operator {
    fn decode<D: Decoder<Context = Context>>(decoder: &mut D) -> Result<Operator, DecodeError> {
        Ok(Operator::named(&String::decode(decoder)?))
    }
}

bincode::impl_borrow_decode!(Operator);

macro_rules! declare_operators {
    ($($lowering:ident {
        $($variant:ident $name:literal ($($parameter:ident)*) $shape:ident $([$($has:ident)*])?;)*
    })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Operator {
            $($($variant,)*)*
            /// Any that the table lacks, by its whole name.
            Other(&'static str),
        }

        enum Row {
            $($($variant,)*)*
        }

        pub(super) static TABLE: &[Declaration] = &[$($(Declaration {
            operator: Operator::$variant,
            name: $name,
            parameters: &[$(parameters::$parameter),*],
            shape: Shape::$shape,
            lowering: Lowering::$lowering,
            traits: &[$($(Trait::$has),*)?],
        },)*)*];

        impl Operator {
            pub(super) fn declaration(self) -> Option<&'static Declaration> {
                match self {
                    $($(Operator::$variant => Some(&TABLE[Row::$variant as usize]),)*)*
                    Operator::Other(_) => None,
                }
            }
        }
    };
}

macro_rules! declare_parameters {
    ($($name:ident)*) => {
        pub mod parameters {
            $(pub const $name: super::Parameter = super::Parameter(stringify!($name));)*
        }
    };
}

macro_rules! declare_shapes {
    ($($name:ident)*) => {
        /// The rule in `compiler/record/src/rules` that gives an operator's results their sizes and strides.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Shape {
            /// It has none, so the real operator is tried at the traced sizes, which become constants.
            Tried,
            $($name,)*
        }
    };
}

use {declare_operators, declare_parameters, declare_shapes};
