// As much of CUDA C++ as TVM's float32 and integer kernels use. A block's threads take turns.
#include <math.h>
#include <ucontext.h>

#include <utility>

#include "launch.h"

#define __global__ __attribute__((visibility("hidden")))
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define alignas(bytes) __attribute__((aligned(bytes)))  // which may follow `static`
#define __align__ alignas

#define VECTORS(name, T)                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                          \
  struct name##3 { T x, y, z; };                                              \
  struct alignas(16) name##4 { T x, y, z, w; };                               \
  static name##2 make_##name##2(T x, T y) { return {x, y}; }                  \
  static name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }          \
  static name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(int, int) VECTORS(longlong, long long)
struct ushort2 { unsigned short x, y; };
struct ushort3 { unsigned short x, y, z; };
struct ushort4 { unsigned short x, y, z, w; };

template <class A, class B> static auto max(A a, B b) { return a > b || b != b ? a : b; }
template <class A, class B> static auto min(A a, B b) { return a < b || b != b ? a : b; }

static int atomicOr(int *word, int bits) { return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED); }

static Extent threadIdx, blockIdx;

namespace stand_in {

enum State { RUNNING, AT_BARRIER, ENDED };
static struct { ucontext_t context; State state; char stack[1 << 18]; } threads[MOST_THREADS];
static ucontext_t scheduler;
static unsigned current;
static void (*body)();

static Extent place(uint64_t n, Extent in) {
  return {unsigned(n % in.x), unsigned(n / in.x % in.y), unsigned(n / in.x / in.y)};
}

static void pause(State state) {
  threads[current].state = state;
  swapcontext(&threads[current].context, &scheduler);
}

static void resume(unsigned thread, Extent block) {
  threadIdx = place(current = thread, block);
  swapcontext(&scheduler, &threads[thread].context);
}

static void start(unsigned thread, Extent block) {
  ucontext_t *context = &threads[thread].context;
  getcontext(context);
  context->uc_stack = {threads[thread].stack, 0, sizeof threads[thread].stack};
  makecontext(context, [] { body(), pause(ENDED); }, 0);
  resume(thread, block);
}

static void run_block(Extent block) {
  unsigned size = count(block);
  start(0, block);
  if (threads[0].state == ENDED) {  // then none waits for another, and plain calls are quicker
    for (unsigned n = 1; n < size; n++) threadIdx = place(n, block), body();
    return;
  }
  for (unsigned n = 1; n < size; n++) start(n, block);
  for (;;) {
    State due = ENDED;  // a barrier opens only when no thread can go on
    for (unsigned n = 0; n < size; n++) due = min(due, threads[n].state);
    if (due == ENDED) return;
    for (unsigned n = 0; n < size; n++)
      if (threads[n].state == due) resume(n, block);
  }
}

template <class T> static T from_thread(T own, unsigned source) {
  static T values[MOST_THREADS];
  values[current] = own;
  pause(RUNNING);
  T theirs = values[source];
  pause(RUNNING);
  return theirs;
}

template <class T> static T on_device(T value) { return value; }
template <class T> static T *on_device(T *address) { return (T *)other_side(address); }

template <class... T, size_t... I>
static void call(void (*kernel)(T...), void **values, std::index_sequence<I...>) {
  kernel(on_device(*(T *)values[I])...);
}

template <class... T> static void run(void (*kernel)(T...), const Launch *launch, void **values) {
  static void (*its_kernel)(T...);
  static void **its_values;
  its_kernel = kernel, its_values = values;
  body = [] { call(its_kernel, its_values, std::index_sequence_for<T...>()); };
  for (uint64_t n = 0; n < count(launch->grid); n++)
    blockIdx = place(n, launch->grid), run_block(launch->block);
}

}  // namespace stand_in

static void __syncthreads() { stand_in::pause(stand_in::AT_BARRIER); }
static unsigned __activemask() { return ~0u; }
template <class T> static T __shfl_sync(unsigned, T value, int lane, int width) {
  return stand_in::from_thread(value, stand_in::current / width * width + lane % width);
}
template <class T> static T __shfl_down_sync(unsigned, T value, int by, int width) {
  unsigned own = stand_in::current;
  return stand_in::from_thread(value, own % width + by < width ? own + by : own);
}

#define LAUNCHER(kernel)                                                 \
  extern "C" void launch_##kernel(const Launch *launch, void **values) { \
    stand_in::run(kernel, launch, values);                               \
  }
