// The calls that Python makes, as addresses and sizes. Python has checked them and owns the memory.
//
// Matrices are dense and row-major. Node features have the call's `dtype`; edge values, weights,
// coefficients, biases and their gradients are float64 for float64 features and float32 otherwise.
// A null address means "absent" or "not wanted".
#pragma once

#include <cstdint>
#include <tuple>

// Lists the members that Python may set by name.
#define BIFURDGL_FIELDS(...)                               \
  static constexpr const char* field_names = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }

namespace bifurdgl {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;

// The most nodes or edges that a graph may have, as its indices are 32 bits wide.
inline constexpr int64_t max_size = 2147483646;

enum class Dtype { float32, float64, float16, bfloat16 };
enum class Activation { none, sin, tanh, fisher_tanh, relu };
enum class Basis { monomial, chebyshev };
// `fixed` only scales and shifts each column, as BatchNorm does outside of training.
enum class FeatureNorm { none, fixed, layer, batch };

// What a norm adds to a variance, as torch's do by default.
inline constexpr double norm_epsilon = 1e-5;

// How the CUDA kernels divide a sparsity pattern. csrc/cuda/schedule.h makes it; a CPU needs none.
struct Schedule {
  const void* records;  // the tiles, and then the segments
  int64_t tiles, segments;
  int64_t longest;            // the most entries in any record
  const int32_t* marked_col;  // if not null, `col` with the sign bit set on seldom read sources
  BIFURDGL_FIELDS(records, tiles, segments, longest, marked_col)
};

// A sparse matrix in compressed rows. Columns within a row may repeat and be in any order.
struct Csr {
  int64_t rows, cols, entries;
  const int32_t* rowptr;
  const int32_t* col;
  const void* value;
  Schedule schedule;
  BIFURDGL_FIELDS(rows, cols, entries, rowptr, col, value, schedule)
};

// Where a call runs.
struct Launch {
  int workers;  // threads on a CPU, multiprocessors on a GPU
  int device;
  void* stream;
  void* scratch;  // as many bytes as the backend's scratch_bytes asks for, 64-byte aligned
  bool tf32;      // whether float32 products may round their operands to TF32
  // Whether the caller wants the call abandoned. Only the calling thread may ask, and seldom.
  bool (*interrupted)();
  BIFURDGL_FIELDS(workers, device, stream, tf32)
};

// out = scale * A source + first_scale * first + second_scale * second
struct HopCall {
  Dtype dtype;
  Csr matrix;
  int64_t width;
  const void* source;  // (cols, width)
  double scale;
  const void *first, *second;  // (rows, width)
  double first_scale, second_scale;
  void* out;  // (rows, width)
  BIFURDGL_FIELDS(dtype, matrix, width, source, scale, first, second, first_scale, second_scale,
                  out)
};

// out[e] = <left[row of e], right[col[e]]>, the gradient of a hop for its edge values.
struct EdgeDotCall {
  Dtype dtype;
  Csr matrix;
  int64_t width;
  const void* left;   // (rows, width)
  const void* right;  // (cols, width)
  void* out;          // (entries), in the type of edge values
  BIFURDGL_FIELDS(dtype, matrix, width, left, right, out)
};

// A parameter with one slice per layer, `stride` elements apart: 0 when the layers share it.
struct PerLayer {
  const void* data;
  int64_t stride;
  BIFURDGL_FIELDS(data, stride)
};

// Turns a Stack into one layer that aggregates first: phi(sum_k T_k W_k + bias), for k from `first`
// to an order of 1 at least. T_k = p_k(M) X, where M X = scale * A X + shift * X, and the weights
// follow each other. At order 1, A may be rectangular, and `own` stands for X outside of A X.
struct Bank {
  void* terms;  // those T_k, each (rows, in_width); null for an ordinary Stack
  int64_t first;
  double scale, shift;
  const void* own;  // (rows, in_width); if null, the first rows of `feat`
  BIFURDGL_FIELDS(terms, first, scale, shift, own)
};

// `layers` times:  V = X W,  Z = P(A) V + bias + field,  X = keep X + step dropout(phi(norm(Z))).
// Only a single layer without `keep` may lack a weight, or have in_width != width. A is square.
struct Stack {
  Dtype dtype;
  Csr matrix;  // A going forward, its transpose going backward; only `rows` is read at order 0
  int64_t layers, order, in_width, width;
  Basis basis;
  Activation activation;
  double dropout;          // in [0, 1]
  const void* feat;        // (rows, in_width)
  PerLayer weight;         // (in_width, width)
  PerLayer coeffs;         // (order + 1); without them, P(A) is the basis's term of that order
  PerLayer bias;           // (width)
  PerLayer seeds;          // one int64 of random bits; null without dropout
  const int32_t* row_ids;  // (rows): the caller's number for each row, if that is another
  void* pre;               // Z, (layers, rows, width): backward needs it unless one layer is linear
  void* projected;         // V, (layers, rows, width): the gradients of P and of A need it, given W
  void* work;              // (work_buffers, rows, width)
  Bank bank;

  // Whether the members below count. Backward then always needs `pre`, and never `projected`.
  bool is_general;
  double keep, step;
  bool channel_filter;  // `coeffs` is (order + 1, width)
  bool all_layers;      // the output and its gradient are (layers, rows, width)
  PerLayer field;       // (rows, width), in the features' type
  FeatureNorm feature_norm;
  PerLayer norm_weight, norm_bias;  // (width)
  void* moments;  // of BatchNorm, (layers, 2, width): forward writes each mean and biased variance
  void* states;   // some X, (saved_states, rows, width): backward needs them, given `keep`
  BIFURDGL_FIELDS(dtype, matrix, layers, order, in_width, width, basis, activation, dropout, feat,
                  weight, coeffs, bias, seeds, row_ids, pre, projected, work, bank, is_general,
                  keep, step, channel_filter, all_layers, field, feature_norm, norm_weight,
                  norm_bias, moments, states)
};

struct ForwardCall {
  Stack stack;
  void* out;  // (rows, width)
  BIFURDGL_FIELDS(stack, out)
};

// Parameter gradients have one slice per layer, shared or not. All gradients are overwritten.
struct BackwardCall {
  Stack stack;
  const void* out_grad;  // (rows, width)
  void* feat_grad;
  void* weight_grad;
  void* coeffs_grad;
  void* bias_grad;
  Csr forward_matrix;  // A itself, which only `value_grad` needs
  void* value_grad;    // (entries), in A's order; needs an order above 0
  void* own_grad;      // of a Bank's `own`
  void* field_grad;    // shaped as the field, even if that is shared, and typed as a parameter
  void *norm_weight_grad, *norm_bias_grad;  // BatchNorm needs both
  BIFURDGL_FIELDS(stack, out_grad, feat_grad, weight_grad, coeffs_grad, bias_grad, forward_matrix,
                  value_grad, own_grad, field_grad, norm_weight_grad, norm_bias_grad)
};

// What a device implements, for each kind of call.
template <class Call>
struct Entry {
  int64_t (*scratch_bytes)(const Call&, int workers);
  void (*run)(const Call&, const Launch&);
};

struct Backend {
  Entry<HopCall> hop;
  Entry<EdgeDotCall> edge_dot;
  Entry<ForwardCall> forward;
  Entry<BackwardCall> backward;
};

}  // namespace bifurdgl
