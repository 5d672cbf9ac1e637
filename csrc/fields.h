// Sets the members of a struct by name, from a Python dict.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "calls.h"

namespace bifurdgl {

namespace py = pybind11;

template <class Struct>
void set_fields(Struct& target, py::handle values);

// An address is given as None, as an integer, or as a tensor.
inline void* address_of(py::handle value) {
  if (value.is_none()) return nullptr;
  if (PyLong_Check(value.ptr())) return PyLong_AsVoidPtr(value.ptr());
  static PyObject* const method = PyUnicode_InternFromString("data_ptr");
  const auto number =
      py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(value.ptr(), method));
  if (!number) throw py::error_already_set();
  void* const address = PyLong_AsVoidPtr(number.ptr());
  if (!address && value.attr("numel")().cast<int64_t>()) {
    throw py::type_error("a kernel needs a tensor with memory, got a fake or meta one");
  }
  return address;
}

template <class Field>
void set_field(Field& field, py::handle value) {
  if constexpr (std::is_pointer_v<Field>) {
    field = static_cast<Field>(address_of(value));
  } else if constexpr (std::is_same_v<Field, PerLayer>) {
    PyDict_Check(value.ptr()) ? set_fields(field, value) : set_field(field.data, value);
  } else if constexpr (std::is_class_v<Field>) {
    set_fields(field, value);
  } else {
    field = value.cast<Field>();
  }
}

inline std::vector<std::string_view> split_names(std::string_view list) {
  std::vector<std::string_view> names;
  for (size_t start = 0; start < list.size();) {
    const size_t end = std::min(list.find(',', start), list.size());
    names.push_back(list.substr(start, end - start));
    start = list.find_first_not_of(", ", end);
  }
  return names;
}

template <class Struct>
void set_fields(Struct& target, py::handle values) {
  static const std::vector<std::string_view> names = split_names(Struct::field_names);
  for (const auto& item : values.cast<py::dict>()) {
    Py_ssize_t size;
    const char* const text = PyUnicode_AsUTF8AndSize(item.first.ptr(), &size);
    if (!text) throw py::error_already_set();
    size_t index =
        std::find(names.begin(), names.end(), std::string_view(text, size)) - names.begin();
    if (index == names.size()) {
      throw py::key_error(std::string(text) + " is not one of " + Struct::field_names);
    }
    std::apply([&](auto&... field) { ((index-- ? void() : set_field(field, item.second)), ...); },
               target.fields());
  }
}

// `start`, with the members that `values` names set.
template <class Struct>
Struct with_fields(py::handle values, Struct start = {}) {
  set_fields(start, values);
  return start;
}

}  // namespace bifurdgl
