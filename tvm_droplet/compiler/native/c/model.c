/* The exported functions. The public header says what they do. */
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "interface.h"

enum { TENSORS = INPUTS + OUTPUTS };

/* All that one call changes. It is kept for the next. */
typedef struct Call {
  struct Call *next;
  Team *team;
  char *arena, *io[TENSORS], *stand_ins[TENSORS];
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
  *call = (Call){.team = create_team(model->threads), .arena = allocate(model->variant->arena_bytes)};
  if (call->team && call->arena) return *call->arena = 0, call;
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
static int is_usable(char *const *given, int i) {
  uintptr_t start = (uintptr_t)given[i], end = start + tensors[i].bytes;
  for (int j = 0; i >= INPUTS && j < i; j++)
    if (start < (uintptr_t)given[j] + tensors[j].bytes && (uintptr_t)given[j] < end) return 0;
  return start && start % ALIGNMENT == 0;
}

static int run_call(Call *call, const Variant *variant, char *const *given) {
  for (int i = 0; i < TENSORS; i++) {
    call->io[i] = given[i];
    if (is_usable(given, i)) continue;
    if (!call->stand_ins[i] && !(call->stand_ins[i] = allocate(tensors[i].bytes))) return FAILED;
    call->io[i] = call->stand_ins[i];
    if (i < INPUTS && given[i]) memcpy(call->io[i], given[i], tensors[i].bytes);
  }
  int status = run_team(call->team, variant, call->io, call->arena);
  for (int i = INPUTS; i < TENSORS && !status; i++)
    if (given[i] && call->io[i] != given[i]) memcpy(given[i], call->io[i], tensors[i].bytes);
  return status;
}

int PUBLIC(run)(PUBLIC(model) *model, const void *const *inputs, void *const *outputs) {
  if (!model || (INPUTS && !inputs) || !outputs) return fail(BAD_INPUT, "an argument is null");
  char *given[TENSORS];
  for (int i = 0; i < TENSORS; i++) {
    given[i] = i < INPUTS ? (char *)inputs[i] : outputs[i - INPUTS];
    if (!given[i] && tensors[i].bytes)
      return fail(BAD_INPUT, "the buffer for '%s' is null", tensors[i].name);
  }
  Call *call = begin_call(model);
  if (!call) return FAILED;
  int status = run_call(call, model->variant, given);
  end_call(model, call);
  return status;
}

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

int PUBLIC(profile)(PUBLIC(model) *model, const void *const *inputs, void *const *outputs,
                    double *secs) {
  launch_secs = secs;
  int status = PUBLIC(run)(model, inputs, outputs);
  launch_secs = NULL;
  return status;
}

#ifdef FOR_TVM
static PUBLIC(model) *_Atomic tvms_model;

/* Stock TVM's virtual machine calls this, with the address of every tensor. */
int run_for_tvm(int unused, ...) {
  void *given[TENSORS];
  va_list addresses;
  va_start(addresses, unused);
  for (int i = 0; i < TENSORS; i++) given[i] = va_arg(addresses, void *);
  va_end(addresses);
  PUBLIC(model) *none = NULL, *made = tvms_model ? NULL : PUBLIC(create)(0);
  if (made && !atomic_compare_exchange_strong(&tvms_model, &none, made)) PUBLIC(destroy)(made);
  int status = tvms_model ? PUBLIC(run)(tvms_model, (const void **)given, given + INPUTS) : FAILED;
  if (status) tell_tvm(status == BAD_INPUT ? "InputError" : "RuntimeError");
  return status;
}

__attribute__((destructor)) static void unload(void) { PUBLIC(destroy)(tvms_model); }
#endif
