// As much of the CUDA runtime as torch needs for its allocator, streams, events and graphs. It is preloaded, so that
// torch finds it before the real one.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <driver_types.h>

#include "machine.h"

Machine &machine() {
  static Machine *const only = new Machine;
  return *only;
}

std::vector<int> &contexts() {
  // torch still makes calls while threads and the process end.
  thread_local std::vector<int> *const stack = new std::vector<int>;
  return *stack;
}

int &capture_mode() {
  thread_local int mode = cudaStreamCaptureModeGlobal;
  return mode;
}

int device_of(const void *address) {
  LOCKED;
  auto after = machine().allocations.upper_bound((char *)address);
  if (after == machine().allocations.begin()) return -1;
  const auto &[start, allocation] = *--after;
  return (char *)address < start + allocation.bytes ? allocation.device : -1;
}

void note(const std::string &event) {
  LOCKED;
  char thread[16];
  pthread_getname_np(pthread_self(), thread, sizeof thread);
  machine().log += event + " thread=" + thread + "\n";
}

void queue(Stream *stream, std::function<void()> work) {
  if (stream && stream->capture) stream->capture->nodes.push_back(work);
  else work();
}

static int current_device() {
  if (contexts().empty()) contexts().push_back(0);
  return contexts().back();
}

static int wait_for(Stream *stream) {
  note("synchronise");
  if (stream && stream->capture) return cudaErrorStreamCaptureUnsupported;
  return machine().has_asserted ? cudaErrorAssert : cudaSuccess;
}

extern "C" {

// For the tests.

const char *stand_in_take_log() {
  LOCKED;
  static std::string taken;
  taken = std::move(machine().log);
  machine().log.clear();
  return taken.c_str();
}

void stand_in_note(const char *event) { note(event); }

void stand_in_queue(Stream *stream, void (*work)()) { queue(stream, work); }

// Devices

int cudaGetDeviceCount(int *count) { return machine().is_initialised = true, *count = DEVICES, 0; }
int cudaGetDevice(int *device) { return *device = contexts().empty() ? 0 : contexts().back(), 0; }
int cudaSetDevice(int device) { return current_device(), contexts().back() = device, 0; }
int cudaDriverGetVersion(int *version) { return *version = 13020, 0; }
int cudaGetLastError() { return 0; }
int cudaPeekAtLastError() { return 0; }
int cudaDeviceSynchronize() { return wait_for(nullptr); }
int cudaDeviceCanAccessPeer(int *can, int, int) { return *can = 0, 0; }

int cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
  *properties = {};
  strcpy(properties->name, "stand-in");
  properties->major = ARCHITECTURES[device] / 10, properties->minor = ARCHITECTURES[device] % 10;
  properties->totalGlobalMem = 1ull << 34, properties->multiProcessorCount = 2, properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024, properties->maxThreadsPerMultiProcessor = 2048;
  return 0;
}

// Memory

int cudaMalloc(void **address, size_t bytes) {
  LOCKED;
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (!IS_HOLLOW) memset(*address, 0xff, bytes);
  machine().allocations[(char *)*address] = {bytes, current_device()};
  return 0;
}

int cudaFree(void *address) {
  LOCKED;
  if (address) munmap(address, machine().allocations[(char *)address].bytes);
  return machine().allocations.erase((char *)address), 0;
}

int cudaMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = 1ull << 34, 0; }

int cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
  *attributes = {};
  attributes->device = device_of(address);
  attributes->type = attributes->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
  return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int, Stream *stream) {
  if (IS_HOLLOW && bytes > 1 << 16) return 0;
  return queue(stream, [=] { memmove(to, from, bytes); }), 0;
}

int cudaHostAlloc(void **address, size_t bytes, unsigned) { return *address = malloc(bytes), 0; }
int cudaFreeHost(void *address) { return free(address), 0; }

// Streams and events

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, 0; }
int cudaStreamCreateWithPriority(Stream **stream, unsigned, int) { return *stream = new Stream{current_device()}, 0; }
int cudaStreamQuery(Stream *) { return 0; }
int cudaStreamSynchronize(Stream *stream) { return wait_for(stream); }
int cudaEventCreateWithFlags(void **event, unsigned) { return *event = new char, 0; }
int cudaEventDestroy(char *event) { return delete event, 0; }
int cudaEventQuery(void *) { return 0; }
int cudaEventSynchronize(void *) { return wait_for(nullptr); }
int cudaEventRecord(void *, Stream *stream) { return note("record stream=" + std::to_string((size_t)stream)), 0; }
int cudaEventRecordWithFlags(void *event, Stream *stream, unsigned) { return cudaEventRecord(event, stream); }
int cudaStreamWaitEvent(Stream *stream, void *, unsigned) { return note("wait stream=" + std::to_string((size_t)stream)), 0; }

// Graphs

int cudaThreadExchangeStreamCaptureMode(int *mode) { return std::swap(*mode, capture_mode()), 0; }
int cudaStreamIsCapturing(Stream *stream, int *status) { return *status = stream && stream->capture, 0; }

int cudaStreamGetCaptureInfo(Stream *stream, int *status, unsigned long long *id, Graph **graph, void *, void *, size_t *) {
  cudaStreamIsCapturing(stream, status);
  if (*status && id) *id = stream->capture->id;
  if (*status && graph) *graph = stream->capture;
  return 0;
}

int cudaStreamBeginCapture(Stream *stream, int) {
  static unsigned long long captures = 0;
  if (!stream || stream->capture) return cudaErrorStreamCaptureUnsupported;
  note("capture stream=" + std::to_string((size_t)stream));
  return stream->capture = new Graph{++captures}, 0;
}

int cudaStreamEndCapture(Stream *stream, Graph **graph) { return *graph = stream->capture, stream->capture = nullptr, 0; }
int cudaGraphGetNodes(Graph *graph, void *, size_t *count) { return *count = graph->nodes.size(), 0; }
int cudaGraphInstantiateWithFlags(Graph **made, Graph *graph, unsigned long long) { return *made = new Graph(*graph), 0; }
int cudaGraphInstantiate(Graph **made, Graph *graph, unsigned long long) { return *made = new Graph(*graph), 0; }
int cudaGraphDestroy(Graph *graph) { return delete graph, 0; }
int cudaGraphExecDestroy(Graph *graph) { return delete graph, 0; }

int cudaGraphLaunch(Graph *graph, Stream *stream) {
  note("replay stream=" + std::to_string((size_t)stream));
  for (const auto &node : graph->nodes) queue(stream, node);
  return 0;
}

}  // extern "C"
