/* The one kind of work that TVM's kernels leave to its runtime: sort, argsort and top-k. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

typedef struct {
  uint64_t key;
  int64_t place;
} Entry;

/* A number's bits, changed so that they compare as the number does. */
static uint64_t key_of(const char *element, DLDataType type) {
  uint64_t bits = 0, sign = (uint64_t)1 << (type.bits - 1);
  memcpy(&bits, element, type.bits / 8);
  if (type.code == kDLInt) return bits ^ sign;
  if (type.code != kDLFloat && type.code != kDLBfloat) return bits;
  return bits & sign ? sign - (bits ^ sign) : sign + bits;
}

/* Ties keep their order. */
static int compare(const void *first, const void *second) {
  const Entry *a = first, *b = second;
  return a->key != b->key ? (a->key < b->key ? -1 : 1) : (a->place < b->place ? -1 : 1);
}

static void store_place(const DLTensor *places, int64_t at, int64_t place) {
  int is_wide = places->dtype.bits == 64;
  if (places->dtype.code == kDLFloat && is_wide) ((double *)places->data)[at] = place;
  else if (places->dtype.code == kDLFloat) ((float *)places->data)[at] = place;
  else if (is_wide) ((int64_t *)places->data)[at] = place;
  else ((int32_t *)places->data)[at] = place;
}

/* Either output may be null. They take as many of the first as they have room for. */
static int rank(const DLTensor *x, const DLTensor *values, const DLTensor *places, int64_t axis,
                int is_ascending) {
  axis += axis < 0 ? x->ndim : 0;
  int64_t length = x->shape[axis], kept = (values ? values : places)->shape[axis];
  int64_t before = 1, after = 1, size = x->dtype.bits / 8;
  for (int i = 0; i < axis; i++) before *= x->shape[i];
  for (int i = axis + 1; i < x->ndim; i++) after *= x->shape[i];
  Entry *entries = allocate(length * sizeof(Entry));
  if (!entries) return -1;
  for (int64_t row = 0; row < before * after; row++) {
    const char *first = (char *)x->data + (row / after * length * after + row % after) * size;
    for (int64_t i = 0; i < length; i++) {
      uint64_t key = key_of(first + i * after * size, x->dtype);
      entries[i] = (Entry){is_ascending ? key : ~key, i};
    }
    qsort(entries, length, sizeof(Entry), compare);
    for (int64_t i = 0; i < kept && i < length; i++) {
      int64_t at = (row / after * kept + i) * after + row % after, place = entries[i].place;
      if (values) memcpy((char *)values->data + at * size, first + place * after * size, size);
      if (places) store_place(places, at, place);
    }
  }
  free(entries);
  return 0;
}

static int sort(const TVMFFIAny *a, int count) {
  return rank(a[0].v_ptr, a[1].v_ptr, NULL, a[2].v_int64, a[3].v_int64);
}

static int argsort(const TVMFFIAny *a, int count) {
  return rank(a[0].v_ptr, NULL, a[1].v_ptr, a[2].v_int64, a[3].v_int64);
}

/* After the tensors come k, the axis, which outputs there are, and the direction. */
static int top(const TVMFFIAny *a, int count) {
  const char *outputs = a[count - 2].v_c_str;
  const DLTensor *values = strcmp(outputs, "indices") ? a[1].v_ptr : NULL;
  const DLTensor *places = strcmp(outputs, "values") ? a[count - 5].v_ptr : NULL;
  return rank(a[0].v_ptr, values, places, a[count - 3].v_int64, a[count - 1].v_int64);
}

static int look_up(void *library, const char *name, void **function) {
  if (!strcmp(name, "tvm.contrib.sort.sort")) *function = sort;
  else if (!strcmp(name, "tvm.contrib.sort.argsort")) *function = argsort;
  else if (!strcmp(name, "tvm.contrib.sort.topk")) *function = top;
  else return fail(FAILED, "a kernel calls %s, which only TVM's runtime has", name), -1;
  return 0;
}

static int look_up_once(void **function, int (*find)(void **)) {
  void *found;
  if (find(&found)) return -1;
  __atomic_store_n(function, found, __ATOMIC_RELEASE);
  return 0;
}

static int call(int (*function)(const TVMFFIAny *, int), TVMFFIAny *arguments, int32_t count,
                TVMFFIAny *result) {
  return function(arguments, count);
}

void *__TVMFFIEnvModLookupFromImports = look_up, *__TVMFFIHandleInitOnce = look_up_once;
void *__TVMFFIFunctionCall = call;
