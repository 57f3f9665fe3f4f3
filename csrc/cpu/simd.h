// All that differs between instruction sets: the width of a vector, the registers to spend, and four instructions.
#pragma once

#include <cstdint>

using Half = uint16_t;  // the bits of an IEEE fp16

#if defined(__AVX512F__)
#include <immintrin.h>

using Vector = __m512;
constexpr int TILE_ROWS = 8;  // 16 sums of 32 registers; the rows' addresses fill the integer registers first
inline Vector splat(float value) { return _mm512_set1_ps(value); }
inline Vector widen(const Half* values) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)values)); }
inline Vector multiply_add(Vector a, Vector b, Vector sum) { return _mm512_fmadd_ps(a, b, sum); }
inline void relax() { _mm_pause(); }

#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>

using Vector = __m256;
constexpr int TILE_ROWS = 3;  // 12 sums, 3 inputs and a weight fill the 16 registers
inline Vector splat(float value) { return _mm256_set1_ps(value); }
inline Vector widen(const Half* values) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)values)); }
inline Vector multiply_add(Vector a, Vector b, Vector sum) { return _mm256_fmadd_ps(a, b, sum); }
inline void relax() { _mm_pause(); }

#elif defined(__aarch64__)
#include <arm_neon.h>

using Vector = float32x4_t;
constexpr int TILE_ROWS = 3;  // 24 sums, 3 inputs and a weight, of 32 registers
inline Vector splat(float value) { return vdupq_n_f32(value); }
inline Vector widen(const Half* values) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(values))); }
inline Vector multiply_add(Vector a, Vector b, Vector sum) { return vfmaq_f32(sum, a, b); }
inline void relax() { asm volatile("yield"); }

#else
#error "the cpu kernels need AVX-512, AVX2 with FMA and F16C, or 64-bit NEON"
#endif

constexpr int LANES = sizeof(Vector) / sizeof(float);
