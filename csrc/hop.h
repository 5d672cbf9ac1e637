// What a hop is. Every op is a list of hops (schedule.h); csrc/cpu and csrc/cuda say how one runs.
//
// Each stage below is skipped when its address is null. Only `gathered` reads other rows, so an
// output may share memory with any input but that one.
#pragma once

#include <type_traits>

#include "calls.h"

#ifdef __CUDACC__
#define BIFURDGL_INLINE __host__ __device__ __forceinline__
#else
#define BIFURDGL_INLINE inline __attribute__((always_inline))
#endif

namespace bifurdgl {

// Storage only: arithmetic on either is done in float.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type that features of type T are computed in.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls body(T{}) with the storage type of `dtype`.
template <class Body>
auto with_dtype(Dtype dtype, Body body) {
  if (dtype == Dtype::float64) return body(double{});
  if (dtype == Dtype::float16) return body(Float16{});
  if (dtype == Dtype::bfloat16) return body(BFloat16{});
  return body(float{});
}

// Coefficients live on the device, so the host can only point at them.
template <class R>
struct Scale {
  R constant = 1;
  const R* factor = nullptr;

  BIFURDGL_INLINE R value() const { return factor ? constant * *factor : constant; }
};

template <class T>
struct Term {
  const T* data = nullptr;
  Scale<Real<T>> scale;

  // A row-aligned term with scale zero is left out, so that P(A) = A is exactly A even where a
  // feature is infinite.
  BIFURDGL_INLINE bool counts() const { return data && scale.value() != 0; }
};

// t = gathered.scale * A gathered.data + added[0] + added[1], of shape (matrix.rows, width).
template <class T>
struct Sum {
  Csr matrix{};
  int64_t width = 0;
  Term<T> gathered;
  Term<T> added[2];
};

// Inverted dropout whose mask is a hash of (seed, position), so none is ever stored.
struct Dropout {
  const int64_t* seed = nullptr;
  uint32_t threshold = 0;  // an element is kept when its hash is at least this
  double scale = 1;
  const int32_t* row_ids = nullptr;  // the row that a position counts from, if not the row itself
};

// f(z) = dropout(phi(z))
struct Nonlinearity {
  Activation activation = Activation::none;
  Dropout dropout;

  BIFURDGL_INLINE bool is_identity() const {
    return activation == Activation::none && !dropout.seed;
  }
};

//   z = t + bias;  pre = z;  out = f(z) weight
template <class T>
struct ForwardHop {
  Sum<T> sum;
  const Real<T>* bias = nullptr;
  T* pre = nullptr;
  Nonlinearity f;
  const Real<T>* weight = nullptr;  // (sum.width, out_width)
  int64_t out_width = 0;            // sum.width without a weight
  T* out = nullptr;                 // never null
};

//   basis = t
//   coeff_grad = <projected, t>;  carried_grad[i] = <projected, carried[i].data>
//   bias_grad = column sums of carried[0].data
//   s = coeff * t + carried[0] + carried[1]
//   weight_grad = f(input)^T s
//   out = (s weight^T) * f'(input)
//
// Gradients are overwritten, and need only be complete when the whole call is.
template <class T>
struct BackwardHop {
  Sum<T> sum;
  T* basis = nullptr;
  const T* projected = nullptr;  // null exactly when coeff_grad is
  Real<T>* coeff_grad = nullptr;
  Real<T>* carried_grad[2] = {};
  Real<T>* bias_grad = nullptr;
  Scale<Real<T>> coeff;
  Term<T> carried[2];
  const Real<T>* weight = nullptr;  // (out_width, sum.width)
  int64_t out_width = 0;            // sum.width without a weight
  const T* input = nullptr;         // (rows, out_width); read for weight_grad, or for f'
  Nonlinearity f;
  Real<T>* weight_grad = nullptr;
  T* out = nullptr;

  // A hop that only stores t can run as `as_forward()`, on leaner code.
  bool only_sums() const {
    return out && f.is_identity() && !coeff.factor && coeff.constant == 1 &&
           !(basis || projected || carried[0].data || carried[1].data || weight);
  }
  ForwardHop<T> as_forward() const {
    ForwardHop<T> hop;
    hop.sum = sum, hop.out_width = out_width, hop.out = out;
    return hop;
  }
};

// out[e] = scale * <left[row of e], right[col[e]]>, added to what out[e] holds if `accumulates`.
template <class T>
struct EdgeHop {
  Csr matrix{};
  int64_t width = 0;
  const T* left = nullptr;   // (rows, width)
  const T* right = nullptr;  // (cols, width)
  Scale<Real<T>> scale;
  bool accumulates = false;
  Real<T>* out = nullptr;
};

}  // namespace bifurdgl
