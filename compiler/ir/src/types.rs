//! Element types, devices and tensor layouts.

use bincode::{Decode, Encode};

use crate::Size;

macro_rules! dtypes {
    ($($variant:ident $name:literal $bytes:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
        pub enum DType {
            $($variant,)*
        }

        impl DType {
            pub const ALL: &[DType] = &[$(DType::$variant,)*];

            /// The attribute of `torch` that names this type.
            pub fn name(self) -> &'static str {
                match self {
                    $(DType::$variant => $name,)*
                }
            }

            pub fn bytes(self) -> usize {
                match self {
                    $(DType::$variant => $bytes,)*
                }
            }
        }
    };
}

dtypes! {
    Bool "bool" 1,
    U8 "uint8" 1,
    I8 "int8" 1,
    I16 "int16" 2,
    I32 "int32" 4,
    I64 "int64" 8,
    F16 "float16" 2,
    BF16 "bfloat16" 2,
    F32 "float32" 4,
    F64 "float64" 8,
    U16 "uint16" 2,
    U32 "uint32" 4,
    U64 "uint64" 8,
    C32 "complex32" 4,
    C64 "complex64" 8,
    C128 "complex128" 16,
    F8E4M3 "float8_e4m3fn" 1,
    F8E5M2 "float8_e5m2" 1,
}

impl DType {
    pub fn is_float(self) -> bool {
        matches!(self, DType::F16 | DType::BF16 | DType::F32 | DType::F64 | DType::F8E4M3 | DType::F8E5M2)
    }

    pub fn is_complex(self) -> bool {
        matches!(self, DType::C32 | DType::C64 | DType::C128)
    }

    /// The type that arithmetic on this one is done in.
    pub fn computed_as(self) -> DType {
        if matches!(self, DType::F16 | DType::BF16) { DType::F32 } else { self }
    }

    /// Whether kernels can hold this type. ATen computes the others.
    pub fn fits_kernels(self) -> bool {
        self <= DType::F64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub enum Device {
    Cpu,
    Cuda(u8),
    Meta,
}

/// A tensor as eager would lay it out. Strides count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Encode, Decode)]
pub struct TensorType {
    pub dtype: DType,
    pub device: Device,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
}

impl TensorType {
    pub fn contiguous(dtype: DType, device: Device, sizes: Vec<Size>) -> TensorType {
        TensorType { dtype, device, strides: contiguous_strides(&sizes), sizes }
    }

    pub fn numel(&self) -> Size {
        Size::product(&self.sizes)
    }
}

pub fn contiguous_strides(sizes: &[Size]) -> Vec<Size> {
    let mut strides = vec![Size::ONE; sizes.len()];
    for dim in (1..sizes.len()).rev() {
        let size = if sizes[dim] == Size::ZERO { &Size::ONE } else { &sizes[dim] };
        strides[dim - 1] = &strides[dim] * size;
    }
    strides
}
