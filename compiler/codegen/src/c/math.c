// Elementary functions. Those of f32 are our own: the tests of stoker-tiles state and check their errors.
// The short polynomials are minimax fits, with their coefficients rounded to f32 one at a time.

//> exp expm1 log log1p tanh erf sin cos | scalar f64
INLINE f64 $F_f64(f64 x) { return __builtin_$F(x); }

//> pow | scalar f64
INLINE f64 pow_f64(f64 x, f64 y) { return __builtin_pow(x, y); }

//> exp expm1 log log1p tanh erf sin cos | vector f64
SHARED $V $F_$V($V x) { return ($V){${$F_f64(x[#])}}; }

//> pow | vector f64
SHARED $V pow_$V($V x, $V y) { return ($V){${pow_f64(x[#], y[#])}}; }

// A value gets the same result inside a vector loop and outside one.
//> exp expm1 log log1p tanh erf sin cos rsqrt | scalar f32
SHARED f32 $F_f32(f32 x) { return $F_$V(splat_$V(x))[0]; }

//> pow | scalar f32
SHARED f32 pow_f32(f32 x, f32 y) { return pow_$V(splat_$V(x), splat_$V(y))[0]; }

//> rsqrt | scalar f64
INLINE f64 rsqrt_f64(f64 x) { return 1 / sqrt_f64(x); }

// One Newton step, which gives NaN where the estimate is zero or infinite, and already right.
//> rsqrt | vector f32 | avx512
INLINE $V rsqrt_$V($V x) {
  $V estimate;
  __asm__("vrsqrt14ps %1, %0" : "=v"(estimate) : "v"(x));
  $V excess = horner_$V(x * estimate, estimate, -1);
  $V y = fma_$V(excess, estimate * -0.5f, estimate);
  return select_$V(isnan_$V(y), estimate, y);
}

//> rsqrt | vector
INLINE $V rsqrt_$V($V x) { return 1 / sqrt_$V(x); }

//> horner | vector f32
#define horner_$V(p, x, coefficient) fma_$V(p, x, splat_$V(coefficient))

// 2^n, for a whole n from -126 to 127. The sum leaves the biased exponent in the low bits.
//> two_to | vector f32
INLINE $V two_to_$V($V n) { return ($V)(($I)(n + (0x1.8p23f + 127)) << 23); }

// x * 2^n for a whole n. Other lanes give zero without underflowing, which is slow.
//> scale_where | vector f32 | avx512
INLINE $V scale_where_$V($M mask, $V x, $V n) {
  $V y;
  __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(y) : "v"(x), "v"(n), "Yk"(mask));
  return y;
}

//> scale_where | vector f32
INLINE $V scale_where_$V($M mask, $V x, $V n) {
  $I on = CONVERT(mask, $I), whole = CONVERT(n, $I) & on, half = whole >> 1;
  return ($V)(($I)x & on) * ($V)((half + 127) << 23) * ($V)((whole - half + 127) << 23);
}

// x = n ln 2 + rest, for a whole n. The first part of ln 2 is short, so that its product is exact.
//> reduce_ln2 | vector f32
INLINE $V reduce_ln2_$V($V x, $V *n) {
  *n = horner_$V(x, splat_$V(1.44269504f), 0x1.8p23f) - 0x1.8p23f;
  return fma_$V(*n, splat_$V(-1.42860677e-6f), fma_$V(*n, splat_$V(-0.693145752f), x));
}

//> exp | vector f32
INLINE $V exp_$V($V x) {
  $V n, r = reduce_ln2_$V(at_most_$V(x, splat_$V(89)), &n);
  $V p = horner_$V(splat_$V(0.00138217397f), r, 0.00836885162f);
  p = horner_$V(horner_$V(horner_$V(p, r, 0.0416682586f), r, 0.166665196f), r, 0.49999994f);
  return scale_where_$V(not_below_$V(x, splat_$V(-104)), horner_$V(horner_$V(p, r, 1), r, 1), n);
}

//> not_below | vector f32 | avx512
INLINE $M not_below_$V($V a, $V b) { $M mask; __asm__("vcmpnltps %2, %1, %0" : "=k"(mask) : "v"(a), SOURCE(b)); return mask; }

//> not_below | vector f32
INLINE $M not_below_$V($V a, $V b) { return ~lt_$V(a, b); }

// For |r| up to half of ln 2.
//> small_expm1 | vector f32
INLINE $V small_expm1_$V($V r) {
  $V p = horner_$V(splat_$V(0.00138708705f), r, 0.00836644694f);
  p = horner_$V(horner_$V(horner_$V(p, r, 0.0416674353f), r, 0.16666545f), r, 0.49999997f);
  return fma_$V(p * r, r, r);
}

//> expm1 | vector f32
INLINE $V expm1_$V($V x) {
  $V n, r = reduce_ln2_$V(at_least_$V(at_most_$V(x, splat_$V(89)), splat_$V(-20)), &n);
  // 2^n itself may overflow where the result does not.
  $V half = two_to_$V(n - 1);
  $V y = 2 * fma_$V(small_expm1_$V(r), half, half - 0.5f);
  return select_$V(lt_$V(abs_$V(x), splat_$V(0x1p-25f)), x, y);
}

//> tanh | vector f32
INLINE $V tanh_$V($V x) {
  $V n, r = reduce_ln2_$V(2 * at_most_$V(abs_$V(x), splat_$V(10)), &n);
  $V scale = two_to_$V(n);
  $V grown = fma_$V(small_expm1_$V(r), scale, scale - 1);
  return with_sign_$V(grown / (grown + 2), x);
}

// x = 2^exponent * mantissa, the mantissa within a factor of sqrt 2 of one. Where the logarithm of x is not
// finite, the exponent is that logarithm.
//> mantissa | vector f32
INLINE $V mantissa_$V($V x, $V *exponent) {
  $V zero = {0};
  $M subnormal = lt_$V(x, splat_$V(0x1p-126f));
  $I bits = ($I)select_$V(subnormal, x * 0x1p23f, x) - 0x3f3504f3;
  $V whole = CONVERT(bits >> 23, $V) - select_$V(subnormal, splat_$V(23), zero);
  whole = select_$V(lt_$V(x, splat_$V(INF)), whole, x);
  *exponent = select_$V(gt_$V(x, zero), whole, select_$V(eq_$V(x, zero), splat_$V(-INF), splat_$V(NAN)));
  return ($V)((bits & 0x7fffff) + 0x3f3504f3);
}

//> log | vector f32
INLINE $V log_$V($V x) {
  $V exponent, f = mantissa_$V(x, &exponent) - 1;
  $V p = horner_$V(horner_$V(splat_$V(-0.0763854906f), f, 0.12764892f), f, -0.131601483f);
  p = horner_$V(horner_$V(horner_$V(p, f, 0.142012626f), f, -0.166233167f), f, 0.200012505f);
  p = horner_$V(horner_$V(horner_$V(p, f, -0.250008225f), f, 0.333333313f), f, -0.5f);
  return fma_$V(exponent, splat_$V(0.693145752f), fma_$V(p, f * f, exponent * 1.42860677e-6f) + f);
}

//> log1p | vector f32
INLINE $V log1p_$V($V x) {
  $V sum = 1 + x, lost = (x - (sum - 1)) / sum;
  $V y = log_$V(sum) + select_$V(isnan_$V(lost), ($V){0}, lost);
  return select_$V(eq_$V(sum, splat_$V(1)), x, y);
}

// Near zero an odd polynomial, and from there on 1 - 2^polynomial.
//> erf | vector f32
INLINE $V erf_$V($V x) {
  $V size = at_most_$V(abs_$V(x), splat_$V(4)), square = size * size, t = size - 1;
  $V near = horner_$V(horner_$V(splat_$V(-0.000600613595f), square, 0.0049967519f), square, -0.0267694686f);
  near = horner_$V(horner_$V(horner_$V(near, square, 0.112819076f), square, -0.376125038f), square, 0.128379151f);
  $V power = horner_$V(horner_$V(splat_$V(0.000280731154f), t, -0.00270987977f), t, 0.0143996356f);
  power = horner_$V(horner_$V(power, t, -0.0599595718f), t, -1.2163415f);
  power = horner_$V(horner_$V(power, t, -3.80722547f), t, -2.66841674f);
  $V n = power + 0x1.8p23f - 0x1.8p23f, r = power - n;
  $V p = horner_$V(horner_$V(splat_$V(-0.00015330028f), r, -0.00133911881f), r, -0.00961849838f);
  p = horner_$V(horner_$V(horner_$V(horner_$V(p, r, -0.0555035919f), r, -0.240226477f), r, -0.693147182f), r, -1);
  $V far = horner_$V(p, two_to_$V(n), 1);
  return with_sign_$V(select_$V(lt_$V(size, splat_$V(0.875f)), fma_$V(near, size, size), far), x);
}

// sin(x + phase * pi), in doubles. The first part of pi is short enough for x up to 2^22.
//> shifted_sin | vector f32
INLINE $V shifted_sin_$V($V x, f64 phase) {
  f64x$N wide = CONVERT(x, f64x$N), rounded = wide * 0.31830988618379067 + phase + 0x1.8p52;
  f64x$N turns = rounded - 0x1.8p52 - phase;
  f64x$N r = wide - turns * 0x1.921fb54p1 - turns * 0x1.10b4611a62633p-29, square = r * r;
  f64x$N p = (square * -2.57406594e-8f + 2.76392075e-6f) * square - 0.00019843287f;
  p = r * (((p * square + 0.00833335146f) * square - 0.166666672f) * square + 1);
  return CONVERT((f64x$N)((i64x$N)p ^ (i64x$N)rounded << 63), $V);
}

//> sin:0 cos:0.5 | vector f32
static $V $F_$V($V x) {
  $V y = shifted_sin_$V(x, $X);
  EACH_LANE(bits_$M(gt_$V(abs_$V(x), splat_$V(0x1p22f)))) y[lane] = __builtin_$Ff(x[lane]);
  return y;
}

// |x|^y by the series of atanh and exp, in doubles, so that a result that a float can hold is exact.
//> unsigned_pow | vector f32
INLINE $V unsigned_pow_$V($V size, $V y) {
  $V exponent;
  f64x$N m = CONVERT(mantissa_$V(size, &exponent), f64x$N), t = (m - 1) / (m + 1), square = t * t;
  f64x$N series = ((square * (1. / 13) + 1. / 11) * square + 1. / 9) * square + 1. / 7;
  series = ((series * square + 1. / 5) * square + 1. / 3) * square + 1;
  f64x$N power = CONVERT(y, f64x$N) * (CONVERT(exponent, f64x$N) + series * t * 2.8853900817779268);
  $V rough = CONVERT(power, $V), n = rough + 0x1.8p23f - 0x1.8p23f;
  f64x$N r = (power - CONVERT(n, f64x$N)) * 0.69314718055994531;
  f64x$N p = (((r * (1. / 40320) + 1. / 5040) * r + 1. / 720) * r + 1. / 120) * r + 1. / 24;
  p = (((p * r + 1. / 6) * r + 1. / 2) * r + 1) * r + 1;
  $V result = scale_where_$V(not_below_$V(rough, splat_$V(-151)), CONVERT(p, $V), n);
  return select_$V(gt_$V(rough, splat_$V(129)), splat_$V(INF), result);
}

//> pow | vector f32
static $V pow_$V($V x, $V y) {
  $V zero = {0}, one = splat_$V(1), size = abs_$V(x);
  $M whole = eq_$V(trunc_$V(y), y), odd = whole & ne_$V(trunc_$V(y * 0.5f), y * 0.5f);
  $V result = select_$V(eq_$V(y, zero) | eq_$V(size, one), one, unsigned_pow_$V(size, y));
  $M complex = lt_$V(x, zero) & gt_$V(x, splat_$V(-INF)) & ~whole;
  return select_$V(complex, splat_$V(NAN), with_sign_$V(result, select_$V(odd, x, zero)));
}
