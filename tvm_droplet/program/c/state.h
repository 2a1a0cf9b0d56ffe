/* What state.c and step.c share. `runtime/carried.py` says what the tables mean. */
#pragma once
#include "interface.h"

#pragma GCC visibility push(hidden)
enum { NOTHING = -1 };
enum { GROWS, KEPT, REPLACED };

/* Its tensors count through the inputs and then the outputs. */
typedef struct {
  int kind, input, output, axis;
} Link;
extern const Link links[LINKS];
extern const int along[TENSORS], item_bytes[TENSORS];
extern const char is_position[INPUTS];
extern const char is_lasting[SIZES]; /* whether a dimension must stay as the first call had it */

/* A cache that grows has one copy. Any other tensor has one for the state as it is, and two that
 * the chunks of a step write by turns, so that a step which fails changes nothing. */
enum { COPIES = 3 };
typedef struct {
  char *copies[COPIES];
  size_t bytes; /* of each */
  int now;
} Held;

struct PUBLIC(state) {
  int64_t length, sizes[SIZES];
  int is_used; /* then it has its sizes, and holds every tensor */
  Held held[LINKS];
  Runs mask;
};

/* A tensor as runs of rows, one for each position along an axis. */
typedef struct {
  int64_t runs, bytes;
} Rows;
Rows rows_of(int tensor, int axis, const int64_t *sizes);

char *memory_of(Held *held, int copy);
int fit(PUBLIC(state) *state, const int64_t *sizes); /* for a call of these sizes */
#pragma GCC visibility pop
