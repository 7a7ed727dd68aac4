// The workspace of an exported CPU kernel. Blocks are kept for later calls, since new memory would
// page-fault. In a process that has TVM's runtime, loading the library puts TVM's in its place.

#include <pthread.h>
#include <stdlib.h>

#include "library.h"

enum { ALIGNMENT = 256 };

// It lies in the ALIGNMENT bytes before the memory.
typedef struct Block {
  struct Block* next;
  size_t bytes;
} Block;

static Block* idle;  // The smallest first.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Block** first_of_at_least(size_t bytes) {
  Block** place = &idle;
  while (*place && (*place)->bytes < bytes) place = &(*place)->next;
  return place;
}

static void* take(int device_type, int device, uint64_t bytes, int code, int bits) {
  bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  pthread_mutex_lock(&lock);
  Block** place = first_of_at_least(bytes);
  // If all are too small, one makes way, so that there are never more than were in use at once.
  if (!*place) place = &idle;
  Block* block = *place;
  if (block) *place = block->next;
  pthread_mutex_unlock(&lock);
  if (!block || block->bytes < bytes) {
    free(block);
    if (!(block = aligned_alloc(ALIGNMENT, ALIGNMENT + bytes))) return 0;
    block->bytes = bytes;
  }
  return (char*)block + ALIGNMENT;
}

static int give_back(int device_type, int device, void* memory) {
  Block* block = (Block*)((char*)memory - ALIGNMENT);
  pthread_mutex_lock(&lock);
  Block** place = first_of_at_least(block->bytes);
  block->next = *place;
  *place = block;
  pthread_mutex_unlock(&lock);
  return 0;
}

EXPORTED void* __TVMBackendAllocWorkspace = take;
EXPORTED void* __TVMBackendFreeWorkspace = give_back;

static void hold(void) { pthread_mutex_lock(&lock); }
static void release(void) { pthread_mutex_unlock(&lock); }

// So that a child never inherits the lock from a thread that it lacks.
__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(hold, release, release);
}
