// The calls that Python makes, as addresses and sizes. Python has checked them and owns the memory.
//
// Matrices are dense and row-major. Node features have the call's `dtype`; edge values, weights,
// coefficients, biases and their gradients are float64 for float64 features and float32 otherwise.
// A null address means "absent" or "not wanted".
#pragma once

#include <cstdint>

namespace bifurdgl {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;

// The order of each enum is shared with bifurdgl/native.py.
enum class Dtype { float32, float64, float16, bfloat16 };
enum class Activation { none, sin, tanh, fisher_tanh, relu };
enum class Basis { monomial, chebyshev };

// A sparse matrix in compressed rows. Columns within a row may repeat and be in any order.
struct Csr {
  int64_t rows, cols, entries;
  const int32_t* rowptr;
  const int32_t* col;
  const void* value;
  // How a backend divides the work, made once per sparsity pattern; its layout is the backend's.
  const int32_t* schedule;
  int64_t schedule_size;
};

// Where a call runs.
struct Launch {
  int workers;  // threads on a CPU, multiprocessors on a GPU
  int device;
  void* stream;
  void* scratch;  // as many bytes as the backend's scratch_bytes asks for, 64-byte aligned
  bool tf32;      // whether float32 products may round their operands to TF32
};

// out = scale * A source + sum_i addend_scale[i] * addend[i]
struct HopCall {
  Dtype dtype;
  Csr matrix;
  int64_t width;
  const void* source;  // (cols, width)
  double scale;
  const void* addend[2];  // (rows, width)
  double addend_scale[2];
  void* out;  // (rows, width)
};

// out[e] = <left[row of e], right[col[e]]>, the gradient of a hop for its edge values.
struct EdgeDotCall {
  Dtype dtype;
  Csr matrix;
  int64_t width;
  const void* left;   // (rows, width)
  const void* right;  // (cols, width)
  void* out;          // (entries), in the type of edge values
};

// A parameter with one slice per layer, `stride` elements apart: 0 when the layers share it.
struct PerLayer {
  const void* data;
  int64_t stride;
};

// `layers` times: V = X W,  Z = P(A) V + bias,  X = dropout(phi(Z)).
// Only a single layer may lack a weight, or have in_width != width. A is square.
struct Stack {
  Dtype dtype;
  Csr matrix;  // A going forward, its transpose going backward; only `rows` is read at order 0
  int64_t layers, order, in_width, width;
  Basis basis;
  Activation activation;
  double dropout;       // in [0, 1]
  const int64_t* seed;  // random bits for each layer; null without dropout
  const void* feat;     // (rows, in_width)
  PerLayer weight;      // (in_width, width)
  PerLayer coeffs;      // (order + 1)
  PerLayer bias;        // (width)
  void* pre;            // Z, (layers, rows, width): backward needs it unless one layer is linear
  void* projected;      // V, (layers, rows, width): the coefficients' gradient needs it, given W
  void* work;           // (work_buffers, rows, width)
};

struct ForwardCall {
  Stack stack;
  void* out;  // (rows, width)
};

// Parameter gradients have one slice per layer, shared or not, and are overwritten.
struct BackwardCall {
  Stack stack;
  const void* out_grad;  // (rows, width)
  void* feat_grad;
  void* weight_grad;
  void* coeffs_grad;
  void* bias_grad;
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
