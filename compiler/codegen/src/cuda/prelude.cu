// What every kernel may use. It includes no headers, since NVRTC has none.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define INLINE static __device__ __forceinline__
// A parameter that is not copied for each thread, though it is indexed.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

namespace stoker {

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T> constexpr bool is_real = same<T, f32> || same<T, f64>;

// Eager's own way to fail on a GPU: the next synchronisation raises.
static __device__ __noinline__ void report_failure() {
  __assertfail("an index or value is out of range", "a kernel fused by stoker", 0, "", 1);
}

INLINE void require(bool holds) {
  if (!holds) {
    report_failure();
    __builtin_unreachable();
  }
}

// Casts

INLINE f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }

INLINE bf16 to_bf16(f32 x) {
  bf16 y;
#if __CUDA_ARCH__ >= 800
  // The instruction for one value goes through a slower unit than that for a pair.
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(x));
  y.bits = pair;
#else
  const u32 bits = __float_as_uint(x);
  y.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return y;
}

#ifdef __CUDA_ARCH__
INLINE f32 widen(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits)); return y; }
INLINE f16 to_f16(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x)); return y; }
#else
INLINE f32 widen(f16 x) { return __builtin_bit_cast(_Float16, x); }
INLINE f16 to_f16(f32 x) { return __builtin_bit_cast(f16, (_Float16)x); }
#endif

template <class T, class S> INLINE T cast(S x) {
  if constexpr (same<T, S>) return x;
  else if constexpr (is_half<S>) return cast<T>(widen(x));
  else if constexpr (same<T, f16>) return to_f16((f32)x);
  else if constexpr (same<T, bf16>) return to_bf16((f32)x);
  else if constexpr (is_real<S> && same<T, u8>) return (T)(i64)x;
  else if constexpr (is_real<S> && (same<T, i8> || same<T, i16>)) return (T)(i32)x;
  else return (T)x;
}

// Arithmetic. Integers are computed unsigned, so that they wrap.

template <class T> INLINE auto wrapping(T x) {
  if constexpr (is_real<T>) return x;
  else if constexpr (sizeof(T) == 8) return (u64)x;
  else return (u32)x;
}

template <class T> INLINE T op_add(T a, T b) { return (T)(wrapping(a) + wrapping(b)); }
template <class T> INLINE T op_sub(T a, T b) { return (T)(wrapping(a) - wrapping(b)); }
template <class T> INLINE T op_mul(T a, T b) { return (T)(wrapping(a) * wrapping(b)); }
template <class T> INLINE T op_min(T a, T b) { return b < a || b != b ? b : a; }
template <class T> INLINE T op_max(T a, T b) { return b > a || b != b ? b : a; }
template <class T> INLINE T op_and(T a, T b) { return a & b; }
template <class T> INLINE T op_or(T a, T b) { return a | b; }
template <class T> INLINE T op_xor(T a, T b) { return a ^ b; }
template <class T> INLINE T op_neg(T x) { return (T)-wrapping(x); }
template <class T> INLINE T op_abs(T x) { return (i64)x < 0 ? op_neg(x) : x; }
template <class T> INLINE T op_not(T x) { return (T)~x; }
template <class T> INLINE T op_div(T a, T b) { return b == 0 ? (T)0 : (i64)b == -1 ? op_neg(a) : (T)(a / b); }
template <class T> INLINE T op_rem(T a, T b) { return b == 0 || (i64)b == -1 ? (T)0 : (T)(a % b); }
template <class T> INLINE bool op_isnan(T x) { return x != x; }
INLINE bool op_not(bool x) { return !x; }
INLINE f32 op_div(f32 a, f32 b) { return a / b; }
INLINE f64 op_div(f64 a, f64 b) { return a / b; }
INLINE f16 op_add(f16 a, f16 b) { return to_f16(widen(a) + widen(b)); }
INLINE bf16 op_add(bf16 a, bf16 b) { return to_bf16(widen(a) + widen(b)); }

// CUDA's own functions, which eager calls too.
#define UNARY(name, function) \
  INLINE f32 op_##name(f32 x) { return function##f(x); } \
  INLINE f64 op_##name(f64 x) { return function(x); }
#define BINARY(name, function) \
  INLINE f32 op_##name(f32 a, f32 b) { return function##f(a, b); } \
  INLINE f64 op_##name(f64 a, f64 b) { return function(a, b); }
UNARY(abs, fabs) UNARY(sqrt, sqrt) UNARY(rsqrt, rsqrt) UNARY(exp, exp) UNARY(expm1, expm1) UNARY(log, log)
UNARY(log1p, log1p) UNARY(tanh, tanh) UNARY(erf, erf) UNARY(sin, sin) UNARY(cos, cos) UNARY(floor, floor)
UNARY(ceil, ceil) UNARY(trunc, trunc) UNARY(round, rint) BINARY(pow, pow) BINARY(rem, fmod)

// Neighbouring lanes differ only in the word that they choose, so the compiler runs the rounds once for four.
INLINE i64 op_philox(i64 key, i64 place) {
  const u64 call = (u64)place & ~0ull >> 2, word = (u64)place >> 62;
  u32 a = call >> 22, b = call >> 54, c = call & 0x3fffff, d = 0, low = key, high = key >> 32;
#pragma unroll
  for (i32 round = 0; round < 10; round++, low += 0x9e3779b9u, high += 0xbb67ae85u) {
    const u64 left = (u64)a * 0xd2511f53u, right = (u64)c * 0xcd9e8d57u;
    a = (u32)(right >> 32) ^ b ^ low, b = right, c = (u32)(left >> 32) ^ d ^ high, d = left;
  }
  return word & 2 ? (word & 1 ? d : c) : (word & 1 ? b : a);
}

// Indices round down, as Python does.
INLINE i64 floor_div(i64 a, i64 b) { return op_div(a, b) - (op_rem(a, b) != 0 && (a ^ b) < 0); }
INLINE i64 modulo(i64 a, i64 b) { const i64 rest = op_rem(a, b); return rest != 0 && (rest ^ b) < 0 ? rest + b : rest; }

// Memory. A bool lies in a byte, which may hold any value.

// Neighbours that move in as few accesses as can be. Their address must be aligned as the packet is.
template <class T, i32 LANES> struct alignas(LANES * sizeof(T) < 16 ? LANES * sizeof(T) : 16) Packet {
  T lanes[LANES];

  __device__ __forceinline__ void load(const T *at) { *this = *(const Packet *)at; }
  __device__ __forceinline__ void store(T *at) const { *(Packet *)at = *this; }

  // Left to itself, the compiler splits some of these stores.
  __device__ __forceinline__ void store_in_buffer(T *at) const {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(Packet) >= 16) {
#pragma unroll
      for (i32 byte = 0; byte < sizeof(Packet); byte += 16) {
        u32 words[4];
        memcpy(words, (const u8 *)lanes + byte, 16);
        asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global((u8 *)at + byte)),
                     "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
      }
      return;
    }
#endif
    store(at);
  }
};

// The arguments of many launches. The first word counts the entries, each of which starts with its first block.
struct List {
  u64 words[512];

  template <i32 WORDS_EACH> __device__ __forceinline__ i32 entry_of_block() const {
    i32 low = 0, high = (i32)words[0];
    while (high - low > 1) {
      const i32 middle = (low + high) / 2;
      if ((u32)words[1 + middle * WORDS_EACH] <= blockIdx.x) low = middle;
      else high = middle;
    }
    return 1 + low * WORDS_EACH;
  }
};

template <class T> INLINE T argument(u64 word) {
  if constexpr (same<T, f64>) return __longlong_as_double(word);
  else if constexpr (same<T, i64>) return word;
  else return (T)__cvta_global_to_generic(word);
}

template <class T> INLINE void add_atomically(T *at, T x) { atomicAdd(at, x); }
INLINE void add_atomically(i64 *at, i64 x) { atomicAdd((u64 *)at, (u64)x); }

// The threads that share one point of the grid: a part of a warp, or a whole block.
template <i32 SIZE> struct Team {
  INLINE u32 members() {
    if constexpr (SIZE >= 32) return ~0u;
    else return ((1u << SIZE) - 1) << (threadIdx.x & 31 & -SIZE);
  }

  INLINE void sync() {
    if constexpr (SIZE > 32) __syncthreads();
    else __syncwarp(members());
  }

  template <class T> INLINE T swap(T x, i32 distance) {
    if constexpr (sizeof(T) < 4) return (T)__shfl_xor_sync(members(), (i32)x, distance);
    else return __shfl_xor_sync(members(), x, distance);
  }

  // Each thread combines the same values in the same order, so all get the same bits.
  template <class T, T (*combine)(T, T)> INLINE T reduce(T x) {
#pragma unroll
    for (i32 distance = 1; distance < SIZE && distance < 32; distance *= 2) {
      const T other = swap(x, distance);
      const bool upper = threadIdx.x & distance;
      x = combine(upper ? other : x, upper ? x : other);
    }
    if constexpr (SIZE > 32) {
      __shared__ T of_warp[SIZE / 32];
      __syncthreads();
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
      __syncthreads();
      x = of_warp[0];
#pragma unroll
      for (i32 warp = 1; warp < SIZE / 32; warp++) x = combine(x, of_warp[warp]);
    }
    return x;
  }
};

}  // namespace stoker

using namespace stoker;
