/* The scratch memory that kernels ask for. A block only grows, so they soon fit every call. */
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

struct Block {
  Block *next;
  size_t bytes;
  int is_taken;
  _Alignas(ALIGNMENT) char data[];
};

_Thread_local Block **own_blocks;
int is_poisoning;

void poison(void *memory, size_t bytes) { memset(memory, 0xFF, bytes); }

static void *take(int device_type, int device, uint64_t bytes, int type_code, int bits) {
  Block **link = own_blocks;
  while (*link && (*link)->is_taken) link = &(*link)->next;
  if (!*link || (*link)->bytes < bytes) {
    Block *larger = allocate(sizeof(Block) + bytes);
    if (!larger) return NULL;
    *larger = (Block){.next = *link ? (*link)->next : NULL, .bytes = bytes};
    free(*link);
    *link = larger;
  }
  (*link)->is_taken = 1;
  if (is_poisoning) poison((*link)->data, bytes);
  return (*link)->data;
}

static int give_back(int device_type, int device, void *data) {
  ((Block *)((char *)data - offsetof(Block, data)))->is_taken = 0;
  return 0;
}

void blocks_free(Block **blocks) {
  for (Block *first; (first = *blocks); free(first)) *blocks = first->next;
}

void *__TVMBackendAllocWorkspace = take, *__TVMBackendFreeWorkspace = give_back;
