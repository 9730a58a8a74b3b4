typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef int i32;
typedef unsigned u32;
typedef __INT64_TYPE__ i64;
typedef __UINT64_TYPE__ u64;
typedef float f32;
typedef double f64;
#define INLINE static inline __attribute__((always_inline))
#define SHARED static __attribute__((const, noinline))
#define LIKELY(condition) __builtin_expect(condition, 1)
#define CONVERT __builtin_convertvector
#define EACH_LANE(bits) for (u32 left = bits, lane; left && (lane = __builtin_ctz(left), 1); left &= left - 1)
#define INF __builtin_inff()
#define NAN __builtin_nanf("")
#ifdef __clang__
#define SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
// Clang takes memory whenever it is offered.
#define SOURCE "v"
#else
#define SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, (Indices){__VA_ARGS__})
#define SOURCE "vm"
#endif
