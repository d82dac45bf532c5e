// What compiled kernels and the worker, which runs them, know of each other.
#pragma once

struct uint3 { unsigned x, y, z; };

namespace sim {

using Word = unsigned long long;

struct Kernel {
  // A letter a parameter: r(ead-only pointer), w(ritable pointer), v(alue), or ? if not 8 bytes.
  const char* parameters;
  int max_threads;
  void (*run)(const Word* arguments);
};

enum class Shuffle { index, up, down, butterfly };

void* dynamic_shared();
[[noreturn]] void trap(const char* cause);

// Memory. A `room` is the bytes left in a local array, where the compiler can tell.
void* copy_bytes(void* to, const void* from, Word size);
void* fill_bytes(void* to, int byte, Word size);
void move(void* to, const void* from, int size, Word room);
void begin_atomic(void* old, const void* address, int size, bool swaps);
void end_atomic(void* address, const void* value, int size);
bool is_shared(const void* address);
float flushed(float x);
void fence();
void copy_async(void* shared, const void* global, int size);
void commit_copies();
void wait_copies(int groups_left);

// Threads. A barrier gives the number of threads that vote yes.
int barrier(int site, bool vote);
void sync_warp(unsigned mask);
unsigned ballot(unsigned mask, bool vote);
Word shuffle(unsigned mask, Word value, Shuffle mode, int operand, int width);
void mma(double* c, const double* a, const double* b, int elements_per_word);
void load_matrices(void* fragment, const void* row, int count, bool transposed);

// Conversions. arithmetic.h declares the rest of special.h.
float from_half_bits(unsigned short bits);
unsigned short to_half_bits(float x);
float toward_zero(long double x);

}  // namespace sim
