// Conversions that round as eager's do. A half is held as its 16 bits, in the low end of an i32.

// Out of range these give what the instruction gives, even where the compiler knows the operand.
//> to_i32:32 to_i64:64 | scalar | neon
INLINE i$X $F_$T($T x) {
  return x != x ? 0 : x >= 0x1p$X / 2 ? __INT$X_MAX__ : x <= -0x1p$X / 2 ? ~__INT$X_MAX__ : (i$X)x;
}

//> to_i32:32 to_i64:64 | scalar
INLINE i$X $F_$T($T x) { return abs_$T(x) < 0x1p$X / 2 ? (i$X)x : ~__INT$X_MAX__; }

//> from_bfloat16 | vector f32
INLINE $V from_bfloat16_$V($I half) { return ($V)(half << 16); }

//> to_bfloat16 | vector f32
INLINE $I to_bfloat16_$V($V x) {
  $I bits = ($I)x;
  return select_$I(isnan_$V(x), splat_$I(0x7fc0), (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

//> from_float16 | vector f32 | avx512
INLINE $V from_float16_$V($I half) {
  i16x$N packed;
  $V x;
  __asm__("vpmovdw %2, %1; vcvtph2ps %1, %0" : "=v"(x), "=v"(packed) : "v"(half));
  return x;
}

//> to_float16 | vector f32 | avx512
INLINE $I to_float16_$V($V x) {
  i16x$N packed;
  $I half;
  __asm__("vcvtps2ph %3, %2, %1; vpmovsxwd %1, %0" : "=v"(half), "=v"(packed) : "v"(x), "i"(0));
  return half;
}

// The exponent's bias is 15 in a half and 127 in a float.
//> from_float16 | vector f32
INLINE $V from_float16_$V($I half) {
  $I size = half & 0x7fff;
  $I bias = select_$I(ge_$I(size, splat_$I(0x7c00)), splat_$I(224 << 23), splat_$I(112 << 23));
  $V x = select_$V(lt_$I(size, splat_$I(0x400)), CONVERT(size, $V) * 0x1p-24f, ($V)((size << 13) + bias));
  return with_sign_$V(x, ($V)(half << 16));
}

//> to_float16 | vector f32
INLINE $I to_float16_$V($V x) {
  $V size = at_most_$V(abs_$V(x), splat_$V(65536));
  $I normal = (($I)size - (112 << 23) + 0xfff + (($I)size >> 13 & 1)) >> 13;
  // Floats just above a half are as far apart as subnormal halves are.
  $I subnormal = ($I)(size + 0.5f) - 0x3f000000;
  $I half = select_$I(lt_$V(size, splat_$V(0x1p-14f)), subnormal, normal);
  return select_$I(isnan_$V(x), splat_$I(0x7e00), half) | (($I)x >> 16 & 0x8000);
}

//> from_float16 from_bfloat16 | scalar f32
INLINE f32 $F_f32(i32 half) { return $F_$V(splat_$I(half))[0]; }

//> to_float16 to_bfloat16 | scalar f32
INLINE i32 $F_f32(f32 x) { return $F_$V(splat_$V(x))[0]; }
