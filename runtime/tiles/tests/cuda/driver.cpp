// Reads launches from stdin, and answers each twice: with the threads in order, and backwards.
// Each buffer is a block of the heap with nothing to spare, so AddressSanitizer sees any access outside it.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <string>
#include <vector>

#include "emulation.h"

// Coroutines keep their frames on their own stacks.
extern "C" const char *__asan_default_options() { return "detect_stack_use_after_return=0:detect_leaks=0"; }

static long long number() {
  long long value;
  if (fread(&value, 8, 1, stdin) != 1) exit(0);
  return value;
}

static std::string blob() {
  std::string bytes(number(), 0);
  if (fread(bytes.data(), 1, bytes.size(), stdin) != bytes.size()) abort();
  return bytes;
}

int main() {
  for (;;) {
    const std::string name = blob(), scalars = blob();
    const long long blocks = number(), threads = number(), workspace_bytes = number(), count = number();
    std::vector<std::string> contents;
    std::vector<long long> element_bytes;
    for (int buffer = 0; buffer < count; buffer++) element_bytes.push_back(number()), contents.push_back(blob());
    fprintf(stderr, "%s\n", name.c_str());
    const Entry *entry = (const Entry *)dlsym(RTLD_DEFAULT, ("entry_" + name).c_str());
    if (strlen(entry->signature) != count + scalars.size() / 8 + 1) abort();

    for (const bool backwards : {false, true}) {
      std::vector<char *> allocated, values;
      for (int buffer = 0; buffer < count; buffer++) {
        // The second time, buffers are aligned only to their elements.
        const long long shift = backwards ? element_bytes[buffer] : 0;
        allocated.push_back((char *)malloc(shift + contents[buffer].size()));
        values.push_back(allocated.back() + shift);
        memcpy(values.back(), contents[buffer].data(), contents[buffer].size());
      }
      values.resize(count + scalars.size() / 8);
      memcpy(values.data() + count, scalars.data(), scalars.size());
      allocated.push_back((char *)memset(malloc(workspace_bytes), 0xff, workspace_bytes));
      values.push_back(allocated.back());
      std::vector<void *> arguments;
      for (char *&value : values) arguments.push_back(&value);

      putchar(blocks > 0 && !run_kernel(*entry, blocks, threads, arguments.data(), backwards));
      for (int buffer = 0; buffer < count; buffer++) fwrite(values[buffer], 1, contents[buffer].size(), stdout);
      for (char *block : allocated) free(block);
    }
  }
}
