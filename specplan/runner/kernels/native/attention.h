/* Attention over the cache, by online softmax. Each sequence reads only its own context, or its window.
 *
 * A query is one head of one token. A tile of the queries that share a KV head reads its keys once, a chunk
 * at a time. The context is cut into segments at fixed places, and their results are merged in order, so the
 * output is the same whatever the number of tokens or of threads.
 */
#include <float.h>
#include <math.h>
#include <omp.h>
#include <stdlib.h>

/* A block of queries by a chunk of keys fills the vector registers. QUERY_TILE is ops.TILE_ROWS. */
enum { QUERY_TILE = 128, BLOCK = 6, VECTORS = TILE_ROWS / 3, CHUNK = VECTORS * LANES, SEGMENT = 256 };

/* This many perfect shuffles transpose a square of vectors. */
enum { SHUFFLES = __builtin_ctz(LANES) };

#define ALIGNED __attribute__((aligned(64)))

/* The fields of layout.PassLayout. */
typedef struct {
    const int64_t *start;         /* [rows] */
    const uint8_t *sees;          /* [width][block] */
    const int64_t *offsets;       /* [block] */
    const int64_t *real, *source; /* its packing, or NULL */
    int64_t first_row, rows, width, block, tokens;
} Layout;

typedef struct {
    float *keys, *values; /* [all rows][kv_heads][capacity][dim] */
    int64_t capacity;
} Cache;

typedef struct {
    int64_t heads, kv_heads, dim, window; /* a window of 0 is none */
    float scale;
} Heads;

/* exp(x) for x <= 0, to about 2e-7, in a form that vectorises. NaN stays NaN. */
INLINE float decay(float x) {
    float bounded = x < -87.0f ? -87.0f : x;
    union {
        float value;
        uint32_t bits;
    } power = {bounded * 1.44269504f + 12582912.0f}; /* rounds */
    float n = power.value - 12582912.0f, r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    float series =
        1 + r * (1 + r * (0.5f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * (1 / 720.0f))))));
    power.bits = (power.bits + 127) << 23;
    return x < -87.0f ? 0 : series * power.value;
}

/* Which packed token is at a place in [rows][width]; -1 for padding. */
INLINE int64_t token_at(const Layout *layout, int64_t place) {
    if (!layout->real) return place;
    return layout->real[layout->source[place]] == place ? layout->source[place] : -1;
}

INLINE int64_t cache_offset(const Cache *cache, const Heads *heads, int64_t row, int64_t kv_head) {
    return (row * heads->kv_heads + kv_head) * cache->capacity * heads->dim;
}

/* Whether the pass's token `j` sees the key that lies `place` slots after the settled ones. */
INLINE int visible(const Layout *layout, int64_t window, int64_t j, int64_t place) {
    if (place >= 0 && !layout->sees[j * layout->block + place]) return 0;
    int64_t own = layout->offsets[layout->block - layout->width + j];
    return !window || own - (place < 0 ? place : layout->offsets[place]) < window;
}

typedef struct {
    float *keys, *values, *next_keys, *next_values; /* of its KV head, and of the one after */
    int64_t start, oldest, count, dim, padded;      /* `padded` is `dim` in whole chunks */
    int64_t token[QUERY_TILE];                      /* each query's place among the pass's `width` */
    const float *query[QUERY_TILE];
    float *out[QUERY_TILE];
} Tile;

/* One query's running softmax. They lie `softmax_bytes` apart. */
typedef struct {
    float largest;
    ALIGNED float totals[LANES], sums[];
} Softmax;

INLINE int64_t softmax_bytes(int64_t padded) { return sizeof(Softmax) + padded * sizeof(float); }
INLINE Softmax *nth(Softmax *first, int64_t n, int64_t padded) {
    return (Softmax *)((char *)first + n * softmax_bytes(padded));
}

/* The next chunk is fetched all through the work on this one, so that memory is never idle. */
typedef struct {
    uintptr_t keys, values, step;
} Ahead;

INLINE void fetch(Ahead *ahead) {
    __builtin_prefetch((const void *)ahead->keys);
    __builtin_prefetch((const void *)ahead->values);
    ahead->keys += ahead->step, ahead->values += ahead->step;
}

/* Copy `count` keys to [dim][CHUNK], so that one vector holds the same element of many keys. */
INLINE void transpose(const float *keys, int64_t count, int64_t dim, float *columns, Ahead *ahead) {
    int64_t whole = dim / LANES * LANES;
    for (int64_t s = 0; s < CHUNK; s += LANES)
        for (int64_t d = 0; d < whole; d += LANES) {
            floats a[LANES], b[LANES];
            UNROLLED (i, LANES) a[i] = *(const floats *)(keys + MIN(s + i, count - 1) * dim + d);
            UNROLLED (round, SHUFFLES) {
                UNROLLED (i, LANES / 2) ZIP(a[i], a[i + LANES / 2], b[2 * i], b[2 * i + 1]);
                UNROLLED (i, LANES) a[i] = b[i];
                fetch(ahead), fetch(ahead);
            }
            UNROLLED (i, LANES) *(floats *)(columns + (d + i) * CHUNK + s) = a[i];
        }
    for (int64_t d = whole; d < dim; d++)
        for (int64_t s = 0; s < CHUNK; s++) columns[d * CHUNK + s] = keys[MIN(s, count - 1) * dim + d];
}

typedef struct {
    float *at;
    int64_t stride;
} Rows;

/* `height` is a constant wherever this is inlined, which keeps the sums in registers. */
INLINE void accumulate_block(int height, Rows x, Rows matrix, int64_t depth, Rows y, int add, Ahead *ahead) {
    floats sums[BLOCK][VECTORS];
    UNROLLED (r, height)
        UNROLLED (v, VECTORS) sums[r][v] = add ? ((floats *)(y.at + r * y.stride))[v] : (floats){0};
    for (int64_t k = 0; k < depth; k++, x.at++, matrix.at += matrix.stride) {
        fetch(ahead);
        UNROLLED (r, height)
            UNROLLED (v, VECTORS) sums[r][v] += ((floats *)matrix.at)[v] * x.at[r * x.stride];
    }
    UNROLLED (r, height)
        UNROLLED (v, VECTORS) ((floats *)(y.at + r * y.stride))[v] = sums[r][v];
}

/* y [count][CHUNK] = or += x [count][depth] times matrix [depth][CHUNK]. */
static Ahead accumulate(int64_t count, Rows x, Rows matrix, int64_t depth, Rows y, int add, Ahead ahead) {
    for (int64_t blocks = (count + BLOCK - 1) / BLOCK; blocks; blocks--) {
        int64_t height = count / blocks;
#define OF(n) (height == n ? accumulate_block(n, x, matrix, depth, y, add, &ahead) : (void)0)
        OF(1), OF(2), OF(3), OF(4), OF(5), OF(6);
        count -= height, x.at += height * x.stride, y.at += height * y.stride;
    }
    return ahead;
}

/* Turn one query's scores into weights, and bring its softmax to the same largest score. */
INLINE void weigh(float *restrict scores, Softmax *restrict softmax, int64_t padded) {
    int higher = 0;
    for (int s = 0; s < CHUNK; s++) higher |= scores[s] > softmax->largest;
    if (higher) {
        float largest = softmax->largest;
#pragma omp simd reduction(max : largest)
        for (int s = 0; s < CHUNK; s++) largest = scores[s] > largest ? scores[s] : largest;
        float fade = decay(softmax->largest - largest);
        softmax->largest = largest;
        *(floats *)softmax->totals *= fade;
        for (int64_t d = 0; d < padded; d += LANES) *(floats *)(softmax->sums + d) *= fade;
    }
#pragma omp simd
    for (int s = 0; s < CHUNK; s++) scores[s] = decay(scores[s] - softmax->largest);
    UNROLLED (v, VECTORS) *(floats *)softmax->totals += ((floats *)scores)[v];
}

static void clear(const Tile *tile, Softmax *softmaxes) {
    memset(softmaxes, 0, tile->count * softmax_bytes(tile->padded));
    for (int64_t q = 0; q < tile->count; q++) nth(softmaxes, q, tile->padded)->largest = -FLT_MAX;
}

/* Fill `softmaxes` from the segment of keys that begins at `from`. */
static void attend_segment(const Heads *heads, const Layout *layout, const Tile *tile, int64_t from,
                           Softmax *softmaxes) {
    int64_t dim = tile->dim, padded = tile->padded, count = tile->count, window = heads->window;
    int64_t end = tile->start + layout->block;
    if (!count) return;
    int64_t fetches = 2 * SHUFFLES * VECTORS * (dim / LANES) + (count + BLOCK - 1) / BLOCK * (dim + padded);
    ALIGNED float queries[count][dim], scores[count][CHUNK], columns[dim * CHUNK], widened[CHUNK][padded];
    for (int64_t q = 0; q < count; q++)
        for (int64_t d = 0; d < dim; d++) queries[q][d] = tile->query[q][d] * heads->scale;
    if (padded > dim) memset(widened, 0, sizeof widened);
    clear(tile, softmaxes);
    for (int64_t at = MAX(from, tile->oldest); at < MIN(from + SEGMENT, end); at += CHUNK) {
        int last = at + CHUNK >= end;
        int64_t keys = MIN(CHUNK, end - at), next = (last ? tile->oldest : at + CHUNK) * dim;
        Ahead ahead = {(uintptr_t)((last ? tile->next_keys : tile->keys) + next),
                       (uintptr_t)((last ? tile->next_values : tile->values) + next),
                       (CHUNK * dim * sizeof(float) + fetches - 1) / fetches};
        transpose(tile->keys + at * dim, keys, dim, columns, &ahead);
        ahead = accumulate(count, (Rows){queries[0], dim}, (Rows){columns, CHUNK}, dim,
                           (Rows){scores[0], CHUNK}, 0, ahead);

        int64_t seen_by_all = window && end - at > window ? 0 : MAX(tile->start - at, 0);
        for (int64_t q = 0; q < count; q++) {
            for (int64_t s = seen_by_all; s < CHUNK; s++)
                if (s >= keys || !visible(layout, window, tile->token[q], at + s - tile->start))
                    scores[q][s] = -INFINITY;
            weigh(scores[q], nth(softmaxes, q, padded), padded);
        }

        float *values = tile->values + at * dim;
        if (padded > dim) {
            for (int64_t s = 0; s < keys; s++) memcpy(widened[s], values + s * dim, dim * sizeof(float));
            values = widened[0];
        }
        for (int64_t d = 0; d < padded; d += CHUNK) {
            Rows sums = {softmaxes->sums + d, softmax_bytes(padded) / sizeof(float)};
            ahead =
                accumulate(count, (Rows){scores[0], CHUNK}, (Rows){values + d, padded}, keys, sums, 1, ahead);
        }
    }
}

static void merge(Softmax *restrict all, const Softmax *restrict part, int64_t padded) {
    float largest = MAX(all->largest, part->largest);
    float old = decay(all->largest - largest), new = decay(part->largest - largest);
    all->largest = largest;
    for (int s = 0; s < LANES; s++) all->totals[s] = all->totals[s] * old + part->totals[s] * new;
    for (int64_t d = 0; d < padded; d++) all->sums[d] = all->sums[d] * old + part->sums[d] * new;
}

/* Tiles are numbered by sequence, then by KV head. `each` of them hold one KV head's queries. */
static void find_tile(const Heads *heads, const Layout *layout, const Cache *cache, const float *queries,
                      int64_t stride, float *out, int64_t number, int64_t each, Tile *tile) {
    int64_t group = heads->heads / heads->kv_heads, dim = heads->dim, window = heads->window;
    int64_t kv_head = number / each % heads->kv_heads, row = number / each / heads->kv_heads;
    int64_t offset = cache_offset(cache, heads, layout->first_row + row, kv_head);
    int64_t first = number % each * QUERY_TILE;
    tile->keys = cache->keys + offset, tile->next_keys = tile->keys + cache->capacity * dim;
    tile->values = cache->values + offset, tile->next_values = tile->values + cache->capacity * dim;
    tile->start = layout->start[row], tile->count = 0, tile->dim = dim, tile->padded = round_up(dim, CHUNK);
    tile->oldest = window ? MAX(tile->start - window, 0) / CHUNK * CHUNK : 0;
    for (int64_t q = first; q < MIN(first + QUERY_TILE, layout->width * group); q++) {
        int64_t token = token_at(layout, row * layout->width + q / group), head = kv_head * group + q % group;
        if (token < 0) continue;
        tile->token[tile->count] = q / group;
        tile->query[tile->count] = queries + token * stride + head * dim;
        tile->out[tile->count++] = out + (token * heads->heads + head) * dim;
    }
}

/* Queries lie `stride` apart; out is [tokens][heads][dim]. Called by every thread of a parallel region. */
static void attend_all(const Heads *heads, const Layout *layout, const Cache *cache, const float *queries,
                       int64_t stride, float *out) {
    int64_t rows = layout->width * heads->heads / heads->kv_heads, padded = round_up(heads->dim, CHUNK);
    int64_t each = (rows + QUERY_TILE - 1) / QUERY_TILE, tiles = layout->rows * heads->kv_heads * each;
    int64_t height = MIN(rows, QUERY_TILE), bytes = height * softmax_bytes(padded), segments = 0;
    for (int64_t row = 0; row < layout->rows; row++)
        segments = MAX(segments, (layout->start[row] + layout->block + SEGMENT - 1) / SEGMENT);
    ALIGNED char room[2][bytes];
    Softmax *all = (Softmax *)room[0], *parts = NULL;
    Tile tile;
    /* A few tiles that do not divide among the threads are shared out by segment. */
    if (segments > 1 && tiles % omp_get_num_threads() && tiles < 8 * omp_get_num_threads()) {
#pragma omp single copyprivate(parts)
        parts = aligned_alloc(64, round_up(tiles * segments * bytes, 64));
    }
    if (parts) {
#pragma omp for schedule(static)
        for (int64_t part = 0; part < tiles * segments; part++) {
            find_tile(heads, layout, cache, queries, stride, out, part / segments, each, &tile);
            attend_segment(heads, layout, &tile, part % segments * SEGMENT,
                           nth(parts, part * height, padded));
        }
    }
#pragma omp for schedule(static)
    for (int64_t number = 0; number < tiles; number++) {
        find_tile(heads, layout, cache, queries, stride, out, number, each, &tile);
        clear(&tile, all);
        for (int64_t at = tile.oldest / SEGMENT; at * SEGMENT < tile.start + layout->block; at++) {
            Softmax *part =
                parts ? nth(parts, (number * segments + at) * height, padded) : (Softmax *)room[1];
            if (!parts) attend_segment(heads, layout, &tile, at * SEGMENT, part);
            for (int64_t q = 0; q < tile.count; q++) merge(nth(all, q, padded), nth(part, q, padded), padded);
        }
        for (int64_t q = 0; q < tile.count; q++) {
            const Softmax *softmax = nth(all, q, padded);
            float scale = 1 / SUM_LANES(*(const floats *)softmax->totals);
            for (int64_t d = 0; d < tile.dim; d++) tile.out[q][d] = softmax->sums[d] * scale;
        }
    }
#pragma omp master
    free(parts);
}
