// Stands in for libcuda and libcudart, as far as TVM uses them: one device, on the CPU. It is an
// sm_75, since TVM's kernels for later ones have inline PTX.
//
// It keeps the rules that a host can break. The host cannot touch the device's memory, nor a kernel
// the host's; a fault is reported late and for good; a fork of a user of the device cannot use it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "launch.h"

enum { OK, INVALID = 1, NO_MEMORY, FORKED, BAD_IMAGE = 200, NOT_FOUND = 500, FAULT = 700 };
enum { FROM_DEVICE = 2, TO_DEVICE = 1 };  // the bits of a cudaMemcpyKind

static pid_t user;
static int has_faulted;
static size_t allocated;  // ever, so that a test can see memory that is not used again
static sigjmp_buf after_kernel;

static int started(void) {
  if (!user) user = getpid();
  return user == getpid() ? OK : FORKED;
}

static int state(void) { return started() ? FORKED : has_faulted ? FAULT : OK; }

const char *cudaGetErrorString(int code) {
  switch (code) {
    case INVALID: return "invalid argument";
    case NO_MEMORY: return "out of memory";
    case FORKED: return "initialization error";
    case BAD_IMAGE: return "device kernel image is invalid";
    case NOT_FOUND: return "named symbol not found";
    case FAULT: return "an illegal memory access was encountered";
    default: return "no error";
  }
}
const char *cudaGetErrorName(int code) { return cudaGetErrorString(code); }
int cuGetErrorString(int code, const char **text) { return *text = cudaGetErrorString(code), OK; }
int cuGetErrorName(int code, const char **text) { return cuGetErrorString(code, text); }
int cudaGetLastError(void) { return state(); }
int cudaPeekAtLastError(void) { return state(); }

int cudaGetDeviceCount(int *count) { return *count = 1, started(); }
int cudaGetDevice(int *device) { return *device = 0, started(); }
int cudaSetDevice(int device) { return device ? INVALID : started(); }
int cuDeviceGetName(char *name, int size, int device) {
  return snprintf(name, size, "a stand-in on the CPU"), started();
}
int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  // Threads and shared bytes of a block, a warp, and the architecture's two numbers.
  static const int known[][2] = {{1, 1024}, {8, 48 << 10}, {10, 32}, {75, 7}, {76, 5}};
  for (size_t i = 0; i < sizeof known / sizeof *known; i++)
    if (known[i][0] == attribute) return *value = known[i][1], started();
  return INVALID;
}

int cudaMemGetInfo(size_t *free, size_t *total) {
  return *total = 1 << 30, *free = *total - allocated % *total, state();
}
int cudaMalloc(void **address, size_t size) {
  void *memory;
  if (state()) return state();
  if (posix_memalign(&memory, 256, size)) return NO_MEMORY;
  allocated += size;
  return *address = other_side(memset(memory, 0xff, size)), OK;  // NaN, until it is written
}
int cudaFree(void *address) {
  if (!state() && address) free(other_side(address));
  return state();
}
int cudaMemcpyAsync(void *to, void *from, size_t size, int kind, void *stream) {
  if (state() || !size) return state();
  if (kind != is_on_device(to) * TO_DEVICE + is_on_device(from) * FROM_DEVICE) return INVALID;
  memcpy(kind & TO_DEVICE ? other_side(to) : to, kind & FROM_DEVICE ? other_side(from) : from, size);
  return OK;
}
int cudaStreamSynchronize(void *stream) { return state(); }

int cudaEventCreate(struct timespec **event) { return *event = malloc(sizeof **event), state(); }
int cudaEventDestroy(struct timespec *event) { return free(event), state(); }
int cudaEventRecord(struct timespec *event, void *stream) {
  return clock_gettime(CLOCK_MONOTONIC, event), state();
}
int cudaEventSynchronize(struct timespec *event) { return state(); }
int cudaEventElapsedTime(float *ms, struct timespec *start, struct timespec *end) {
  *ms = (end->tv_sec - start->tv_sec) * 1e3 + (end->tv_nsec - start->tv_nsec) / 1e6;
  return state();
}

// An image is a shared library from the nvcc beside this file. It ends with its section headers.
int cuModuleLoadData(void **module, const Elf64_Ehdr *image) {
  char path[] = "/tmp/stand-in-XXXXXX";
  if (state()) return state();
  if (memcmp(image, ELFMAG, SELFMAG)) return BAD_IMAGE;
  ssize_t size = image->e_shoff + image->e_shnum * image->e_shentsize;
  int file = mkstemp(path);
  *module = write(file, image, size) == size ? dlopen(path, RTLD_NOW) : NULL;
  close(file), unlink(path);
  return *module ? OK : BAD_IMAGE;
}
int cuModuleUnload(void *module) { return dlclose(module), state(); }
int cuModuleGetFunction(void **function, void *module, const char *name) {
  char symbol[1024];
  snprintf(symbol, sizeof symbol, "launch_%s", name);
  return (*function = dlsym(module, symbol)) ? state() : NOT_FOUND;
}

static void on_fault(int signal) { siglongjmp(after_kernel, 1); }

int cuLaunchKernelEx(const Launch *launch, void (*kernel)(const Launch *, void **), void **values) {
  uint64_t threads = count(launch->block);
  if (state()) return state();
  if (!threads || threads > MOST_THREADS || !count(launch->grid)) return INVALID;
  if (launch->block.z > 64 || launch->grid.y > 65535 || launch->grid.z > 65535) return INVALID;
  struct sigaction ours = {.sa_handler = on_fault}, former;
  sigaction(SIGSEGV, &ours, &former);
  if (sigsetjmp(after_kernel, 1)) has_faulted = 1;
  else kernel(launch, values);
  sigaction(SIGSEGV, &former, NULL);
  return OK;
}

// TVM links to these too.
#define REFUSED(name) int name() { return INVALID; }
REFUSED(cuFuncSetAttribute) REFUSED(cuTensorMapEncodeTiled) REFUSED(cudaGetDeviceProperties)
REFUSED(cudaMallocHost) REFUSED(cudaFreeHost) REFUSED(cudaMemcpyPeerAsync)
REFUSED(cudaGraphInstantiate) REFUSED(cudaGraphLaunch) REFUSED(cudaGraphDestroy)
REFUSED(cudaGraphExecDestroy) REFUSED(cudaStreamBeginCapture) REFUSED(cudaStreamEndCapture)
REFUSED(cudaStreamCreate) REFUSED(cudaStreamCreateWithFlags) REFUSED(cudaStreamDestroy)
REFUSED(cudaStreamWaitEvent)
