// What this build may use. It follows from the compiler's flags, except under MODELKILN_SIMDE,
// where the tests define MK_VECTOR_BITS and MK_VNNI to run a tier that their machine lacks.
#pragma once

#if defined(MODELKILN_SIMDE)
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define MK_X86 1
#define MK_AVX2 1

#elif defined(__x86_64__)
#include <immintrin.h>
#define MK_X86 1
#if defined(__AVX512BW__)
#define MK_VECTOR_BITS 512
#elif defined(__AVX__)
#define MK_VECTOR_BITS 256
#else
#define MK_VECTOR_BITS 128
#endif
#if defined(__AVX2__)
#define MK_AVX2 1  // with FMA and F16C
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define MK_VNNI 1
#endif

#elif defined(__aarch64__)
#include <arm_neon.h>
#define MK_ARM 1
#define MK_VECTOR_BITS 128

#else
#error "The CPU runner is written for x86-64 and aarch64."
#endif

#define MK_INLINE inline __attribute__((always_inline))
#define MK_NOINLINE __attribute__((noinline))
#if defined(MODELKILN_SIMDE)
#define MK_UNROLL _Pragma("GCC unroll 1")  // unrolled, its expansions take minutes to compile
#else
#define MK_UNROLL _Pragma("GCC unroll 16")
#endif

// Hides a vector's value from the optimiser, which would otherwise regroup a chain of integer
// additions into a tree that no longer fits the registers.
#if defined(MODELKILN_SIMDE)
#define MK_KEEP(vector) (void)(vector)
#elif MK_X86
#define MK_KEEP(vector) asm volatile("" : "+v"(vector))
#else
#define MK_KEEP(vector) asm volatile("" : "+w"(vector))
#endif
