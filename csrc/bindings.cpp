// The Python module. It includes no torch header, so that one binary serves every torch.
//
// Nothing is checked here: bifurdgl/ops is the only caller. Calls are positional, in the order of
// the structs in calls.h, with addresses as integers.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "cpu/backend.h"
#include "cpu/communities.h"
#include "cpu/edges.h"
#include "stack.h"

#ifdef BIFURDGL_CUDA
#include "cuda/backend.h"
#endif

namespace py = pybind11;

namespace bifurdgl {
namespace {

// Reads the fields of a struct from a tuple, in order.
class Fields {
 public:
  explicit Fields(const py::tuple& values) : values(values) {}

  template <class... Field>
  void read(Field&... fields) {
    (read_one(fields), ...);
  }

 private:
  template <class Field>
  void read_one(Field& field) {
    if constexpr (std::is_pointer_v<Field>) {
      field = reinterpret_cast<Field>(values[next++].cast<std::uintptr_t>());
    } else if constexpr (std::is_enum_v<Field>) {
      field = static_cast<Field>(values[next++].cast<int>());
    } else {
      field = values[next++].cast<Field>();
    }
  }
  void read_one(Csr& m) {
    read(m.rows, m.cols, m.entries, m.rowptr, m.col, m.value, m.schedule, m.schedule_size);
  }
  void read_one(cpu::Structure& s) { read(s.rows, s.entries, s.rowptr, s.col, s.order); }
  void read_one(cpu::Powers& powers) { read(powers.row, powers.column, powers.in_degrees_only); }
  void read_one(PerLayer& parameter) { read(parameter.data, parameter.stride); }
  void read_one(Stack& s) {
    read(s.dtype, s.matrix, s.layers, s.order, s.in_width, s.width, s.basis, s.activation,
         s.dropout, s.seed, s.feat, s.weight, s.coeffs, s.bias, s.pre, s.projected, s.work);
  }
  void read_one(HopCall& c) {
    read(c.dtype, c.matrix, c.width, c.source, c.scale, c.addend[0], c.addend[1], c.addend_scale[0],
         c.addend_scale[1], c.out);
  }
  void read_one(EdgeDotCall& c) { read(c.dtype, c.matrix, c.width, c.left, c.right, c.out); }
  void read_one(ForwardCall& c) { read(c.stack, c.out); }
  void read_one(BackwardCall& c) {
    read(c.stack, c.out_grad, c.feat_grad, c.weight_grad, c.coeffs_grad, c.bias_grad);
  }

  const py::tuple& values;
  size_t next = 0;
};

// backend.name(fields, workers, device, stream, tf32, allocate); allocate(bytes) returns a tensor.
template <class Call>
void bind_entry(py::class_<Backend>& backend, const char* name, Entry<Call> Backend::* member) {
  backend.def(name, [member](const Backend& self, const py::tuple& fields, int workers, int device,
                             std::uintptr_t stream, bool tf32, const py::function& allocate) {
    Call call;
    Fields(fields).read(call);
    const Entry<Call>& entry = self.*member;
    Launch launch{workers, device, reinterpret_cast<void*>(stream), nullptr, tf32};
    py::object scratch;
    if (const int64_t bytes = entry.scratch_bytes(call, workers)) {
      scratch = allocate(bytes);
      launch.scratch = reinterpret_cast<void*>(scratch.attr("data_ptr")().cast<std::uintptr_t>());
    }
    py::gil_scoped_release released;
    entry.run(call, launch);
  });
}

// module.name(fields) calls `function` with the parameters that `fields` spell out.
template <class Result, class... Parameter>
void bind(py::module_& module, const char* name, Result (*function)(Parameter...)) {
  module.def(name, [function](const py::tuple& fields) {
    std::tuple<std::decay_t<Parameter>...> arguments;
    std::apply([&](auto&... each) { Fields(fields).read(each...); }, arguments);
    py::gil_scoped_release released;
    return std::apply(function, arguments);
  });
}

void define(py::module_& module) {
  py::class_<Backend> backend(module, "Backend", py::module_local());
  bind_entry(backend, "hop", &Backend::hop);
  bind_entry(backend, "edge_dot", &Backend::edge_dot);
  bind_entry(backend, "forward", &Backend::forward);
  bind_entry(backend, "backward", &Backend::backward);

  constexpr auto borrowed = py::return_value_policy::reference;
  module.def("cpu_backends", &cpu::supported_backends, borrowed);
#ifdef BIFURDGL_CUDA
  module.def("cuda_backend", &cuda::backend, borrowed);
  module.attr("cuda_max_fused_width") = cuda::max_fused_width;
#endif
  module.def("forward_work_buffers", &forward_work_buffers);
  module.def("backward_work_buffers", &backward_work_buffers);
  bind(module, "compress_int32", cpu::compress<int32_t>);
  bind(module, "compress_int64", cpu::compress<int64_t>);
  bind(module, "transpose", cpu::transpose);
  bind(module, "normalize_float32", cpu::normalize<float>);
  bind(module, "normalize_float64", cpu::normalize<double>);
  bind(module, "community_order", cpu::community_order);
}

}  // namespace
}  // namespace bifurdgl

PYBIND11_MODULE(_C, module) { bifurdgl::define(module); }
