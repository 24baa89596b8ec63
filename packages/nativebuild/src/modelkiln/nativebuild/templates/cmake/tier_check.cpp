// Uses an instruction of each feature that is on. A compiler may accept a tier's flags although
// its headers lack the intrinsics, or its assembler the instructions.

#if defined(__x86_64__)
#include <immintrin.h>

__m128i sse2(__m128i a) { return _mm_madd_epi16(a, a); }
#ifdef __AVX__
__m256 avx(__m256 a) { return _mm256_add_ps(a, a); }
#endif
#ifdef __AVX2__
__m256i avx2(__m256i a) { return _mm256_maddubs_epi16(a, a); }
__m256 fma_f16c(__m256 a, __m128i half) { return _mm256_fmadd_ps(a, a, _mm256_cvtph_ps(half)); }
#endif
#ifdef __AVXVNNI__
__m256i avxvnni(__m256i a) { return _mm256_dpbusd_avx_epi32(a, a, a); }
#endif
#ifdef __AVX512F__
__m512i avx512(__m512i a) { return _mm512_mullo_epi64(a, _mm512_maddubs_epi16(a, a)); }
#endif
#ifdef __AVX512VNNI__
__m512i avx512vnni(__m512i a) { return _mm512_dpbusd_epi32(a, a, a); }
#endif

#elif defined(__aarch64__)
#include <arm_neon.h>

float32x4_t neon(float32x4_t a) { return vfmaq_f32(a, a, a); }
#ifdef __ARM_FEATURE_DOTPROD
int32x4_t dotprod(int32x4_t sum, int8x16_t a) { return vdotq_s32(sum, a, a); }
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
int32x4_t i8mm(int32x4_t sum, int8x16_t a) { return vmmlaq_s32(sum, a, a); }
#endif
#endif
