// Plain data that the CPU and CUDA kernels share.
// Python reads this header.
#pragma once

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#define INLINE inline __attribute__((always_inline))
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr int TILE_ROWS = 16;         // weights are interleaved over this many rows
constexpr int SPAN = 256;             // a row's sum restarts after this many weights
constexpr int PAGE = 64;              // positions in a KV page, and in one split of attention
constexpr int SMALL_BATCH_ROWS = 8;   // a batch up to this size is bound by latency, not by arithmetic
constexpr int MAX_LOGITS_ROWS = 512;  // rows of a batch that get logits
constexpr int MAX_DRAFTS = 16;        // rows of a batch that leave the recurrent state alone
constexpr int BLOCK = 4;              // positions that sparse attention chooses together
constexpr int PAGE_BLOCKS = PAGE / BLOCK;
constexpr int MAX_ALTERNATIVES = 20;
constexpr int MAX_VOCABULARY = 1 << 20;  // exclusive
constexpr int MAX_EXPERTS = 1024;
constexpr int MAX_TOP_K = 16;
constexpr int MAX_EXPERT_GROUPS = 32;
constexpr int MAX_HEAD_DIM = 512;
constexpr int MAX_HEAD_GROUP = 16;  // query heads per KV head

// 32 quantized activations: x = scale * code.
struct alignas(16) ActivationBlock {
  signed char codes[32];
  float scale;
  float scaled_sum;    // scale * sum(codes), for weights with minimums
  short half_sums[2];  // of codes[0:16] and codes[16:32], to take a bias off unsigned weight codes
  int unused;
};
constexpr int ACTIVATION_BLOCK_BYTES = sizeof(ActivationBlock);

struct Row {
  int token;
  int position;
  int slot;    // the sequence's line in the page table
  int source;  // in a pass that drafts from a draft: the output that left its hidden state
};

// The rows of one sequence. Only the first `kept` advance its recurrent state. The others are drafts, whose
// inputs are saved in a journal, so that those that are accepted can be replayed.
struct alignas(16) Segment {
  int first;
  int rows;
  int kept;
  int line;  // in the journal, of the first draft or of the first row that is replayed
};

// What changes a row's logits: its grammar allows some tokens, the repetition penalty applies to those that
// it has seen, and some have a bias. Each set is a bit mask, which is cheap to write for hundreds of rows.
enum TokenSet : int { ALLOWED_TOKENS, SEEN_TOKENS, BIASED_TOKENS, TOKEN_SETS };

struct LogitsRow {
  u64 noise;  // a hash of (seed, position)
  int row;
  int target;  // the token whose log-probability is wanted, or -1 for the sampled one
  float temperature;
  int top_k;  // 0: all
  float top_p;
  float min_p;
  float repetition_penalty;
  int token_sets;    // a bit for each TokenSet that it has
  int alternatives;  // the likeliest tokens to report; -1: no log-probability at all
  int unused;
};

// The rows of one step. The rows of a sequence are adjacent and ascending.
struct alignas(16) Batch {
  int rows;
  int outputs;
  u32 step;
  int segments;  // only recurrent ops read these
  LogitsRow output[MAX_LOGITS_ROWS];
  Segment segment[MAX_LOGITS_ROWS];
  Row row[1];  // [rows]
};

struct Alternative {
  int token;
  float logprob;
};

struct SampledToken {
  int token;  // -1 if the logits are not finite
  float logprob;
  Alternative alternatives[MAX_ALTERNATIVES];
};

// What becomes of a matrix's products before they are stored, in this order. Zeros leave a step out.
struct Epilogue {
  const float* scale;  // one factor for the whole matrix
  const float* bias;   // [rows]
  float cap;           // cap * tanh(product / cap)
};

enum Activation {
  SWIGLU,          // silu(gate) * up
  GEGLU,           // gelu(gate) * up, with GELU's tanh form
  SHIFTED_SWIGLU,  // gate * sigmoid(1.702 * gate) * (up + 1)
};

enum ExpertMatrix { GATE_MATRIX, UP_MATRIX, DOWN_MATRIX };

// One layer's experts. A blob is [gate and up, alternating every 32 rows][down], all in tiles, and then the
// expert's biases and scales, if it has any.
struct ExpertLayer {
  i64 blob_bytes;
  int gate_type;
  int up_type;  // quantized if the gate's type is, so that the two take the same input
  int down_type;
  int hidden;
  int width;
  int activation;
  float limit;           // if not 0, the gate is clamped to at most this, and up to within plus or minus this
  int scale_offsets[3];  // in the blob, by ExpertMatrix; 0 if absent
  int bias_offsets[3];
};
