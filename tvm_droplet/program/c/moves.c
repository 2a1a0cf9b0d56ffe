/* Copies between tensors that differ in the length of one axis, as a cache and a part of it do. */
#include <string.h>

#include "runtime.h"

enum { WORTH_THREADS = 1 << 18 }; /* bytes */

typedef struct {
  Runs to, from;
  int64_t runs, bytes;
} Move;

static int move_share(int number, Group *group, void *closure) {
  const Move *m = closure;
  int64_t first = m->bytes * number / group->tasks, end = m->bytes * (number + 1) / group->tasks;
  for (int64_t run = 0; run < m->runs && end > first; run++)
    memcpy(m->to.start + run * m->to.pitch + first, m->from.start + run * m->from.pitch + first,
           end - first);
  return 0;
}

void move(Runs to, Runs from, int64_t runs, int64_t bytes) {
  if (to.start == from.start && to.pitch == from.pitch) return;
  run_in_parallel(move_share, &(Move){to, from, runs, bytes}, runs * bytes < WORTH_THREADS);
}

void move_to_starts(Runs to, Runs from, int64_t runs, int64_t row_bytes, const int64_t *starts,
                    int64_t runs_of_each, int64_t latest) {
  for (int64_t run = 0; run < runs; run++) {
    int64_t start = starts[run / runs_of_each];
    char *place = to.start + run * to.pitch + start * row_bytes;
    memcpy(place, from.start + run * from.pitch, from.pitch);
    memset(place + from.pitch, 0, (latest - start) * row_bytes);
  }
}
