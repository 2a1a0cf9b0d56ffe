/* A state's memory, and all that is done to it but a step. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "state.h"

/* Zeros, which take memory only once they are written. So a cache never has to move. */
char *memory_of(Held *held, int copy) {
  if (held->copies[copy]) return held->copies[copy];
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *memory = mmap(NULL, held->bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) return fail(FAILED, "cannot allocate %zu bytes", held->bytes), NULL;
  madvise(memory, held->bytes + 1, MADV_NOHUGEPAGE); /* or each head would take 2 MB at once */
  return held->copies[copy] = memory;
}

static void release(Held *held) {
  for (int copy = 0; copy < COPIES; copy++) {
    if (held->copies[copy]) munmap(held->copies[copy], held->bytes + 1);
    held->copies[copy] = NULL;
  }
}

Rows rows_of(int tensor, int axis, const int64_t *sizes) {
  int64_t shape[tensors[tensor].rank];
  measure(tensor, sizes, shape);
  Rows rows = {1, item_bytes[tensor]};
  for (int i = 0; i < tensors[tensor].rank; i++)
    if (i != axis) *(i < axis ? &rows.runs : &rows.bytes) *= shape[i];
  return rows;
}

int fit(PUBLIC(state) *state, const int64_t *sizes) {
#if DIMENSIONS
  for (int i = 0; i < DIMENSIONS && state->is_used; i++)
    if (is_lasting[i] && sizes[i] != state->sizes[i])
      return fail(BAD_INPUT, "dimension '%s' is %ld, but %ld in the state; reset it to change that",
                  ranges[i].name, sizes[i], state->sizes[i]);
#endif
  for (int i = 0; i < LINKS && !state->is_used; i++) {
    size_t bytes = measure(links[i].input, sizes, NULL);
    if (links[i].kind == GROWS) {
      Rows rows = rows_of(links[i].input, links[i].axis, sizes);
      bytes = rows.runs * CONTEXT * rows.bytes;
    }
    if (bytes != state->held[i].bytes) release(&state->held[i]);
    state->held[i].bytes = bytes;
  }
  return 0;
}

PUBLIC(state) *PUBLIC(new_state)(void) {
  PUBLIC(state) *state = calloc(1, sizeof *state);
  if (!state) return fail(FAILED, "cannot allocate a state"), NULL;
  PUBLIC(reset_state)(state);
  return state;
}

void PUBLIC(reset_state)(PUBLIC(state) *state) {
  if (!state) return;
  free(state->mask.start);
  state->mask = (Runs){0}, state->length = state->is_used = 0;
  for (int i = 0; i < LINKS; i++) state->held[i].now = NOTHING;
}

int64_t PUBLIC(state_length)(const PUBLIC(state) *state) { return state ? state->length : -1; }

int PUBLIC(truncate_state)(PUBLIC(state) *state, int64_t length) {
  if (!state) return fail(BAD_INPUT, "an argument is null");
  for (int i = 0; i < LINKS; i++)
    if (links[i].kind == REPLACED)
      return fail(BAD_INPUT, "the state cannot be cut back, for each call replaces '%s'; copy it "
                  "beforehand, or reset it", tensors[links[i].input].name);
  if (length < 0 || length > state->length)
    return fail(BAD_INPUT, "a state of %ld positions cannot be cut back to %ld", state->length, length);
  state->length = length;
  return 0;
}

static int copy_into(PUBLIC(state) *twin, const PUBLIC(state) *state) {
  twin->length = state->length, twin->is_used = state->is_used;
  memcpy(twin->sizes, state->sizes, sizeof state->sizes);
  for (int i = 0; i < LINKS && state->is_used; i++) {
    const Held *held = &state->held[i];
    twin->held[i] = (Held){.bytes = held->bytes, .now = held->now};
    char *to = memory_of(&twin->held[i], held->now), *from = held->copies[held->now];
    if (!to) return FAILED;
    if (links[i].kind != GROWS) {
      memcpy(to, from, held->bytes);
      continue;
    }
    Rows rows = rows_of(links[i].input, links[i].axis, state->sizes);
    int64_t pitch = CONTEXT * rows.bytes;
    move((Runs){to, pitch}, (Runs){from, pitch}, rows.runs, state->length * rows.bytes);
  }
  if (MASK == NOTHING || !state->mask.start) return 0;
  size_t bytes = rows_of(MASK, 1, state->sizes).runs * state->mask.pitch;
  if (!(twin->mask = (Runs){allocate(bytes), state->mask.pitch}).start) return FAILED;
  memcpy(twin->mask.start, state->mask.start, bytes);
  return 0;
}

PUBLIC(state) *PUBLIC(copy_state)(const PUBLIC(state) *state) {
  if (!state) return fail(BAD_INPUT, "an argument is null"), NULL;
  PUBLIC(state) *twin = PUBLIC(new_state)();
  if (!twin || !copy_into(twin, state)) return twin;
  PUBLIC(destroy_state)(twin);
  return NULL;
}

void PUBLIC(destroy_state)(PUBLIC(state) *state) {
  PUBLIC(reset_state)(state);
  for (int i = 0; i < LINKS && state; i++) release(&state->held[i]);
  free(state);
}
