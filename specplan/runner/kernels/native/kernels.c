/* The entry points. Python checks every shape and owns every buffer; `scratch` is uninitialised. */
#include "linear.h"

#include "attention.h"

typedef struct {
    const float *weight; /* NULL: no norm */
    float epsilon;
} Norm;

/* A Llama-like layer: the fields of fused.Layer. */
typedef struct {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Heads heads;
    Matrix qkv, out, gate_up, down; /* gate_up and down are empty when the layer has experts */
} Layer;

static void normalize(const Norm *norm, const float *x, int64_t size, float *y) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < size; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / size + norm->epsilon);
    for (int64_t i = 0; i < size; i++) y[i] = x[i] * scale * norm->weight[i];
}

/* y = or += x times the matrix, x normalised first if there is a norm. */
static void project(const Matrix *matrix, const Norm *norm, const float *x, int64_t rows, float *staged,
                    float *y, int accumulate) {
    int64_t inputs = matrix->inputs;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows; row++) {
        float normed[norm ? inputs : 1];
        if (norm) normalize(norm, x + row * inputs, inputs, normed);
        stage(norm ? normed : x + row * inputs, row, rows, inputs, staged);
    }
    multiply(matrix, staged, rows, y, accumulate);
#pragma omp barrier
}

/* Rotate each token's queries and keys in place, and write its keys and values to the cache. */
static void rotate_and_store(const Layer *layer, const Layout *layout, const Cache *cache,
                             const float *cosines, const float *sines, float *qkv) {
    const Heads *heads = &layer->heads;
    int64_t dim = heads->dim, half = dim / 2;
#pragma omp for schedule(static)
    for (int64_t token = 0; token < layout->tokens; token++) {
        int64_t place = layout->real ? layout->real[token] : token, row = place / layout->width;
        int64_t slot = layout->start[row] + layout->block - layout->width + place % layout->width;
        const float *c = cosines + token * dim, *s = sines + token * dim + half; /* the unnegated half */
        for (int64_t head = 0; head < heads->heads + heads->kv_heads; head++) {
            float *x = qkv + token * layer->qkv.outputs + head * dim;
            const Norm *norm = head < heads->heads ? &layer->query_norm : &layer->key_norm;
            if (norm->weight) normalize(norm, x, dim, x);
            for (int64_t d = 0; d < half; d++) {
                float first = x[d], second = x[d + half];
                x[d] = first * c[d] - second * s[d];
                x[d + half] = second * c[d] + first * s[d];
            }
            if (head < heads->heads) continue;
            int64_t at =
                cache_offset(cache, heads, layout->first_row + row, head - heads->heads) + slot * dim;
            memcpy(cache->keys + at, x, dim * sizeof(float));
            memcpy(cache->values + at, x + heads->kv_heads * dim, dim * sizeof(float));
        }
    }
}

/* x += down(silu(gate) * up), where `wide` is [rows][gate, up]. */
static void gate_and_project(const Matrix *down, float *wide, int64_t rows, float *staged, float *x) {
    int64_t size = down->inputs;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows; row++) {
        float *gate = wide + 2 * row * size, *up = gate + size;
#pragma omp simd
        for (int64_t i = 0; i < size; i++) {
            float small = decay(-fabsf(gate[i]));
            gate[i] *= up[i] * (gate[i] < 0 ? small : 1) / (1 + small);
        }
        stage(gate, row, rows, size, staged);
    }
    multiply(down, staged, rows, x, 1);
}

/* scratch: [rows][inputs + LINE] */
void linear(const Matrix *matrix, const float *x, int64_t rows, float *y, float *scratch, int threads) {
#pragma omp parallel num_threads(threads)
    project(matrix, NULL, x, rows, scratch, y, 0);
}

void attention(const Heads *heads, const Layout *layout, const Cache *cache, const float *queries, float *out,
               int threads) {
#pragma omp parallel num_threads(threads)
    attend_all(heads, layout, cache, queries, heads->heads * heads->dim, out);
}

/* y[pair] = x[pair / repeats] times the matrix that routes[pair] names. Each matrix in use is read once.
 * places: [pairs]. scratch: [pairs][inputs + LINE + outputs]. Returns 0 if a route names no matrix. */
int routed_linear(const Matrix *matrices, int64_t count, const int64_t *routes, int64_t pairs, const float *x,
                  int64_t repeats, float *y, int64_t *places, float *scratch, int threads) {
    int64_t inputs = matrices->inputs, outputs = matrices->outputs, first[count], rows[count];
    memset(rows, 0, sizeof rows);
    for (int64_t pair = 0; pair < pairs; pair++) {
        if (routes[pair] < 0 || routes[pair] >= count) return 0;
        places[pair] = rows[routes[pair]]++;
    }
    for (int64_t m = 0; m < count; m++) first[m] = m ? first[m - 1] + rows[m - 1] : 0;
    int64_t lines = round_up(inputs, LINE);
    float *staged = scratch, *sorted = scratch + pairs * lines;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (int64_t pair = 0; pair < pairs; pair++) {
            int64_t m = routes[pair];
            stage(x + pair / repeats * inputs, places[pair], rows[m], inputs, staged + first[m] * lines);
        }
        for (int64_t m = 0; m < count; m++)
            if (rows[m])
                multiply(matrices + m, staged + first[m] * lines, rows[m], sorted + first[m] * outputs, 0);
#pragma omp barrier
#pragma omp for schedule(static)
        for (int64_t pair = 0; pair < pairs; pair++)
            memcpy(y + pair * outputs, sorted + (first[routes[pair]] + places[pair]) * outputs,
                   outputs * sizeof *y);
    }
    return 1;
}

/* Updates x [tokens][hidden] in place. Attention takes `inputs`, or the norm of x if they are NULL.
 * scratch: three parts of [tokens][widest], which is the largest input or output of a matrix, plus LINE. */
void decoder_layer(const Layer *layer, const Layout *layout, const Cache *cache, const float *cosines,
                   const float *sines, const float *inputs, float *x, float *scratch, int64_t widest,
                   int threads) {
    int64_t tokens = layout->tokens;
    float *staged = scratch, *wide = staged + tokens * widest, *mixed = wide + tokens * widest;
#pragma omp parallel num_threads(threads)
    {
        project(&layer->qkv, inputs ? NULL : &layer->attention_norm, inputs ? inputs : x, tokens, staged,
                wide, 0);
        rotate_and_store(layer, layout, cache, cosines, sines, wide);
        attend_all(&layer->heads, layout, cache, wide, layer->qkv.outputs, mixed);
        project(&layer->out, NULL, mixed, tokens, staged, x, 1);
        if (layer->down.panels) {
            project(&layer->gate_up, &layer->mlp_norm, x, tokens, staged, wide, 0);
            gate_and_project(&layer->down, wide, tokens, staged, x);
        }
    }
}
