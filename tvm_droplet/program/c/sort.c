/* The one kind of work that TVM's kernels leave to its runtime: sort, argsort and top-k. */
#pragma GCC optimize("O3")
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { BLOCK = 32 }; /* floats that are passed over at once, if none of them can be among the first */

typedef struct {
  uint64_t key;
  int64_t place;
} Entry;

/* A number's bits, changed so that they compare as the number does. */
static inline uint64_t key_of(const char *element, DLDataType type) {
  uint64_t bits = 0, sign = (uint64_t)1 << (type.bits - 1);
  if (type.bits == 32) bits = *(const uint32_t *)element;
  else memcpy(&bits, element, type.bits / 8);
  if (type.code == kDLInt) return bits ^ sign;
  if (type.code != kDLFloat && type.code != kDLBfloat) return bits;
  return bits & sign ? sign - (bits ^ sign) : sign + bits;
}

/* Ties keep their order. */
static inline int follows(Entry a, Entry b) {
  return (a.key > b.key) | ((a.key == b.key) & (a.place > b.place));
}

/* Put an entry into the heap's gap at `at`. The one that comes last in the order stays on top. */
static inline void sink(Entry *heap, int64_t count, int64_t at, Entry entry) {
  for (int64_t child; (child = 2 * at + 1) < count; at = child) {
    if (child + 1 < count) child += follows(heap[child + 1], heap[child]);
    if (!follows(heap[child], entry)) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}

/* Whether any of a block may come before the limit. Comparisons with a NaN say that it may. */
static inline int may_enter(const float *block, float limit, int is_ascending) {
  int any = 0;
  if (is_ascending) for (int i = 0; i < BLOCK; i++) any |= !(block[i] >= limit);
  else for (int i = 0; i < BLOCK; i++) any |= !(block[i] <= limit);
  return any;
}

/* The first `kept` of a row whose elements are `step` bytes apart, in their order. */
static void select_first(Entry *heap, int64_t kept, const char *row, int64_t length, int64_t step,
                         DLDataType type, int is_ascending) {
  uint64_t flip = is_ascending ? 0 : ~(uint64_t)0;
  int has_blocks = type.code == kDLFloat && type.bits == 32 && step == sizeof(float);
  for (int64_t i = kept - 1; i >= 0; i--)
    sink(heap, kept, i, (Entry){key_of(row + i * step, type) ^ flip, i});
  for (int64_t start = kept; start < length; start += BLOCK) {
    const float *floats = (const float *)row;
    int64_t end = size_min(start + BLOCK, length);
    if (has_blocks && end - start == BLOCK && !may_enter(floats + start, floats[heap->place], is_ascending))
      continue;
    for (int64_t i = start; i < end; i++) {
      uint64_t key = key_of(row + i * step, type) ^ flip;
      if (key < heap->key) sink(heap, kept, 0, (Entry){key, i});
    }
  }
  for (int64_t count = kept - 1; count > 0; count--) {
    Entry moved = heap[count];
    heap[count] = heap[0];
    sink(heap, count, 0, moved);
  }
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
  int64_t length = x->shape[axis], room = (values ? values : places)->shape[axis];
  int64_t before = 1, after = 1, size = x->dtype.bits / 8;
  for (int i = 0; i < axis; i++) before *= x->shape[i];
  for (int i = axis + 1; i < x->ndim; i++) after *= x->shape[i];
  int64_t kept = size_min(room, length);
  if (!kept) return 0;
  Entry *entries = allocate(kept * sizeof(Entry));
  if (!entries) return -1;
  for (int64_t row = 0; row < before * after; row++) {
    const char *first = (char *)x->data + (row / after * length * after + row % after) * size;
    select_first(entries, kept, first, length, after * size, x->dtype, is_ascending);
    for (int64_t i = 0; i < kept; i++) {
      int64_t at = (row / after * room + i) * after + row % after, place = entries[i].place;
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
