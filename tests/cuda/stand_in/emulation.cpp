// Runs a block's threads as coroutines, and aborts on any use of barriers or shuffles that CUDA leaves undefined.
#include "emulation.h"

#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

Dimension threadIdx, blockIdx, gridDim;

namespace {

constexpr int MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 256 << 10;
enum State { READY, AT_BARRIER, IN_WARP, DONE };

struct Thread {
  void *resume[5];
  State state;
  unsigned members;
  int distance;
  unsigned long long given, taken;
  char *stack;
};

Thread all[MOST_THREADS];
void *scheduler[5];
const Entry *running;
void **running_arguments;
int block_size, at_barrier, turn;
bool is_backwards, has_failed;

[[noreturn]] void undefined(const char *what) {
  fprintf(stderr, "emulated block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, what);
  abort();
}

[[gnu::noinline]] void jump(void **to) { __builtin_longjmp(to, 1); }

// Unlike swapcontext, this makes no system call.
[[gnu::noinline]] void pass(void **from, void **to) {
  if (!__builtin_setjmp(from)) jump(to);
}

int in_order(int position) { return is_backwards ? block_size - 1 - position : position; }

void release(int thread) {
  all[thread].state = READY;
  if (in_order(thread) < turn) turn = in_order(thread);
}

void live() {
  Thread &self = all[threadIdx.x];
  for (;;) {
    pass(self.resume, scheduler);
    running->call(running_arguments);
    self.state = DONE;
  }
}

// Leaves it waiting for a kernel.
[[gnu::noinline]] void start(int thread) {
  static ucontext_t context;
  if (!all[thread].stack) all[thread].stack = (char *)malloc(STACK_BYTES);
  getcontext(&context);
  context.uc_stack = {all[thread].stack, 0, STACK_BYTES};
  makecontext(&context, live, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

}  // namespace

void __syncthreads() {
  Thread &self = all[threadIdx.x];
  self.state = AT_BARRIER;
  if (++at_barrier == block_size) {
    at_barrier = 0;
    for (int thread = 0; thread < block_size; thread++) release(thread);
  }
  pass(self.resume, scheduler);
}

unsigned long long exchange_in_warp(unsigned members, unsigned long long value, int distance) {
  const int lane = threadIdx.x % WARP, first = threadIdx.x - lane;
  Thread &self = all[threadIdx.x];
  if (!(members >> lane & 1)) undefined("a thread is not in its own mask");
  if (distance >= WARP || !(members >> (lane ^ distance) & 1)) undefined("a shuffle reads outside its mask");
  self.state = IN_WARP, self.members = members, self.distance = distance, self.given = value;
  bool is_last = true;
  for (int other = 0; other < WARP && is_last; other++) {
    const Thread &peer = all[first + other];
    if (members >> other & 1) is_last = first + other < block_size && peer.state == IN_WARP && peer.members == members;
  }
  for (int other = 0; other < WARP && is_last; other++) {
    if (!(members >> other & 1)) continue;
    if (all[first + other].distance != distance) undefined("the threads of a mask are at different shuffles");
    all[first + other].taken = all[first + (other ^ distance)].given;
    release(first + other);
  }
  pass(self.resume, scheduler);
  return self.taken;
}

void __syncwarp(unsigned members) { exchange_in_warp(members, 0, 0); }

void __assertfail(const char *, const char *, unsigned, const char *, int) {
  has_failed = true;
  jump(scheduler);
  abort();
}

bool run_kernel(const Entry &entry, unsigned blocks, unsigned threads, void **arguments, bool backwards) {
  static int started = 0;
  if (blocks == 0 || threads == 0 || threads > MOST_THREADS) undefined("no GPU takes this launch");
  for (; started < (int)threads; started++) start(started);
  running = &entry, running_arguments = arguments, block_size = threads, is_backwards = backwards;
  gridDim.x = blocks, has_failed = false, at_barrier = 0;
  for (unsigned block = 0; block < blocks; block++) {
    blockIdx.x = backwards ? blocks - 1 - block : block;
    for (unsigned thread = 0; thread < threads; thread++) all[thread].state = READY;
    for (turn = 0; turn < block_size && !has_failed;) {
      threadIdx.x = in_order(turn++);
      if (all[threadIdx.x].state == READY) pass(scheduler, all[threadIdx.x].resume);
    }
    if (has_failed) {
      // The others are abandoned in the middle of their frames.
      for (unsigned thread = 0; thread < threads; thread++) {
        free(all[thread].stack);
        all[thread].stack = nullptr;
        start(thread);
      }
      return false;
    }
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
      if (all[threadIdx.x].state != DONE) undefined("it waits for a thread that never comes");
    }
  }
  return true;
}
