// What the stand-in's driver and its kernels agree on.
#include <stdint.h>

enum { MOST_THREADS = 1024 };
typedef struct { unsigned x, y, z; } Extent;
typedef struct { Extent grid, block; } Launch;  // how a CUlaunchConfig begins

static inline uint64_t count(Extent extent) { return (uint64_t)extent.x * extent.y * extent.z; }

// A device's address is the real one with a bit that no process can map.
#define DEVICE_BIT ((uintptr_t)1 << 54)
static inline int is_on_device(void *address) { return !!((uintptr_t)address & DEVICE_BIT); }
static inline void *other_side(void *address) { return (void *)((uintptr_t)address ^ DEVICE_BIT); }
