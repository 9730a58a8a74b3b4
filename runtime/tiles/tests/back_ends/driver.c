// Runs kernels from a shared library on the cases in standard input, and writes their buffers back.
// Each case runs twice, its buffers first ending and then starting at a page that may not be touched.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef int32_t Kernel(void *const *, const int64_t *, const double *, int64_t, int64_t, void *);
typedef struct { int64_t size; char *data; } Blob;
enum { PAGE = 65536, MOST_BUFFERS = 256 };

static int64_t read_int(void) {
  int64_t value;
  if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
  return value;
}

static Blob read_blob(void) {
  Blob blob = {read_int()};
  blob.data = calloc(blob.size + 1, 1);
  if (fread(blob.data, 1, blob.size, stdin) != blob.size) exit(2);
  return blob;
}

static char *fenced(int64_t size, int at_start) {
  int64_t padded = (size + PAGE - 1) / PAGE * PAGE;
  char *first = (char *)mmap(0, padded + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + PAGE;
  if (padded && mprotect(first, padded, PROT_READ | PROT_WRITE)) exit(3);
  return at_start ? first : first + padded - size;
}

int main(int argc, char **argv) {
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  for (;;) {
    Blob name = read_blob(), ints = read_blob(), reals = read_blob(), given[MOST_BUFFERS];
    int64_t points = read_int(), scratch_bytes = read_int(), count = read_int();
    for (int i = 0; i < count; i++) given[i] = read_blob();
    fprintf(stderr, "%s\n", name.data);
    Kernel *kernel = dlsym(library, name.data);
    for (int at_start = 0; at_start < 2; at_start++) {
      void *buffers[MOST_BUFFERS], *scratch = fenced(scratch_bytes, at_start);
      for (int i = 0; i < count; i++) buffers[i] = memcpy(fenced(given[i].size, at_start), given[i].data, given[i].size);
      int64_t cut = at_start ? points * 2 / 3 : 0;
      int failed = kernel(buffers, (int64_t *)ints.data, (double *)reals.data, 0, cut, scratch) ||
                   kernel(buffers, (int64_t *)ints.data, (double *)reals.data, cut, points, scratch);
      putchar(failed);
      for (int i = 0; i < count; i++) fwrite(buffers[i], 1, given[i].size, stdout);
    }
  }
}
