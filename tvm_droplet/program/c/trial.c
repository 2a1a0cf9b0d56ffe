/* For timing one kernel on a library's threads. No library has this file. */
#include <string.h>

#include "runtime.h"

typedef struct {
  char *destination;
  const char *source;
  size_t bytes;
} Copy;

static int copy_share(int number, Group *group, void *closure) {
  Copy *copy = closure;
  size_t start = copy->bytes * number / group->tasks;
  size_t end = copy->bytes * (number + 1) / group->tasks;
  memcpy(copy->destination + start, copy->source + start, end - start);
  return 0;
}

/* Leave a tensor as a producer would: each part in the cache of the core that wrote it. */
void produce(char *destination, const char *source, size_t bytes) {
  run_in_parallel(copy_share, &(Copy){destination, source, bytes}, 0);
}
