// Written by tilewright, in export format 1.
// "8x16:16x4"
// "matmul"
// "a f32[8,16] strides [16,1]"
// "b f32[16,4] strides [4,1]"
// "out f32[8,4] strides [4,1]"
// For cpu-avx2. Link the object file and -lm; for threads, build with -fopenmp.
#ifndef TW_OLD_FORMAT
#define TW_OLD_FORMAT 1
#include <stddef.h>
#include <stdint.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#ifndef TILEWRIGHT_COMMON_1
#define TILEWRIGHT_COMMON_1
enum {
  TILEWRIGHT_OK = 0,
  TILEWRIGHT_BAD_POINTER = 1,   /* null or misaligned */
  TILEWRIGHT_BAD_SIZE = 2,      /* a size or a count breaks a requirement */
  TILEWRIGHT_WRONG_MACHINE = 3, /* no processor or device that can run this code */
  TILEWRIGHT_LAUNCH_FAILED = 4  /* the driver refused; earlier launches may have run */
};
static inline int64_t tilewright_divide(int64_t a, int64_t b) { return a / b - (a % b < 0); }
static inline int64_t tilewright_remainder(int64_t a, int64_t b) { return (a % b + b) % b; }
static inline int64_t tilewright_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tilewright_max(int64_t a, int64_t b) { return a < b ? b : a; }
static inline uint64_t tilewright_aligned(uint64_t n) {
  return (n + 255) / 256 * 256;
}
/* A shift and a multiplier that stand in for a division. */
static inline int64_t tilewright_magic(int64_t divisor) {
  const int64_t one = 1, worst = (one << 31) / divisor * divisor - 1;
  int64_t shift = 0;
  while (one << shift < divisor) shift++;
  if (one << shift == divisor) return shift << 32;
  shift = 32;
  while (one << shift <= worst * tilewright_remainder(-(one << shift), divisor)) shift++;
  return shift << 32 | ((one << shift) + divisor - 1) / divisor;
}
#endif

#ifdef __cplusplus
extern "C" {
#endif
void tw_old_launch(void *words);

static inline void tw_old_fork(void (*task)(void *, int64_t), void *job, int threads, void *pool) {
  (void)threads, (void)pool;
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  task(job, omp_get_thread_num());
#else
  task(job, 0);
#endif
}

static inline size_t tw_old_workspace_bytes(int threads) {
  return 256 + tilewright_aligned((uint64_t)threads * 128) + tilewright_aligned(threads * tilewright_aligned(0));
}

static inline int tw_old(const void *a_ptr, const void *b_ptr, void *out_ptr, void *workspace, int threads) {
  #ifdef __GNUC__
  if (!__builtin_cpu_supports("avx")) return TILEWRIGHT_WRONG_MACHINE;
  if (!__builtin_cpu_supports("avx2")) return TILEWRIGHT_WRONG_MACHINE;
  if (!__builtin_cpu_supports("bmi")) return TILEWRIGHT_WRONG_MACHINE;
  if (!__builtin_cpu_supports("bmi2")) return TILEWRIGHT_WRONG_MACHINE;
  if (!__builtin_cpu_supports("fma")) return TILEWRIGHT_WRONG_MACHINE;
  #endif
  if (!a_ptr || (uintptr_t)a_ptr % 4) return TILEWRIGHT_BAD_POINTER;
  if (!b_ptr || (uintptr_t)b_ptr % 4) return TILEWRIGHT_BAD_POINTER;
  if (!out_ptr || (uintptr_t)out_ptr % 4) return TILEWRIGHT_BAD_POINTER;
  if (!workspace) return TILEWRIGHT_BAD_POINTER;
  if (threads < 1 || threads > 1024) return TILEWRIGHT_BAD_SIZE;
  const uint64_t cursors = tilewright_aligned((uintptr_t)workspace);
  const uint64_t staging = cursors + tilewright_aligned((uint64_t)threads * 128);
  union { uint64_t whole; double real; } words[11], *next = words;
  next++->whole = (uint64_t)threads;
  next++->whole = (uintptr_t)tw_old_fork;
  next++->whole = 0;
  next++->whole = 1;
  next++->whole = cursors;
  next++->whole = staging;
  next++->whole = tilewright_aligned(0);
  next++->whole = (uintptr_t)a_ptr;
  next++->whole = (uintptr_t)b_ptr;
  next++->whole = (uintptr_t)out_ptr;
  {
    next++->whole = 2LL;
  }
  tw_old_launch(words);
  return TILEWRIGHT_OK;
}
#ifdef __cplusplus
}
#endif
#endif
