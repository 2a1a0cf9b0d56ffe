/* What the parts of a deployed library know of each other. None of it is exported. */
#pragma once
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <tvm/ffi/c_api.h>

enum { ALIGNMENT = 64, FAILED = 1, BAD_INPUT = 2 };

/* The model's code for one CPU. `io` has the inputs and then the outputs, and `wanted` says
 * which of the outputs are. `sizes` has one entry for each dimension that has a range, and two more:
 * the room that a state's caches have, and the first positions that the outputs leave out. */
typedef struct {
  const char *cpu;
  const char *const *features; /* in LLVM's names, up to a null pointer */
  int (*run)(char *const *io, const char *wanted, char *arena, const int64_t *sizes);
  size_t (*arena_bytes)(const int64_t *sizes);
  const char *kernels; /* as JSON: what each launch does */
} Variant;

/* Generated. The variants come best first, up to one without a name. */
extern const Variant variants[];
extern const int tuned_threads;

/* For the formulas of sizes. Quotients round down, as in Python. */
static inline int64_t size_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t size_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t size_div(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
static inline int64_t size_mod(int64_t a, int64_t b) { return a - size_div(a, b) * b; }
static inline int is_needed(const char *wanted, const char *by, int outputs) {
  while (outputs--)
    if (wanted[outputs] && by[outputs] == '1') return 1;
  return 0;
}
static inline int64_t aligned(int64_t bytes) { return (bytes + ALIGNMENT - 1) & -ALIGNMENT; }

/* errors.c: each thread's latest. `fail` returns the status. */
typedef struct {
  int status;
  char message[1024];
} Error;
extern _Thread_local Error last_error;
int fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
void tell_tvm(const char *kind);
void *allocate(size_t bytes);

/* cores.c and cpu.c */
int read_mask(cpu_set_t *mask);
int usable_cores(void);
const char *missing_feature(const char *const *features);

/* team.c: the threads and the workspaces of one call at a time. */
typedef struct Team Team;
typedef struct {
  void *barrier;
  int32_t tasks;
} Group;
typedef int (*Task)(int number, Group *group, void *closure);
Team *create_team(int threads);
void lead_team(Team *team); /* the calling thread's parallel loops then run on it */
int run_in_parallel(Task task, void *closure, int tasks);
int run_team(Team *team, const Variant *variant, char *const *io, const char *wanted, char *arena,
             const int64_t *sizes);
extern _Thread_local int is_alone; /* for a kernel that is not worth the other threads */
void rest_team(Team *team); /* its idle workers stop spinning */
void destroy_team(Team *team);

/* workspace.c: a thread's blocks, which it keeps from kernel to kernel. */
typedef struct Block Block;
extern _Thread_local Block **own_blocks;
void blocks_free(Block **blocks);
extern int is_poisoning; /* for the check: memory then starts as NaN, or as -1 in integers */
void poison(void *memory, size_t bytes);

/* moves.c: copy so many runs of so many bytes, unless they are in their place already. */
typedef struct {
  char *start;
  int64_t pitch; /* the bytes from one run to the next */
} Runs;
void move(Runs to, Runs from, int64_t runs, int64_t bytes);
/* Whole runs, each to the row at which its sequence starts. Zeros make up for a start before the
 * `latest`. */
void move_to_starts(Runs to, Runs from, int64_t runs, int64_t row_bytes, const int64_t *starts,
                    int64_t runs_of_each, int64_t latest);

/* launch.c: call a kernel on some numbers, and on tensors of these types, which lie at these
 * addresses. Where the thread has `launch_secs`, the time is added to the launch's entry.
 * For the tuner, `stand_ins` may have another kernel for each launch. No exported library shows it. */
extern _Thread_local double *launch_secs;
extern const TVMFFISafeCallType *stand_ins;
double now(void);
int launch(int number, TVMFFISafeCallType kernel, int is_small, int scalars, const int64_t *values,
           int count, const DLTensor *const *types, char *const *addresses);
