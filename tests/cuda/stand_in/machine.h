// The state of a made-up machine with two GPUs, whose memory is the host's, and which runs all work at once.
#pragma once

#include <stdlib.h>

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

constexpr int DEVICES = 2;
// `STAND_IN_FUTURE` makes the second newer than any NVRTC.
inline const int ARCHITECTURES[DEVICES] = {80, getenv("STAND_IN_FUTURE") ? 250 : 90};
// See hollow.py.
inline const bool IS_HOLLOW = getenv("STAND_IN_HOLLOW");

struct Graph {
  unsigned long long id;
  std::vector<std::function<void()>> nodes;
};

struct Stream {
  int device;
  Graph *capture = nullptr;
};

struct Allocation {
  size_t bytes;
  int device;
};

struct Machine {
  std::recursive_mutex lock;
  bool is_initialised = false;
  // Once an assert has failed on a GPU, every later call reports it.
  bool has_asserted = false;
  std::map<char *, Allocation> allocations;
  // A line for each call of note.
  std::string log;
};

Machine &machine();
#define LOCKED std::lock_guard<std::recursive_mutex> locked(machine().lock)

// This thread's stack of contexts. Each is the primary context of a device.
std::vector<int> &contexts();
int &capture_mode();
// -1 for the host's memory.
int device_of(const void *address);
void note(const std::string &event);
// Runs the work, or adds it to the stream's graph.
void queue(Stream *stream, std::function<void()> work);
