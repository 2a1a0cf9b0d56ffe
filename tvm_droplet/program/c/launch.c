/* One call of a kernel, which a profile times. */
#include <time.h>

#include "runtime.h"

_Thread_local double *launch_secs;
const TVMFFISafeCallType *stand_ins;

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

int launch(int number, TVMFFISafeCallType kernel, int is_small, int scalars, const int64_t *values,
           int count, const DLTensor *const *types, char *const *addresses) {
  DLTensor tensors[count];
  TVMFFIAny arguments[scalars + count], result = {0};
  for (int i = 0; i < scalars; i++)
    arguments[i] = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = values[i]};
  for (int i = 0; i < count; i++) {
    tensors[i] = *types[i];
    tensors[i].data = addresses[i];
    arguments[scalars + i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
  }
  if (stand_ins && stand_ins[number]) kernel = stand_ins[number];
  double *secs = launch_secs, start = secs ? now() : 0;
  is_alone = is_small;
  int status = kernel(NULL, arguments, scalars + count, &result);
  is_alone = 0;
  if (secs) secs[number] += now() - start;
  return status;
}
