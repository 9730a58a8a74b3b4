// Vector types, and bools as masks. A mask takes the operators & | ^ ~ on every target.

//> _ | vector mask | avx512
typedef __UINT$N_TYPE__ $M;

//> _ | vector mask
typedef $Lx$N $M;

//> _ | vector
typedef $T $V __attribute__((vector_size($N * sizeof($T))));

//> splat | vector mask | avx512
INLINE $M splat_$M(i32 on) { return -on; }

//> splat | vector mask
INLINE $M splat_$M(i32 on) { return splat_$Lx$N(-on); }

//> splat | vector
INLINE $V splat_$V($T x) { return ($V){${x}}; }

//> ramp | vector
#define ramp_$V (($V){${#}})

// The first `count` lanes, of which there is at least one.
//> first | vector mask | avx512
INLINE $M first_$M(i64 count) { return __builtin_ia32_bzhi_si(-1, count < $N ? count : $N); }

//> first | vector mask
INLINE $M first_$M(i64 count) { return CONVERT(ramp_i32x$N < splat_i32x$N(count < $N ? count : $N), $M); }

// One bit for each lane.
//> bits | vector mask | avx512
INLINE u32 bits_$M($M mask) { return mask; }

//> bits | vector mask | avx2 sse2
INLINE u32 bits_$M($M mask) {
  u32 bits;
  if (sizeof mask[0] == 4) __asm__("$Pmovmskps %1, %0" : "=r"(bits) : "x"(mask));
  else __asm__("$Pmovmskpd %1, %0" : "=r"(bits) : "x"(mask));
  return bits;
}

//> bits | vector mask
INLINE u32 bits_$M($M mask) { return fold_add_$Lx$N(mask & ($M){${1 << #}}); }

//> fold_add fold_max any | vector mask
INLINE i32 $F_$M($M mask) { return bits_$M(mask) != 0; }

//> fold_mul fold_min all | vector mask
INLINE i32 $F_$M($M mask) { return bits_$M(mask) == (1 << $N) - 1; }

//> eq:eq ne:neq lt:lt le:le gt:gt ge:ge | vector f32 f64 | avx512
INLINE $M $F_$V($V a, $V b) { $M mask; __asm__("vcmp$X$S %2, %1, %0" : "=k"(mask) : "v"(a), SOURCE(b)); return mask; }

//> eq:eq ne:neq lt:lt le:le gt:nle ge:nlt | vector i32 i64 | avx512
INLINE $M $F_$V($V a, $V b) { $M mask; __asm__("vpcmp$X$S %2, %1, %0" : "=k"(mask) : "v"(a), SOURCE(b)); return mask; }

//> eq:== ne:!= lt:< le:<= gt:> ge:>= | vector
INLINE $M $F_$V($V a, $V b) { return CONVERT(a $X b, $M); }

//> isnan | vector
INLINE $M isnan_$V($V x) { return ne_$V(x, x); }

//> isnan | scalar
INLINE i32 isnan_$T($T x) { return x != x; }

//> select | vector mask
INLINE $M select_$M($M mask, $M a, $M b) { return (mask & a) | (~mask & b); }

//> select | vector | avx512
INLINE $V select_$V($M mask, $V a, $V b) {
  $V result;
  __asm__("vpblendm$Z %2, %3, %0%{%1%}" : "=v"(result) : "Yk"(mask), SOURCE(a), "v"(b));
  return result;
}

//> select | vector | avx2
INLINE $V select_$V($M mask, $V a, $V b) {
  $V result;
  __asm__("vblendvps %1, %2, %3, %0" : "=x"(result) : "x"(CONVERT(mask, $I)), SOURCE(a), "x"(b));
  return result;
}

//> select | vector
INLINE $V select_$V($M mask, $V a, $V b) {
  $I on = CONVERT(mask, $I);
  return ($V)((on & ($I)a) | (~on & ($I)b));
}

// `to - from`, cut off where 32-bit lanes could no longer compare with it.
//> distance | scalar i64
INLINE i32 distance_i64(i64 from, i64 to) {
  i64 gap, limit = 1 << 30;
  if (__builtin_sub_overflow(to, from, &gap)) gap = to > from ? limit : -limit;
  return gap > limit ? limit : gap < -limit ? -limit : gap;
}
