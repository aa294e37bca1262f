/* Products of a few float32 rows with a matrix that is read from memory once.
 *
 * Every output is summed in the same order whatever the number of rows, so a token gets the same
 * logits in a verify pass as in a plain step. One of WEIGHT_BF16, WEIGHT_FP16, WEIGHT_FP32 is defined.
 */
#include <stdint.h>
#include <string.h>

/* TILE_ROWS rows take two accumulators each, and leave enough vector registers for the operands. */
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, TILE_ROWS = 12 };
#define WIDEN_FP16(p) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p)))
#define SUM_LANES(v) _mm512_reduce_add_ps(v)
#define ZIPPED _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)
#define ZIP(a, b, low, high)                    \
    low = _mm512_permutex2var_ps(a, ZIPPED, b), \
    high = _mm512_permutex2var_ps(a, _mm512_add_epi32(ZIPPED, _mm512_set1_epi32(8)), b)
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
enum { LANES = 8, TILE_ROWS = 6 };
#define WIDEN_FP16(p) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p)))
static inline float SUM_LANES(__m256 v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}
#define ZIP_HALF(a, b, which) \
    _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), which)
#define ZIP(a, b, low, high) low = ZIP_HALF(a, b, 0x20), high = ZIP_HALF(a, b, 0x31)
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, TILE_ROWS = 12 };
#define WIDEN_FP16(p) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p)))
#define SUM_LANES(v) vaddvq_f32(v)
#define ZIP(a, b, low, high) low = vzip1q_f32(a, b), high = vzip2q_f32(a, b)
#else
#error "needs AVX2 or NEON"
#endif

#ifdef WEIGHT_FP32
typedef float weight;
#else
typedef uint16_t weight;
#endif
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

enum { PANEL = 2 * LANES, LINE = 16, PREFETCH_BYTES = 4096 };

typedef struct {
    const weight *panels; /* [outputs / PANEL, rounded up][inputs][PANEL] */
    const float *bias;    /* [outputs], or NULL */
    int64_t inputs, outputs;
} Matrix;

int panel_width(void) { return PANEL; }

INLINE void widen(const weight *source, floats *low, floats *high) {
#if defined(WEIGHT_BF16) /* Stored with the panel's halves interleaved, so that no shuffle is needed. */
    words pairs = *(const words *)source;
    *low = (floats)(pairs << 16);
    *high = (floats)(pairs & 0xffff0000u);
#elif defined(WEIGHT_FP16)
    *low = (floats)WIDEN_FP16(source);
    *high = (floats)WIDEN_FP16(source + LANES);
#else
    *low = *(const floats *)source;
    *high = *(const floats *)(source + LANES);
#endif
}

/* Rows are split evenly into as few tiles as will hold them. */
INLINE int64_t tile_count(int64_t rows) { return (rows + TILE_ROWS - 1) / TILE_ROWS; }
INLINE int64_t tile_start(int64_t tile, int64_t rows) { return tile * rows / tile_count(rows); }

INLINE int64_t round_up(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

/* Put one row where `multiply` reads it. Each tile is stored as [inputs / LINE][its rows][LINE]: it is read
 * in one stream, and threads that stage different rows never write to the same cache line. */
static void stage(const float *values, int64_t row, int64_t rows, int64_t inputs, float *staged) {
    int64_t tile = ((row + 1) * tile_count(rows) - 1) / rows, first = tile_start(tile, rows);
    int64_t height = tile_start(tile + 1, rows) - first;
    float *line = staged + first * round_up(inputs, LINE) + (row - first) * LINE;
    int64_t k = 0;
    for (; k + LINE <= inputs; k += LINE) memcpy(line + k * height, values + k, LINE * sizeof(float));
    memcpy(line + k * height, values + k, (inputs - k) * sizeof(float));
}

/* `rows` is a constant wherever this is inlined, which keeps the sums in registers. */
INLINE void multiply_tile(int rows, const weight *panel, const float *x, int64_t inputs, uintptr_t ahead,
                          int64_t ahead_step, floats sums[][2]) {
    floats low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
    for (int64_t left = inputs; left > 0; left -= LINE, x += rows * LINE) {
#pragma GCC unroll 1
        for (int64_t k = 0; k < MIN(left, LINE); k++, panel += PANEL, ahead += ahead_step) {
            floats weights_low, weights_high;
            __builtin_prefetch((const void *)ahead, 0, 2);
            if (PANEL * sizeof(weight) > 64) __builtin_prefetch((const void *)(ahead + 64), 0, 2);
            widen(panel, &weights_low, &weights_high);
            UNROLLED (r, rows) {
                low[r] += weights_low * x[r * LINE + k];
                high[r] += weights_high * x[r * LINE + k];
            }
        }
    }
    UNROLLED (r, rows) sums[r][0] = low[r], sums[r][1] = high[r];
}

/* y [rows][outputs] = or += staged x times the matrix. Every thread of a parallel region calls it, and
 * returns without waiting for the others. */
static void multiply(const Matrix *matrix, const float *staged, int64_t rows, float *y, int accumulate) {
    int64_t inputs = matrix->inputs, outputs = matrix->outputs, tiles = tile_count(rows);
    int64_t step_bytes = PANEL * sizeof(weight), panel_bytes = inputs * step_bytes;
#pragma omp for schedule(static) nowait
    for (int64_t column = 0; column < outputs; column += PANEL) {
        const weight *panel = matrix->panels + column * inputs;
        for (int64_t tile = 0; tile < tiles; tile++) {
            int64_t first = tile_start(tile, rows), height = tile_start(tile + 1, rows) - first;
            /* Several tiles share the fetching of the next panel, so that memory is never idle. */
            uintptr_t ahead = (uintptr_t)panel;
            ahead += tiles == 1 ? PREFETCH_BYTES : panel_bytes + tile * panel_bytes / tiles;
            int64_t ahead_step = (step_bytes + tiles - 1) / tiles;
            floats sums[TILE_ROWS][2];
#define TILE(n)                                                                                  \
    if (n <= TILE_ROWS && height == n)                                                           \
        multiply_tile(n, panel, staged + first * round_up(inputs, LINE), inputs, ahead, ahead_step, sums);
            TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
            for (int64_t r = 0; r < height; r++) {
                const float *sum = (const float *)sums[r];
                float *out = y + (first + r) * outputs + column;
                const float *bias = matrix->bias;
                for (int64_t c = 0; c < MIN(PANEL, outputs - column); c++)
                    out[c] = sum[c] + (bias ? bias[column + c] : 0) + (accumulate ? out[c] : 0);
            }
        }
    }
}
