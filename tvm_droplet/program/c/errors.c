/* The latest error of each thread, and the hooks by which kernels raise one. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

_Thread_local Error last_error;

int fail(int status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error.message, sizeof last_error.message, format, values);
  va_end(values);
  return last_error.status = status;
}

void *allocate(size_t bytes) {
  void *memory = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT);
  if (!memory) fail(FAILED, "cannot allocate %zu bytes", bytes);
  return memory;
}

#pragma weak TVMFFIErrorSetRaisedFromCStr
void tell_tvm(const char *kind) {
  if (TVMFFIErrorSetRaisedFromCStr) TVMFFIErrorSetRaisedFromCStr(kind, last_error.message);
}

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  char *message = last_error.message;
  fail(strcmp(kind, "InputError") ? FAILED : BAD_INPUT, "%s", "");
  for (int i = 0; i < count; i++)
    if (parts[i]) strncat(message, parts[i], sizeof last_error.message - 1 - strlen(message));
  if (!own_blocks) tell_tvm(kind); /* outside a call, it is from the check of TVM's arguments */
}

static void raise_error(const char *kind, const char *message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

void *__TVMFFIErrorSetRaisedFromCStr = raise_error;
