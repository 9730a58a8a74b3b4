// As much of CUDA C as stoker's kernels use, for the host's C++ compiler. emulation.cpp runs the threads.
#pragma once

#include <math.h>

#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
// Blocks run one after another.
#define __shared__ static

struct Dimension { unsigned x; };
extern Dimension threadIdx, blockIdx, gridDim;

void __syncthreads();
void __syncwarp(unsigned members);
[[noreturn]] void __assertfail(const char *message, const char *file, unsigned line, const char *function, int);
unsigned long long exchange_in_warp(unsigned members, unsigned long long value, int distance);

template <class T> T __shfl_xor_sync(unsigned members, T value, int distance) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8, "CUDA shuffles nothing narrower");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = exchange_in_warp(members, bits, distance);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

// A thread gives way only at a barrier or a shuffle.
template <class T> void atomicAdd(T *at, T x) { *at += x; }
inline void atomicAdd(int *at, int x) { *at = (unsigned)*at + x; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline void *__cvta_global_to_generic(unsigned long long address) { return (void *)address; }
inline float emulated_rsqrtf(float x) { return 1 / sqrtf(x); }
inline double emulated_rsqrt(double x) { return 1 / sqrt(x); }
#define rsqrtf emulated_rsqrtf
#define rsqrt emulated_rsqrt

// A kernel that takes its arguments as cuLaunchKernel does.
struct Entry {
  void (*call)(void **arguments);
  // A letter for each parameter: `p` for a pointer, `i` for an integer, `f` for a float and `l` for a list.
  const char *signature;
};

constexpr unsigned LIST_BYTES = 4096;
template <class T> constexpr char letter = sizeof(T) == LIST_BYTES ? 'l' : 'p';
template <> inline constexpr char letter<long long> = 'i';
template <> inline constexpr char letter<double> = 'f';

template <auto kernel> struct Caller;
template <class... Parameters, void (*kernel)(Parameters...)> struct Caller<kernel> {
  static_assert(((sizeof(Parameters) == 8 || sizeof(Parameters) == LIST_BYTES) && ...), "a launch passes no other size");
  static constexpr char signature[] = {letter<Parameters>..., 0};

  // Braces evaluate their arguments in order.
  Caller(Parameters... arguments) { kernel(arguments...); }
  static void call(void **arguments) { Caller{*(Parameters *)*arguments++...}; }
};

#define EXPORT(kernel) extern "C" const Entry entry_##kernel = {Caller<kernel>::call, Caller<kernel>::signature};

// Returns false if an assert failed. Each thread runs until it must wait, so a missing barrier shows either when they
// take turns in order, or when they do so backwards.
bool run_kernel(const Entry &entry, unsigned blocks, unsigned threads, void **arguments, bool backwards);
