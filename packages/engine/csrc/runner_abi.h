// The C interface between an engine and a runner library.
//
// A runner executes a plan: a list of operations over buffers that hold one line of floats for each
// row of a step. It checks every offset, shape and index that it is handed, reports failure by
// status, and never aborts. A session serves one call at a time.
//
// modelkiln/engine/runners/abi.py mirrors these types. Change MK_ABI_VERSION with either.
#ifndef MODELKILN_RUNNER_ABI_H_
#define MODELKILN_RUNNER_ABI_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  MK_ABI_VERSION = 4,
  MK_PAGE_SLOTS = 32,  // slot s is position s % 32 of page s / 32
  MK_MAX_ANCESTORS = 64,
  MK_MAX_HEAD_SIZE = 256,
  MK_MAX_TOP_K = 64,
  MK_NONE = -1,
};

typedef enum { MK_OK, MK_INVALID, MK_NO_MEMORY, MK_NOT_FINITE, MK_FAILED } mk_status;

typedef struct {
  char message[256];
} mk_error;

// ---- Plans

// MK_Q4 and MK_Q8 are blocks of weights that share a scale. MK_I8 is for the cache.
typedef enum { MK_F32, MK_F16, MK_BF16, MK_Q8, MK_Q4, MK_I8 } mk_type;

// Columns [offset, offset + width) of a buffer. An unused view has buffer MK_NONE.
typedef struct {
  int32_t buffer, offset, width;
} mk_view;

// A quantized tensor's `blocks`. With 0 they are plain: 32 weights, an fp16 scale and the middle
// code for zero. Any other has its size, a power of two from 16 to 256, and perhaps these flags.
enum { MK_BLOCK_SIZE = 0xffff, MK_WIDE_SCALES = 1 << 16, MK_ZERO_POINTS = 1 << 17 };

// `offset` counts bytes into the weights and is a multiple of 64. An unused tensor has no rows.
typedef struct {
  int64_t offset;
  int32_t type, rows, columns, blocks;
} mk_tensor;

// An operation's `out` starts at column 0 of a buffer that it does not read, and the rest of that
// buffer is lost. Only what an earlier operation has written may be read. The `weight` of MK_EMBED,
// MK_POSITION and MK_LINEAR is in panels (plan/layout.h); every other tensor is row-major fp32.
//
// norm(x) is the RMS norm of x times `norm`; with `shift`, that of x less its mean, plus `shift`.
// scaled(x) is `scale` * x; with `cap`, it is `cap` * tanh(`scale` * x).
typedef enum {
  MK_EMBED,      // out = scale * the weight's row for the token, or the embedding that is brought
  MK_HIDDEN_IN,  // out = the hidden states that the row brings
  MK_NORM,       // out = norm(each group of norm.columns values of a) + b; b is optional
  MK_LINEAR,     // out = scaled(activation(weight * norm(a) + bias)) + b; optional: norm, bias, b
  MK_ROTARY,     // out = each head of a, rotated by the tables weight (cosines) and bias (sines)
  MK_ATTENTION,  // stores keys b and values c in the row's slot; out = attention of queries a
  MK_ADD,        // out = a + b
  MK_MULTIPLY,   // out = a * b
  MK_SIGMOID,    // out = sigmoid(a)
  MK_SELECT,     // drops the rows that want nothing from here on; no attention may follow
  MK_TAP,        // appends a to the hidden states of the rows that want them
  MK_POSITION,   // out = the weight's row for the row's first position
  MK_MAP,        // out = scaled(activation(a))
  MK_CONCAT,     // out = a, then b
  MK_TOP_K,      // out = the k largest of softmax(a), descending, then their columns as floats
  MK_OP_KINDS,
} mk_op_kind;

typedef enum { MK_IDENTITY, MK_SILU, MK_GELU_TANH, MK_GELU_ERF, MK_ACTIVATIONS } mk_activation;

enum {
  MK_GATED = 1,        // linear: a panel is 16 gate rows, then 16 up rows: activation(gate) * up
  MK_INT8_INPUT = 2,   // linear with quantized weights: round each 32 inputs (in blocks of 16, each
                       // 16) to int8 first
  MK_INTERLEAVED = 4,  // rotary: pairs are neighbours, not the two halves
};

typedef struct {
  mk_tensor weight, bias, norm, shift;
  mk_view out, a, b, c;
  int32_t kind, flags;
  int32_t activation;    // linear, map
  int32_t head_size;     // rotary, attention
  int32_t window;        // attention: positions seen, the row's own included; 0 for all
  int32_t axis_ends[2];  // rotary: pairs before [0] use position axis 0, then 1 until [1], then 2
  float epsilon;         // norm
  float scale, cap;      // attention's scores are scaled(query . key); a cap of 0 is none
} mk_op;

typedef struct {
  const mk_op* ops;
  const int32_t* buffer_widths;
  const void* weights;  // aligned to 64 bytes; must outlive the session, unless there is a device
  int64_t weight_bytes;
  int32_t op_count, buffer_count;
  mk_view logits;
  int32_t max_rows;    // in one step
  int32_t page_count;  // of the cache; a CPU commits memory as pages are written
  int32_t cache_type;  // MK_F32, MK_F16 or MK_I8
  int32_t threads;
} mk_plan;

// ---- Adapters

enum { MK_LORA_STRIP = 16, MK_LORA_RANKS = 4, MK_MAX_LORA_RANK = 1 << 16 };

// What an adapter adds to `weight * norm(a)` in one linear: up * (scale * (down * norm(a))).
//
// A linear may stand for several modules, so each strip of 16 rows of its panels reads only `depth`
// of the `rank` values that `down` gives. Offsets count bytes into the adapter, in multiples of 64.
typedef struct {
  int64_t down;    // [rank / 4][inputs / 16, rounded up][4 ranks][16 inputs]
  int64_t up;      // [strip][depth][16 rows]
  int64_t starts;  // int32 [strip]: the first value that it reads, or MK_NONE to leave it as it is
  int64_t gains;   // fp32 [strip][16 rows]: then multiply the sum of both, as DoRA does; or MK_NONE
  int32_t type;    // of down and up: MK_F32 or MK_F16
  int32_t rank;    // a multiple of 4; 0 for an operation that the adapter leaves alone
  int32_t depth;
  float scale;
} mk_lora;

// An mk_lora for each operation of the plan, and then what they refer to. Aligned to 8 bytes at
// least. Only through keep_adapter does a runner hold anything of it between steps.
typedef struct {
  const void* data;
  int64_t bytes;
} mk_adapter;

// ---- Steps

enum { MK_WANT_LOGITS = 1, MK_WANT_HIDDEN = 2 };

// A row attends to the first `context` positions of its page table, and then to its ancestors'
// slots. Its own slot is the last of those. Every row's keys are stored before any row attends.
// The caller gives each row a slot of its own: of two rows with one, either may be stored.
typedef struct {
  int32_t token;      // or MK_NONE, with an embedding
  int32_t embedding;  // a line of the step's embeddings, or MK_NONE
  int32_t hidden;     // a line of the step's hidden_in, or MK_NONE
  int32_t adapter;    // one of the step's adapters, or MK_NONE
  int32_t slot;
  int32_t position[3];                // rotary
  int32_t pages, context;             // `pages` is where the table starts in the step's indices
  int32_t ancestors, ancestor_count;  // likewise
  int32_t wants;
  int32_t sampler;  // one of the step's samplers, or MK_NONE for no token
} mk_row;

// Applied in the order penalties, temperature, top-k, top-p, min-p. Temperature 0 is greedy.
typedef struct {
  uint64_t seed, counter;  // together they fix the random draw
  float temperature, top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int32_t top_k;  // 0 for all
  // In the step's indices, a pair for each distinct token so far: its id, and times generated.
  int32_t seen, seen_count;
  int32_t reserved;
} mk_sampler;

// Sizes count elements. Each output has an entry for each row that wants it, in the rows' order.
typedef struct {
  const mk_row* rows;
  const int32_t* indices;
  const mk_sampler* samplers;
  const float *embeddings, *hidden_in;
  float *logits, *hidden_out;
  int32_t* tokens;
  double* seconds;  // if not null: op_count + 1 totals to add times to, the last for sampling
  int64_t row_count, index_count, sampler_count;
  int64_t embeddings_size, hidden_in_size, logits_size, hidden_out_size, tokens_size;
  const mk_adapter* adapters;  // only those that rows name are read
  int64_t adapter_count;
} mk_step;

// ---- Entry points

typedef struct mk_session mk_session;

typedef struct {
  double read_bytes_per_s, int8_macs_per_s;
} mk_limits;

typedef struct {
  char name[128], driver[64];
  int64_t free_bytes, total_bytes;
  int32_t is_gpu;  // 0 for a processor that stands in for one
  int32_t wave;    // the lanes that the kernels use in a sub-group: 32 or 64
  int32_t units;   // multiprocessors, or the like
  int32_t reserved;
} mk_device;

typedef struct {
  int32_t abi_version;
  const char* name;
  mk_status (*create)(const mk_plan* plan, mk_session** session, mk_error* error);
  void (*destroy)(mk_session* session);
  mk_status (*step)(mk_session* session, const mk_step* step, mk_error* error);
  // `pairs` holds `count` pairs of slots, source then target, which are copied in order.
  mk_status (*copy_slots)(mk_session* session, const int32_t* pairs, int64_t count,
                          mk_error* error);
  // The pages from `first_page` on are not in use. Their content is lost, and their memory may go
  // back to the system.
  mk_status (*release_pages)(mk_session* session, int32_t first_page, mk_error* error);
  mk_status (*measure_limits)(int32_t threads, mk_limits* limits, mk_error* error);

  // From version 4 on. These are all null, unless the runner has a device with memory of its own.

  // The device that sessions use. With none, this and `create` fail with the reason.
  mk_status (*device)(mk_device* device, mk_error* error);
  // How much of its memory `create` would take. The weights are not read.
  mk_status (*session_bytes)(const mk_plan* plan, int64_t* bytes, mk_error* error);
  // Copies an adapter to the device, for steps to name until it is forgotten. Until then it must
  // neither move nor change. Unlike the other calls, these two may be made during a step.
  mk_status (*keep_adapter)(mk_session* session, const mk_adapter* adapter, mk_error* error);
  void (*forget_adapter)(mk_session* session, const mk_adapter* adapter);
} mk_runner;

// The one symbol that a runner exports.
__attribute__((visibility("default"))) const mk_runner* modelkiln_runner(void);

#ifdef __cplusplus
}
#endif

#endif  // MODELKILN_RUNNER_ABI_H_
