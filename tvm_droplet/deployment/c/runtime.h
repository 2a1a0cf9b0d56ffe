/* What the parts of a deployed library know of each other. None of it is exported. */
#pragma once
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <tvm/ffi/c_api.h>

enum { ALIGNMENT = 64, FAILED = 1, BAD_INPUT = 2 };

/* The model's code for one CPU. `io` has the inputs and then the outputs. */
typedef struct {
  const char *cpu;
  const char *const *features; /* in LLVM's names, up to a null pointer */
  int (*run)(char *const *io, char *arena);
  size_t arena_bytes;
} Variant;

/* Generated. The variants come best first, up to one without a name. */
extern const Variant variants[];
extern const int tuned_threads;

/* errors.c: each thread's latest. `fail` returns the status. */
typedef struct {
  int status;
  char message[1024];
} Error;
extern _Thread_local Error last_error;
int fail(int status, const char *format, ...) __attribute__((format(printf, 2, 3)));
void *allocate(size_t bytes);

/* cores.c and cpu.c */
int read_mask(cpu_set_t *mask);
int usable_cores(void);
const char *missing_feature(const char *const *features);

/* team.c: the threads and the workspaces of one call at a time. */
typedef struct Team Team;
Team *create_team(int threads);
int run_team(Team *team, const Variant *variant, char *const *io, char *arena);
void destroy_team(Team *team);

/* workspace.c: a thread's blocks, which it keeps from kernel to kernel. */
typedef struct Block Block;
extern _Thread_local Block **own_blocks;
void blocks_free(Block **blocks);

/* Call a kernel on tensors of these types, which lie at these addresses. */
static inline int launch(TVMFFISafeCallType kernel, int count, const DLTensor *const *types,
                         char *const *addresses) {
  DLTensor tensors[count];
  TVMFFIAny arguments[count], result = {0};
  for (int i = 0; i < count; i++) {
    tensors[i] = *types[i];
    tensors[i].data = addresses[i];
    arguments[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
  }
  return kernel(NULL, arguments, count, &result);
}
