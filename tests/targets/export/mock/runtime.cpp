// Runs each launch at once, a block at a time, with a fiber for each thread.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "interface.h"

// The test owns the stream, and sets and reads these.
struct CUstream_st {
  long allocations_left, launches_left, is_capturing, blocks_held, waits, most_shared;
};
using Stream = CUstream_st*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost = 2 };

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace {
constexpr int STACK = 1 << 16;
ucontext_t scheduler, fibers[1024];
char stacks[1024][STACK];
unsigned current, running;
void (*caller)(void*, void**);
void *code, **words, *allowed_kernel;
size_t allowed_bytes;

void fiber() {
  caller(code, words);
  running--;
  for (;;) sim::barrier(0, false);
}

uint3 place(unsigned n, uint3 size) {
  return {n % size.x, n / size.x % size.y, n / size.x / size.y};
}
}  // namespace

int sim::barrier(int, bool) { return swapcontext(fibers + current, &scheduler); }
void sim::move(void* to, const void* from, int size, Word) { memcpy(to, from, size); }
void sim::begin_atomic(void* old, const void* at, int size, bool) { memcpy(old, at, size); }
void sim::end_atomic(void* at, const void* value, int size) { memcpy(at, value, size); }
void sim::copy_async(void* to, const void* from, int size) { memcpy(to, from, size); }
void sim::commit_copies() {}
void sim::wait_copies(int) {}

// The byte after a block shows whether it was large enough.
cudaError_t cudaMallocAsync(void** block, size_t bytes, Stream stream) {
  if (!stream->allocations_left--) return cudaErrorMemoryAllocation;
  char* start = (char*)memset(malloc(bytes + 17), 0x7f, bytes + 17);
  *(size_t*)start = bytes;
  *block = start + 16;
  stream->blocks_held++;
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* block, Stream stream) {
  char* start = (char*)block - 16;
  const bool is_intact = start[16 + *(size_t*)start] == 0x7f;
  free(start);
  stream->blocks_held--;
  return is_intact ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, Stream) {
  memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(Stream stream, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatus(stream->is_capturing);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(Stream stream) {
  stream->waits++;
  return stream->is_capturing ? cudaErrorInvalidValue : cudaSuccess;
}

cudaError_t allow_shared(void* kernel, int bytes) {
  allowed_kernel = kernel, allowed_bytes = bytes;
  return cudaSuccess;
}

cudaError_t run_grid(void (*call)(void*, void**), void* kernel, void** arguments,
                     const unsigned* grid, const unsigned* block, size_t shared, Stream stream) {
  gridDim = {grid[0], grid[1], grid[2]}, blockDim = {block[0], block[1], block[2]};
  const unsigned blocks = grid[0] * grid[1] * grid[2], threads = block[0] * block[1] * block[2];
  if (!stream->launches_left-- || !blocks) return cudaErrorInvalidValue;
  if (shared > (kernel == allowed_kernel ? allowed_bytes : 48 << 10)) return cudaErrorInvalidValue;
  if (long(shared) > stream->most_shared) stream->most_shared = shared;
  caller = call, code = kernel, words = arguments;
  for (unsigned n = 0; n < blocks; n++) {
    blockIdx = place(n, gridDim);
    for (running = 0; running < threads; running++) {
      getcontext(fibers + running);
      fibers[running].uc_stack = {stacks[running], 0, STACK};
      makecontext(fibers + running, fiber, 0);
    }
    while (running)
      for (current = 0; current < threads; current++) {
        threadIdx = place(current, blockDim);
        swapcontext(&scheduler, fibers + current);
      }
  }
  return cudaSuccess;
}
