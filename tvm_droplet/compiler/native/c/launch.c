/* One call of a kernel, which a profile times. */
#include <time.h>

#include "runtime.h"

_Thread_local double *launch_secs;

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

int launch(int number, TVMFFISafeCallType kernel, int count, const DLTensor *const *types,
           char *const *addresses) {
  DLTensor tensors[count];
  TVMFFIAny arguments[count], result = {0};
  for (int i = 0; i < count; i++) {
    tensors[i] = *types[i];
    tensors[i].data = addresses[i];
    arguments[i] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[i]};
  }
  double *secs = launch_secs, start = secs ? now() : 0;
  int status = kernel(NULL, arguments, count, &result);
  if (secs) secs[number] += now() - start;
  return status;
}
