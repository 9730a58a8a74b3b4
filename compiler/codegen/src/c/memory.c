// Loads and stores, named for the type in memory. Narrow integers are widened to i32 lanes.
// The `where` forms touch no memory in lanes that are off, and load zero there.

//> unaligned | vector
typedef $T unaligned_$V __attribute__((vector_size($N * sizeof($T)), aligned(1), may_alias));

//> load | vector u8 i8 i16 | avx512 avx2
INLINE $R load_$V(const $T *p) { $R v; __asm__("vpmov$S %1, %0" : "=v"(v) : "m"(*(const $T(*)[$N])p)); return v; }

// Compilers do well only with one doubling at a time.
//> load | vector u8 i8 i16
INLINE $R load_$V(const $T *p) { return CONVERT(CONVERT(*(const unaligned_$V *)p, i16x$N), $R); }

//> load | vector
INLINE $V load_$V(const $T *p) { return *(const unaligned_$V *)p; }

//> store | vector u8 i8 i16 | avx512
INLINE void store_$V($T *p, $R v) { __asm__("vpmovd$Z %1, %0" : "=m"(*($T(*)[$N])p) : "v"(v)); }

//> store | vector u8 i8 i16
INLINE void store_$V($T *p, $R v) { *(unaligned_$V *)p = CONVERT(CONVERT(v, i16x$N), $V); }

//> store | vector
INLINE void store_$V($T *p, $V v) { *(unaligned_$V *)p = v; }

//> load_where | vector u8 i8 i16 | avx512
INLINE $R load_where_$V(const $T *p, $M mask) {
  $R v;
  __asm__("vpmov$S %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const $T(*)[$N])p), "Yk"(mask));
  return v;
}

//> load_where | vector | avx512
INLINE $V load_where_$V(const $T *p, $M mask) {
  $V v;
  __asm__("vmovdqu$B %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const $T(*)[$N])p), "Yk"(mask));
  return v;
}

//> load_where | vector i32 i64 f32 f64 | avx2
INLINE $V load_where_$V(const $T *p, $M mask) {
  $V v;
  __asm__("vpmaskmov$Z %1, %2, %0" : "=x"(v) : "m"(*(const $T(*)[$N])p), "x"(CONVERT(mask, $I)));
  return v;
}

//> load_where | vector
INLINE $R load_where_$V(const $T *p, $M mask) { return all_$M(mask) ? load_$V(p) : gather_where_$V(p, 1, mask); }

//> store_where | vector u8 i8 i16 | avx512
INLINE void store_where_$V($T *p, $R v, $M mask) {
  __asm__("vpmovd$Z %1, %0%{%2%}" : "+m"(*($T(*)[$N])p) : "v"(v), "Yk"(mask));
}

//> store_where | vector | avx512
INLINE void store_where_$V($T *p, $V v, $M mask) {
  __asm__("vmovdqu$B %1, %0%{%2%}" : "+m"(*($T(*)[$N])p) : "v"(v), "Yk"(mask));
}

//> store_where | vector i32 i64 f32 f64 | avx2
INLINE void store_where_$V($T *p, $V v, $M mask) {
  __asm__("vpmaskmov$Z %1, %2, %0" : "+m"(*($T(*)[$N])p) : "x"(v), "x"(CONVERT(mask, $I)));
}

//> store_where | vector
static __attribute__((noinline)) void store_where_$V($T *p, $R v, $M mask) { EACH_LANE(bits_$M(mask)) p[lane] = v[lane]; }

// Plain loads, since the gather instructions are slower on AMD and on Intel with its security fixes.
//> gather | vector
INLINE $R gather_$V(const $T *p, i64 stride) { return ($R){${p[# * stride]}}; }

//> gather_where | vector
static __attribute__((noinline)) $R gather_where_$V(const $T *p, i64 stride, $M mask) {
  if (all_$M(mask)) return gather_$V(p, stride);
  $R v = {0};
  EACH_LANE(bits_$M(mask)) v[lane] = p[lane * stride];
  return v;
}

// Small strides are whole vectors and a shuffle. The last vector overlaps the one before, so that it ends at
// the last element wanted.
//> every2 | vector
INLINE $V every2_$V($V a, $V b) { return SHUFFLE($I, a, b, ${2 * # + (2 * # >= $N)}); }

//> every3 | vector
INLINE $V every3_$V($V a, $V b, $V c) {
  $V front = SHUFFLE($I, a, b, ${3 * # % (2 * $N)});
  return SHUFFLE($I, front, c, ${3 * # < 2 * $N ? # : 3 * # + 2 - $N});
}

//> every4 | vector
INLINE $V every4_$V($V a, $V b, $V c, $V d) { return every2_$V(every2_$V(a, b), every2_$V(c, d)); }

//> reverse | vector
INLINE $V reverse_$V($V v) { return SHUFFLE($I, v, v, ${$N - 1 - #}); }
