// Reads launches from stdin, and answers each with its buffers.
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

struct Launch {
  std::string name, scalars;
  long long blocks, threads, workspace_bytes, is_backwards;
};

int main() {
  for (;;) {
    const Launch launch{blob(), blob(), number(), number(), number(), number()};
    std::vector<char *> allocated, values;
    std::vector<size_t> lengths;
    for (long long buffers = number(); buffers > 0; buffers--) {
      const long long shift = number();
      const std::string contents = blob();
      allocated.push_back((char *)malloc(shift + contents.size()));
      values.push_back((char *)memcpy(allocated.back() + shift, contents.data(), contents.size()));
      lengths.push_back(contents.size());
    }
    values.resize(lengths.size() + launch.scalars.size() / 8);
    memcpy(values.data() + lengths.size(), launch.scalars.data(), launch.scalars.size());
    allocated.push_back((char *)memset(malloc(launch.workspace_bytes), 0xff, launch.workspace_bytes));
    values.push_back(allocated.back());
    std::vector<void *> arguments;
    for (char *&value : values) arguments.push_back(&value);

    fprintf(stderr, "started %s\n", launch.name.c_str());
    const Entry *entry = (const Entry *)dlsym(RTLD_DEFAULT, ("entry_" + launch.name).c_str());
    if (launch.blocks > 0 && strlen(entry->signature) != values.size()) abort();
    putchar(launch.blocks > 0 && !run_kernel(*entry, launch.blocks, launch.threads, arguments.data(), launch.is_backwards));
    for (size_t buffer = 0; buffer < lengths.size(); buffer++) fwrite(values[buffer], 1, lengths[buffer], stdout);
    for (char *block : allocated) free(block);
  }
}
