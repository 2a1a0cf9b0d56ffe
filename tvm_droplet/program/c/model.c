/* The exported functions. The public header says what they do. */
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "interface.h"

/* All that one call changes. It is kept for the next. */
typedef struct Call {
  struct Call *next;
  Team *team;
  char *arena, *io[TENSORS], *stand_ins[TENSORS];
  size_t arena_room, room[TENSORS]; /* the bytes that the arena and the stand-ins have */
  int64_t sizes[SIZES]; /* for which the arena is laid out */
} Call;

struct PUBLIC(model) {
  const Variant *variant;
  int threads, room; /* for more idle calls */
  Call *idle;
};

/* Held across a fork, so that the child finds every model's idle calls in order. */
static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&idle_lock); }
static void unlock(void) { pthread_mutex_unlock(&idle_lock); }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock, unlock, unlock); }

static void destroy_call(Call *call) {
  if (call->team) destroy_team(call->team);
  for (int i = 0; i < TENSORS; i++) free(call->stand_ins[i]);
  free(call->arena);
  free(call);
}

static Call *begin_call(PUBLIC(model) *model) {
  lock();
  Call *call = model->idle;
  if (call) model->idle = call->next, model->room++;
  unlock();
  if (call || !(call = allocate(sizeof(Call)))) return call;
  *call = (Call){.team = create_team(model->threads)};
  if (call->team) return call;
  destroy_call(call);
  return NULL;
}

static void end_call(PUBLIC(model) *model, Call *call) {
  lock();
  int is_kept = model->room > 0;
  if (is_kept) call->next = model->idle, model->idle = call, model->room--;
  unlock();
  if (!is_kept) destroy_call(call);
}

/* Kernels count on aligned tensors, and on outputs that share memory with nothing else. */
static int is_usable(char *const *given, const size_t *bytes, int i) {
  uintptr_t start = (uintptr_t)given[i], end = start + bytes[i];
  for (int j = 0; i >= INPUTS && j < i; j++)
    if (start < (uintptr_t)given[j] + bytes[j] && (uintptr_t)given[j] < end) return 0;
  return start && start % ALIGNMENT == 0;
}

static int make_room(char **memory, size_t *room, size_t bytes) {
  if (*memory && *room >= bytes) return 1;
  free(*memory);
  return (*memory = allocate(*room = bytes)) != NULL;
}

static int fit_arena(Call *call, const Variant *variant, const int64_t *sizes) {
  if (call->arena && !memcmp(call->sizes, sizes, sizeof call->sizes)) return 1;
  if (!make_room(&call->arena, &call->arena_room, variant->arena_bytes(sizes))) return 0;
  memcpy(call->sizes, sizes, sizeof call->sizes);
  *call->arena = 0; /* the borders of padded tensors must be filled */
  return 1;
}

static void poison_call(Call *call, const Request *request) {
  for (int i = INPUTS; i < TENSORS; i++)
    if (!request->is_held[i]) poison(call->io[i], request->bytes[i]);
  poison(call->arena, call->arena_room);
  *call->arena = 0; /* the borders are gone too */
}

static int run_call(Call *call, const Variant *variant, const Request *request) {
  char *const *given = request->given, wanted[OUTPUTS];
  const size_t *bytes = request->bytes;
  const int64_t *sizes = request->sizes;
  for (int i = 0; i < TENSORS; i++) {
    call->io[i] = given[i];
    if (i >= INPUTS) wanted[i - INPUTS] = given[i] != NULL;
    else if (!given[i] && bytes[i]) return fail(BAD_INPUT, "the buffer for '%s' is null", tensors[i].name);
    if (request->is_held[i] || is_usable(given, bytes, i)) continue;
    if (!make_room(&call->stand_ins[i], &call->room[i], bytes[i])) return FAILED;
    call->io[i] = call->stand_ins[i];
    if (i < INPUTS && given[i]) memcpy(call->io[i], given[i], bytes[i]);
  }
  if (!fit_arena(call, variant, sizes)) return FAILED;
  if (is_poisoning) poison_call(call, request);
  int status = run_team(call->team, variant, call->io, wanted, call->arena, sizes);
  for (int i = INPUTS; i < TENSORS && !status; i++)
    if (given[i] && call->io[i] != given[i]) memcpy(given[i], call->io[i], bytes[i]);
  return status;
}

int check_sizes(const int64_t *sizes) {
  if (!sizes) return fail(BAD_INPUT, "an argument is null");
#if DIMENSIONS
  for (int i = 0; i < DIMENSIONS; i++) {
    const PUBLIC(range) *range = &ranges[i];
    if (sizes[i] < range->least || sizes[i] > range->most || sizes[i] % range->step)
      return fail(BAD_INPUT, "dimension '%s' is %ld, outside its range of %ld to %ld in steps of %ld",
                  range->name, sizes[i], range->least, range->most, range->step);
  }
#endif
  return 0;
}

int describe(Request *request, const void *const *inputs, void *const *outputs,
             const int64_t *sizes) {
  if (check_sizes(sizes)) return BAD_INPUT;
  *request = (Request){0};
  memcpy(request->sizes, sizes, DIMENSIONS * sizeof *sizes);
  for (int i = 0; i < TENSORS; i++) request->bytes[i] = measure(i, sizes, NULL);
  if (inputs) memcpy(request->given, inputs, INPUTS * sizeof *inputs);
  if (outputs) memcpy(request->given + INPUTS, outputs, OUTPUTS * sizeof *outputs);
  return 0;
}

int serve(PUBLIC(model) *model, const Request *request) {
  const char *name = disagreeing(request->given, request->sizes);
  if (name) return fail(BAD_INPUT, "input '%s' is not the size given for its dimension", name);
  Call *call = begin_call(model);
  if (!call) return FAILED;
  int status = run_call(call, model->variant, request);
  end_call(model, call);
  return status;
}

static int run(PUBLIC(model) *model, const void *const *inputs, void *const *outputs,
               const int64_t *sizes) {
  if (!model || (INPUTS && !inputs) || !outputs) return fail(BAD_INPUT, "an argument is null");
  Request request;
  return describe(&request, inputs, outputs, sizes) ? BAD_INPUT : serve(model, &request);
}

#if DIMENSIONS
int PUBLIC(run_sized)(PUBLIC(model) *model, const void *const *inputs, void *const *outputs,
                      const int64_t *sizes) {
  return run(model, inputs, outputs, sizes);
}

const PUBLIC(range) *PUBLIC(dimension)(int i) { return i >= 0 && i < DIMENSIONS ? &ranges[i] : NULL; }

int64_t PUBLIC(measure)(const PUBLIC(tensor) *tensor, const int64_t *sizes, int64_t *shape) {
  if (check_sizes(sizes)) return -1;
  for (int i = 0; i < TENSORS; i++)
    if (tensor == &tensors[i]) return measure(i, sizes, shape);
  return fail(BAD_INPUT, "the tensor is none of this model's"), -1;
}
#else
static const int64_t no_sizes[1];

int PUBLIC(run)(PUBLIC(model) *model, const void *const *inputs, void *const *outputs) {
  return run(model, inputs, outputs, no_sizes);
}
#endif

static int default_threads(void) {
  const char *text = getenv("TVM_NUM_THREADS");
  int limit = tuned_threads;
  char rest;
  if (text && *text && (sscanf(text, "%9d %c", &limit, &rest) != 1 || limit < 1))
    return fail(BAD_INPUT, "TVM_NUM_THREADS must be a positive whole number, not '%s'", text), 0;
  return limit < tuned_threads ? limit : tuned_threads;
}

/* For checking the code of each CPU, and so not in the header. */
PUBLIC(model) *PUBLIC(create_for)(int threads, const char *cpu) {
  if (threads < 0) return fail(BAD_INPUT, "threads must not be negative"), NULL;
  if (!threads && !(threads = default_threads())) return NULL;
  fail(BAD_INPUT, "it has no code for that CPU");
  for (const Variant *variant = variants; variant->cpu; variant++) {
    if (cpu && strcmp(cpu, variant->cpu)) continue;
    const char *missing = missing_feature(variant->features);
    if (missing) {
      fail(FAILED, "it is for %s, and this CPU lacks %s", variant->cpu, missing);
      continue;
    }
    int cores = usable_cores();
    PUBLIC(model) *model = allocate(sizeof *model);
    if (!model) return NULL;
    *model = (PUBLIC(model)){variant, threads < cores ? threads : cores, cores > 2 ? cores : 2};
    fail(0, "%s", "");
    return model;
  }
  return NULL;
}

/* For the check too. It holds for the whole library, so no call may be under way. */
void PUBLIC(poison)(int is_on) { is_poisoning = is_on; }

/* For a session, in which another pool of threads needs the cores next. Not in the header. */
void PUBLIC(rest)(PUBLIC(model) *model) {
  lock();
  for (Call *call = model->idle; call; call = call->next) rest_team(call->team);
  unlock();
}

PUBLIC(model) *PUBLIC(create)(int threads) { return PUBLIC(create_for)(threads, NULL); }

void PUBLIC(destroy)(PUBLIC(model) *model) {
  for (Call *call; model && (call = model->idle); destroy_call(call)) model->idle = call->next;
  free(model);
}

const PUBLIC(tensor) *PUBLIC(input)(int i) { return i >= 0 && i < INPUTS ? &tensors[i] : NULL; }

const PUBLIC(tensor) *PUBLIC(output)(int i) {
  return i >= 0 && i < OUTPUTS ? &tensors[INPUTS + i] : NULL;
}

const char *PUBLIC(cpu)(const PUBLIC(model) *model) { return model ? model->variant->cpu : NULL; }

const char *PUBLIC(last_error)(void) { return last_error.message; }

/* For `tvm-droplet profile`, and so not in the header. `secs` has an entry for each kernel. */
const char *PUBLIC(kernels)(const PUBLIC(model) *model) { return model->variant->kernels; }

#if DIMENSIONS
int PUBLIC(profile)(PUBLIC(model) *model, const void *const *inputs, void *const *outputs,
                    double *secs, const int64_t *sizes) {
#else
int PUBLIC(profile)(PUBLIC(model) *model, const void *const *inputs, void *const *outputs,
                    double *secs) {
  const int64_t *sizes = no_sizes;
#endif
  launch_secs = secs;
  int status = run(model, inputs, outputs, sizes);
  launch_secs = NULL;
  return status;
}

#ifdef FOR_TVM
static PUBLIC(model) *_Atomic tvms_model;

/* Stock TVM's virtual machine calls this, with the sizes and the address of every tensor. */
int run_for_tvm(int unused, ...) {
  void *given[TENSORS];
  int64_t sizes[DIMENSIONS + 1];
  va_list arguments;
  va_start(arguments, unused);
  for (int i = 0; i < DIMENSIONS; i++) sizes[i] = va_arg(arguments, int64_t);
  for (int i = 0; i < TENSORS; i++) given[i] = va_arg(arguments, void *);
  va_end(arguments);
  PUBLIC(model) *none = NULL, *made = tvms_model ? NULL : PUBLIC(create)(0);
  if (made && !atomic_compare_exchange_strong(&tvms_model, &none, made)) PUBLIC(destroy)(made);
  int status = tvms_model ? run(tvms_model, (const void **)given, given + INPUTS, sizes) : FAILED;
  if (status) tell_tvm(status == BAD_INPUT ? "InputError" : "RuntimeError");
  return status;
}

__attribute__((destructor)) static void unload(void) { PUBLIC(destroy)(tvms_model); }
#endif
