// The Python module. It includes no torch header, so that one binary serves every torch.
//
// No size is checked here: bifurdgl/runtime is the only caller. A struct is given as a dict.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/backend.h"
#include "cpu/communities.h"
#include "cpu/edges.h"
#include "fields.h"
#include "schedule.h"

#ifdef BIFURDGL_CUDA
#include "cuda/backend.h"
#include "cuda/schedule.h"
#endif

namespace bifurdgl {
namespace {

// Runs Python's signal handlers. What they raise stays pending until the call has ended.
bool interrupted() {
  py::gil_scoped_acquire acquired;
  return PyErr_CheckSignals() != 0;
}

template <class Body>
void without_interpreter(Launch launch, Body body) {
  launch.interrupted = interrupted;
  {
    py::gil_scoped_release released;
    body(launch);
  }
  if (PyErr_Occurred()) throw py::error_already_set();
}

// Binds the call as `type(**fields)`, and `backend.name(launch, allocate, call, fields)`, which
// runs a copy of `call` with more fields set. allocate(bytes) returns a tensor.
template <class Call>
void bind_entry(py::module_& module, py::class_<Backend>& backend, const char* type,
                const char* name, Entry<Call> Backend::* member) {
  py::class_<Call>(module, type, py::module_local()).def(py::init([](const py::kwargs& fields) {
    return with_fields<Call>(fields);
  }));
  backend.def(name, [member](const Backend& self, py::handle where, py::handle allocate,
                             const Call& planned, py::handle fields) {
    const Call call = with_fields(fields, planned);
    const Entry<Call>& entry = self.*member;
    Launch launch = with_fields<Launch>(where);
    py::object scratch;
    if (const int64_t bytes = entry.scratch_bytes(call, launch.workers)) {
      scratch = allocate(bytes);
      launch.scratch = address_of(scratch);
    }
    without_interpreter(launch, [&](const Launch& launch) { entry.run(call, launch); });
  });
}

// Binds `module.name(workers, **fields)`, which runs on the CPU.
template <class Result, class Call>
void bind(py::module_& module, const char* name, Result (*function)(const Call&, const Launch&)) {
  module.def(name, [function](int workers, const py::kwargs& fields) {
    const Call call = with_fields<Call>(fields);
    Launch launch{};
    launch.workers = workers;
    if constexpr (std::is_void_v<Result>) {
      without_interpreter(launch, [&](const Launch& launch) { function(call, launch); });
    } else {
      Result result{};
      without_interpreter(launch, [&](const Launch& launch) { result = function(call, launch); });
      return result;
    }
  });
}

void define(py::module_& module) {
  py::enum_<Dtype>(module, "Dtype", py::module_local())
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64)
      .value("float16", Dtype::float16)
      .value("bfloat16", Dtype::bfloat16);
  py::enum_<Activation>(module, "Activation", py::module_local())
      .value("none", Activation::none)
      .value("sin", Activation::sin)
      .value("tanh", Activation::tanh)
      .value("fisher_tanh", Activation::fisher_tanh)
      .value("relu", Activation::relu);
  py::enum_<Basis>(module, "Basis", py::module_local())
      .value("monomial", Basis::monomial)
      .value("chebyshev", Basis::chebyshev);
  py::enum_<FeatureNorm>(module, "FeatureNorm", py::module_local())
      .value("none", FeatureNorm::none)
      .value("fixed", FeatureNorm::fixed)
      .value("layer", FeatureNorm::layer)
      .value("batch", FeatureNorm::batch);
  module.attr("norm_epsilon") = norm_epsilon;
  module.attr("max_size") = max_size;

  py::class_<Backend> backend(module, "Backend", py::module_local());
  bind_entry(module, backend, "HopCall", "hop", &Backend::hop);
  bind_entry(module, backend, "EdgeDotCall", "edge_dot", &Backend::edge_dot);
  bind_entry(module, backend, "ForwardCall", "forward", &Backend::forward);
  bind_entry(module, backend, "BackwardCall", "backward", &Backend::backward);

  constexpr auto borrowed = py::return_value_policy::reference;
  module.def("cpu_backends", &cpu::supported_backends, borrowed);
#ifdef BIFURDGL_CUDA
  module.def("cuda_backend", &cuda::backend, borrowed);
  module.def("cuda_limits", [](int device) {
    const cuda::Limits limits = cuda::limits(device);
    return py::dict(py::arg("tile_rows") = cuda::tile_rows,
                    py::arg("tile_entries") = limits.tile_entries,
                    py::arg("cache_bytes") = limits.cache_bytes);
  });
  module.def("cuda_fused_width", &cuda::fused_width);
  module.def("cuda_versions", &cuda::versions);
  module.def("cuda_tiles", [](py::handle rowptr, int32_t rows, int most_entries, int workers) {
    const cuda::Tiling tiling(static_cast<int32_t*>(address_of(rowptr)), rows, most_entries,
                              workers);
    const py::bytearray records(reinterpret_cast<const char*>(tiling.records.data()),
                                tiling.records.size() * sizeof(cuda::Tile));
    return py::make_tuple(records, tiling.records.size() - tiling.segments, tiling.segments,
                          tiling.longest);
  });
#endif
  module.def("forward_work_buffers", &forward_work_buffers);
  module.def("backward_work_buffers", &backward_work_buffers);
  module.def("bank_work_buffers", &bank_work_buffers);
  module.def("general_forward_work_buffers", &general_forward_work_buffers);
  module.def("general_backward_work_buffers", &general_backward_work_buffers);
  module.def("saved_states", &saved_states);
  module.def("replayed_states", &replayed_states);
  bind(module, "compress", cpu::compress);
  bind(module, "transpose", cpu::transpose);
  bind(module, "normalize", cpu::normalize);
  bind(module, "renumber", cpu::renumber);
}

}  // namespace
}  // namespace bifurdgl

PYBIND11_MODULE(_C, module) { bifurdgl::define(module); }
