// Exact operations that C has no operator for, or whose operator may trap.

// `a * b + c`, rounded once where the target can. Only the math functions use it.
//> fma | vector f32 | avx512 avx2
INLINE $V fma_$V($V a, $V b, $V c) { __asm__("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), SOURCE(c)); return a; }

//> fma | vector f32 | neon
INLINE $V fma_$V($V a, $V b, $V c) { __asm__("fmla %0.$A, %1.$A, %2.$A" : "+w"(c) : "w"(a), "w"(b)); return c; }

//> fma | vector f32
INLINE $V fma_$V($V a, $V b, $V c) { return a * b + c; }

// Minimum and maximum that keep a NaN in `x`, though perhaps not one in `limit`.
//> at_most:min at_least:max | vector f32 f64 | avx512 avx2
INLINE $V $F_$V($V x, $V limit) { $V y; __asm__("v$X$S %2, %1, %0" : "=v"(y) : "v"(limit), "v"(x)); return y; }

// Clang gives no register to half a vector.
//> at_most:gt at_least:lt | vector f32x2 | sse2
INLINE $V $F_$V($V x, $V limit) { return select_$V($X_$V(x, limit), limit, x); }

//> sqrt | vector f32x2 | sse2
INLINE $V sqrt_$V($V x) { return ($V){${sqrt_f32(x[#])}}; }

//> at_most:min at_least:max | vector f32 f64 | sse2
INLINE $V $F_$V($V x, $V limit) { __asm__("$X$S %1, %0" : "+x"(limit) : "x"(x)); return limit; }

//> at_most:min at_least:max min:min max:max | vector f32 f64 | neon
INLINE $V $F_$V($V a, $V b) { $V y; __asm__("f$X %0.$A, %1.$A, %2.$A" : "=w"(y) : "w"(a), "w"(b)); return y; }

//> min max | vector f32 f64 | avx512
INLINE $V $F_$V($V a, $V b) { __asm__("v$F$S %1, %0, %0%{%2%}" : "+v"(b) : "v"(a), "Yk"(eq_$V(b, b))); return b; }

// A lane of all ones is a NaN.
//> min:at_most max:at_least | vector f32 f64
INLINE $V $F_$V($V a, $V b) { return ($V)(($I)$X_$V(a, b) | ($I)(b != b)); }

//> min:lt max:gt | vector i32 i64
INLINE $V $F_$V($V a, $V b) { return select_$V($X_$V(b, a), b, a); }

//> min:< max:> | scalar
INLINE $T $F_$T($T a, $T b) { return b $X a || b != b ? b : a; }

//> add:+ mul:* | vector
INLINE $V $F_$V($V a, $V b) { return a $X b; }

// Combines the lanes pairwise.
//> fold_add:add fold_mul:mul fold_min:min fold_max:max | vector
INLINE $T $F_$V($V v) {
  if ($N > 8) v = $X_$V(v, SHUFFLE($I, v, v, ${(# ^ 8) % $N}));
  if ($N > 4) v = $X_$V(v, SHUFFLE($I, v, v, ${(# ^ 4) % $N}));
  if ($N > 2) v = $X_$V(v, SHUFFLE($I, v, v, ${(# ^ 2) % $N}));
  return $X_$V(v, SHUFFLE($I, v, v, ${# ^ 1}))[0];
}

//> abs | vector f32 f64
INLINE $V abs_$V($V x) { return ($V)(($I)x & __INT$B_MAX__); }

//> abs | vector
INLINE $V abs_$V($V x) { return select_$V(lt_$V(x, ($V){0}), -x, x); }

//> abs | scalar f32 f64
INLINE $T abs_$T($T x) { return __builtin_fabs$C(x); }

//> abs | scalar
INLINE $T abs_$T($T x) { return x < 0 ? -x : x; }

// `magnitude` must not have its sign bit set.
//> with_sign | vector f32
INLINE $V with_sign_$V($V magnitude, $V sign) { return ($V)(($I)magnitude | (($I)sign & ~__INT32_MAX__)); }

//> floor:9 ceil:10 trunc:11 round:8 | vector | avx512
INLINE $V $F_$V($V x) { $V y; __asm__("vrndscale$S %2, %1, %0" : "=v"(y) : "v"(x), "i"($X)); return y; }

//> floor:9 ceil:10 trunc:11 round:8 | vector | avx2
INLINE $V $F_$V($V x) { $V y; __asm__("vround$S %2, %1, %0" : "=x"(y) : "x"(x), "i"($X)); return y; }

//> sqrt | vector | avx512 avx2 sse2
INLINE $V sqrt_$V($V x) { $V y; __asm__("$Psqrt$S %1, %0" : "=v"(y) : "v"(x)); return y; }

//> floor:frintm ceil:frintp trunc:frintz round:frintn sqrt:fsqrt | vector | neon
INLINE $V $F_$V($V x) { $V y; __asm__("$X %0.$A, %1.$A" : "=w"(y) : "w"(x)); return y; }

//> floor ceil trunc round | vector
SHARED $V $F_$V($V x) { return ($V){${$F_$T(x[#])}}; }

//> floor:floor ceil:ceil trunc:trunc round:rint sqrt:sqrt | scalar
INLINE $T $F_$T($T x) { return __builtin_$X$C(x); }

//> rem | scalar f32 f64
INLINE $T rem_$T($T a, $T b) { return __builtin_fmod$C(a, b); }

//> rem | scalar
INLINE $T rem_$T($T a, $T b) { return b == 0 || b == -1 ? 0 : a % b; }

//> div | scalar i32 i64
INLINE $T div_$T($T a, $T b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }

//> philox | scalar i64
INLINE i64 philox_i64(i64 key, i64 place) {
  u64 a = place >> 22 & 0xffffffff, b = place >> 54 & 0xff, c = place & 0x3fffff, d = 0, word = (u64)place >> 62;
  for (u64 round = 0; round < 10; round++) {
    u64 left = a * 0xd2511f53, right = c * 0xcd9e8d57;
    a = (right >> 32 ^ b ^ (key + round * 0x9e3779b9)) & 0xffffffff, b = right & 0xffffffff;
    c = (left >> 32 ^ d ^ (((u64)key >> 32) + round * 0xbb67ae85)) & 0xffffffff, d = left & 0xffffffff;
  }
  return word & 2 ? word & 1 ? d : c : word & 1 ? b : a;
}

//> div rem philox | vector
SHARED $V $F_$V($V a, $V b) {
  for (i32 lane = 0; lane < $N; lane++) a[lane] = $F_$T(a[lane], b[lane]);
  return a;
}

// Indices round down, as Python does.
//> floor_div | scalar i64
INLINE i64 floor_div_i64(i64 a, i64 b) { return div_i64(a, b) - (rem_i64(a, b) != 0 && (a ^ b) < 0); }

//> modulo | scalar i64
INLINE i64 modulo_i64(i64 a, i64 b) { i64 rest = rem_i64(a, b); return rest != 0 && (rest ^ b) < 0 ? rest + b : rest; }
