/* A call with a state. It goes in chunks, and changes the state only once all have succeeded. */
#include <stdlib.h>
#include <string.h>

#include "state.h"

typedef struct {
  PUBLIC(state) *state;
  char *given[TENSORS];
  int64_t sizes[SIZES]; /* of the whole step */
  int64_t start, count; /* of its positions */
  int last_only;
  int latest[LINKS];    /* the copy of each held tensor that the next chunk reads */
  Runs mask;            /* up to the step's end */
  char *parts[TENSORS]; /* the memory for what a chunk takes and gives */
} Step;

static void set_positions(int64_t *sizes, int64_t past, int64_t count) {
  if (PAST != NOTHING) sizes[PAST] = past;
  if (NEW != NOTHING) sizes[NEW] = count;
  if (SWITCH != NOTHING) sizes[SWITCH_SIZE] = past > 0;
}

static void measure_last_positions(Request *request) {
  if (NEW == NOTHING) return;
  request->sizes[SKIPPED] = request->sizes[NEW] - 1;
  for (int i = INPUTS; i < TENSORS; i++)
    if (along[i] != NOTHING) request->bytes[i] /= request->sizes[NEW];
}

/* From the state's length, or from caches that the caller gives. */
static int find_start(Step *step) {
  int growing = 0, given = 0;
  for (int i = 0; i < LINKS; i++)
    if (links[i].kind == GROWS) growing++, given += step->given[links[i].input] != NULL;
  if (given && (given < growing || step->state->length))
    return fail(BAD_INPUT, "a call with a state takes either none of the caches, or all of them "
                "while the state is empty");
  step->start = given ? step->sizes[PAST] : step->state->length;
  step->count = NEW == NOTHING ? COUNT : step->sizes[NEW];
  if (growing && step->start >= 0 && step->count > CONTEXT - step->start)
    return fail(BAD_INPUT, "the state is full: it has %ld of %d positions, and the call brings %ld",
                step->start, CONTEXT, step->count);
  if (SWITCH != NOTHING && step->given[SWITCH] && !*step->given[SWITCH] != !step->start)
    return fail(BAD_INPUT, "input '%s' must say whether the state has a past", tensors[SWITCH].name);
  set_positions(step->sizes, step->start, TAKES_CHUNKS ? size_min(step->count, CHUNK) : step->count);
  int status = check_sizes(step->sizes);
  set_positions(step->sizes, step->start, step->count);
  return status;
}

static int spare_copy(const Step *step, int link) {
  int copy = 0;
  while (copy == step->state->held[link].now || copy == step->latest[link]) copy++;
  return copy;
}

static int take_in(Step *step, int number) {
  const Link *link = &links[number];
  Held *held = &step->state->held[number];
  char *given = step->given[link->input], *memory;
  step->latest[number] = link->kind == GROWS ? 0 : held->now;
  if (link->kind == GROWS) {
    Rows rows = rows_of(link->input, link->axis, step->sizes);
    int64_t bytes = step->start * rows.bytes;
    if (!(memory = memory_of(held, 0))) return FAILED;
    if (given) move((Runs){memory, CONTEXT * rows.bytes}, (Runs){given, bytes}, rows.runs, bytes);
    return 0;
  }
  if (!given && held->now != NOTHING) return 0;
  int is_computed = link->output != NOTHING && SWITCH != NOTHING && !step->start;
  if (!given && link->kind == KEPT && !is_computed)
    return fail(BAD_INPUT, "the state does not hold the input '%s' yet, so the call must give it",
                tensors[link->input].name);
  if (!(memory = memory_of(held, step->latest[number] = spare_copy(step, number)))) return FAILED;
  if (given) memcpy(memory, given, held->bytes);
  else if (link->kind == REPLACED) memset(memory, 0, held->bytes);
  return 0;
}

/* Whole numbers of any width. Both architectures have the lowest byte first. */
static int is_zero(const char *item, int bytes) { return !memcmp(item, &(int64_t){0}, bytes); }

static int make_mask(Step *step) {
  Rows rows = rows_of(MASK, 1, step->sizes);
  int64_t end = step->start + step->count, pitch = end * rows.bytes;
  if (!(step->mask = (Runs){allocate(rows.runs * pitch), pitch}).start) return FAILED;
  Runs known = step->given[MASK] ? (Runs){step->given[MASK], pitch} : step->state->mask;
  int64_t length = step->given[MASK] ? end : step->state->length;
  if (length) move(step->mask, known, rows.runs, length * rows.bytes);
  for (int64_t run = 0; run < rows.runs; run++)
    for (int64_t at = size_min(length, step->start); at < end; at++) {
      char *item = step->mask.start + run * pitch + at * rows.bytes;
      if (at >= length) memcpy(item, &(int64_t){1}, rows.bytes);
      /* Some models take a sequence's length from its mask, and would then misplace a chunk. */
      if (step->count > CHUNK && is_zero(item, rows.bytes))
        return fail(BAD_INPUT, "a call with zeros in its part of the mask takes at most %d positions",
                    CHUNK);
    }
  return 0;
}

/* With a row for each sequence, they leave out what the mask hides. */
static void count_positions(const Step *step, int tensor, int64_t past, int64_t count, char *memory) {
  Rows rows = rows_of(tensor, tensors[tensor].rank - 1, step->sizes);
  int is_masked = MASK != NOTHING && tensors[tensor].rank == 2;
  for (int64_t run = 0; run < rows.runs; run++) {
    const char *mask = step->mask.start + run * step->mask.pitch;
    for (int64_t at = is_masked ? 0 : past, number = at; at < past + count; at++) {
      if (at >= past) memcpy(memory + (run * count + at - past) * rows.bytes, &number, rows.bytes);
      number += !is_masked || !is_zero(mask + at * item_bytes[MASK], item_bytes[MASK]);
    }
  }
}

static char *new_part(Step *step, Request *request, int tensor) {
  free(step->parts[tensor]);
  return request->given[tensor] = step->parts[tensor] = allocate(request->bytes[tensor]);
}

/* Between a caller's tensor and its part for the positions from `first` on. */
static void move_part(const Step *step, int tensor, int64_t first, int64_t count) {
  Rows rows = rows_of(tensor, along[tensor], step->sizes);
  Runs whole = {step->given[tensor] + first * rows.bytes, step->count * rows.bytes};
  Runs part = {step->parts[tensor], count * rows.bytes};
  move(tensor < INPUTS ? part : whole, tensor < INPUTS ? whole : part, rows.runs, part.pitch);
}

static int supply_inputs(Step *step, Request *request, int64_t done, int64_t count) {
  for (int i = 0; i < INPUTS; i++) {
    int is_cut = along[i] != NOTHING && count < step->count && step->given[i];
    int is_made = i == MASK || i == SWITCH || (is_position[i] && !step->given[i]);
    request->given[i] = step->given[i];
    if (!is_cut && !is_made) continue;
    if (!new_part(step, request, i)) return FAILED;
    if (i == MASK) {
      Rows rows = rows_of(MASK, 1, step->sizes);
      int64_t bytes = (step->start + done + count) * rows.bytes;
      move((Runs){step->parts[i], bytes}, step->mask, rows.runs, bytes);
    } else if (is_cut) move_part(step, i, done, count);
    else if (i == SWITCH) *step->parts[i] = step->start + done > 0;
    else count_positions(step, i, step->start + done, count, step->parts[i]);
  }
  return 0;
}

static int supply_held(Step *step, Request *request, int number) {
  const Link *link = &links[number];
  Held *held = &step->state->held[number];
  request->given[link->input] = held->copies[step->latest[number]];
  request->is_held[link->input] = 1;
  if (link->output == NOTHING) return 0;
  if (request->bytes[link->output] > held->bytes)
    return fail(FAILED, "at these sizes '%s' does not fit the state", tensors[link->output].name);
  int is_first = SWITCH != NOTHING && !request->sizes[SWITCH_SIZE];
  request->given[link->output] = NULL;
  if (link->kind == KEPT && !is_first) return 0;
  if (link->kind != GROWS) step->latest[number] = spare_copy(step, number);
  request->is_held[link->output] = 1;
  return (request->given[link->output] = memory_of(held, step->latest[number])) ? 0 : FAILED;
}

static int run_chunk(PUBLIC(model) *model, Step *step, int64_t done, int64_t count) {
  int64_t sizes[SIZES];
  memcpy(sizes, step->sizes, sizeof sizes);
  set_positions(sizes, step->start + done, count);
  Request request;
  int status = describe(&request, NULL, NULL, sizes);
  if (status || (status = supply_inputs(step, &request, done, count))) return status;
  request.sizes[ROOM] = CONTEXT;
  if (step->last_only) measure_last_positions(&request);
  int is_final = done + count == step->count, is_cut = count < step->count && !step->last_only;
  for (int i = INPUTS; i < TENSORS; i++) {
    if (is_final) request.given[i] = step->given[i];
    if (is_cut && step->given[i] && along[i] != NOTHING && !new_part(step, &request, i)) return FAILED;
  }
  for (int i = 0; i < LINKS; i++)
    if (supply_held(step, &request, i)) return FAILED;
  if ((status = serve(model, &request))) return status;
  for (int i = INPUTS; i < TENSORS; i++)
    if (step->parts[i]) move_part(step, i, done, count);
  return 0;
}

static void conclude(Step *step) {
  PUBLIC(state) *state = step->state;
  Runs former = state->mask;
  state->mask = step->mask, step->mask = former;
  state->length = step->start + step->count, state->is_used = 1;
  memcpy(state->sizes, step->sizes, sizeof state->sizes);
  for (int i = 0; i < LINKS; i++) {
    const Link *link = &links[i];
    char *memory = state->held[i].copies[state->held[i].now = step->latest[i]];
    char *wanted = link->output == NOTHING ? NULL : step->given[link->output];
    if (wanted && link->kind != GROWS) memcpy(wanted, memory, measure(link->output, step->sizes, NULL));
    if (!wanted || link->kind != GROWS) continue;
    Rows rows = rows_of(link->input, link->axis, step->sizes);
    int64_t bytes = state->length * rows.bytes;
    move((Runs){wanted, bytes}, (Runs){memory, CONTEXT * rows.bytes}, rows.runs, bytes);
  }
}

static int run_step(PUBLIC(model) *model, Step *step) {
  int status = find_start(step);
  if (status || (status = fit(step->state, step->sizes))) return status;
  for (int i = 0; i < LINKS; i++)
    if ((status = take_in(step, i))) return status;
  if (MASK != NOTHING && (status = make_mask(step))) return status;
  /* Even chunks, for a last one of a few positions would read all the weights again for little. */
  int64_t chunks = step->count > CHUNK ? (step->count + CHUNK - 1) / CHUNK : 1;
  for (int64_t chunk = 0, done = 0, end; chunk < chunks; chunk++, done = end) {
    end = step->count * (chunk + 1) / chunks;
    if ((status = run_chunk(model, step, done, end - done))) return status;
  }
  conclude(step);
  return 0;
}

int PUBLIC(step)(PUBLIC(model) *model, PUBLIC(state) *state, const void *const *inputs,
                 void *const *outputs, const int64_t *sizes, int last_only) {
  if (!model || !inputs || !outputs || (DIMENSIONS && !sizes))
    return fail(BAD_INPUT, "an argument is null");
  Step step = {state, .last_only = last_only};
  if (DIMENSIONS) memcpy(step.sizes, sizes, DIMENSIONS * sizeof *sizes);
  if (!state) {
    Request request;
    if (describe(&request, inputs, outputs, step.sizes)) return BAD_INPUT;
    if (last_only) measure_last_positions(&request);
    return serve(model, &request);
  }
  for (int i = 0; i < TENSORS; i++) step.given[i] = i < INPUTS ? (char *)inputs[i] : outputs[i - INPUTS];
  int status = run_step(model, &step);
  for (int i = 0; i < TENSORS; i++) free(step.parts[i]);
  free(step.mask.start);
  return status;
}
