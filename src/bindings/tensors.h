// Reads torch's tensors without linking torch: through DLPack where torch offers its C exchange API, and
// otherwise, more slowly, through their Python attributes.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "bindings/dlpack.h"
#include "braid/error.h"
#include "braid/tensor.h"

namespace nb = nanobind;

namespace braid {

/// Python gives addresses as integers.
inline void* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// The torch objects that the module needs. Python passes them in when the package is imported.
struct Torch {
  nb::object tensor_type;
  nb::object parameter_type;
  nb::dict dtypes;  ///< The number of each DType, by torch's dtype.
  nb::object new_scratch;
  nb::object current_stream;
  nb::object count_threads;
  const DLPackExchangeAPI* exchange = nullptr;
};

/// It is never destroyed, since the interpreter ends first.
inline Torch& torch() {
  static auto* const instance = new Torch;
  return *instance;
}

inline void connect(nb::object tensor_type, nb::object parameter_type, nb::dict dtypes,
                    nb::object new_scratch, nb::object current_stream, nb::object count_threads,
                    nb::handle capsule) {
  const DLPackExchangeAPI* exchange = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kCapsuleName) != 0) {
    exchange = static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
    if (exchange->header.version.major != DLPACK_MAJOR_VERSION ||
        exchange->dltensor_from_py_object_no_sync == nullptr)
      exchange = nullptr;
  }
  torch() = {std::move(tensor_type),    std::move(parameter_type), std::move(dtypes), std::move(new_scratch),
             std::move(current_stream), std::move(count_threads),  exchange};
}

/// A string literal as a template argument.
template <std::size_t size>
struct Name {
  constexpr Name(const char (&literal)[size]) { std::copy_n(literal, size, text); }
  char text[size]{};
};

/// The name is interned once, which lets Python cache the look-up.
template <Name name>
nb::object attribute(nb::handle object) {
  static const nb::handle interned = PyUnicode_InternFromString(name.text);
  return nb::getattr(object, interned);
}

template <Name name>
nb::object call_method(nb::handle object) {
  static const nb::handle interned = PyUnicode_InternFromString(name.text);
  return object.attr(interned)();
}

inline std::string text_of(nb::handle object, const char* name) {
  return nb::str(nb::getattr(object, name)).c_str();
}

inline bool is_true(nb::handle flag) { return flag.is(Py_True); }

/// A list or a tuple, read without a copy. None stands for an empty one.
class Items {
 public:
  Items(nb::handle sequence)
      : sequence_(sequence.is_none() ? nb::tuple() : nb::borrow(sequence)),
        is_list_(PyList_Check(sequence_.ptr())) {
    if (!is_list_ && !PyTuple_Check(sequence_.ptr())) throw InvalidType("expected a list or a tuple");
  }

  static bool holds(nb::handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

  [[nodiscard]] std::size_t size() const { return Py_SIZE(sequence_.ptr()); }
  [[nodiscard]] bool empty() const { return size() == 0; }

  nb::handle operator[](std::size_t index) const {
    if (index >= size()) throw InvalidArgument("a list among the op's arguments is too short for the others");
    return (is_list_ ? PyList_GetItem : PyTuple_GetItem)(sequence_.ptr(), static_cast<Py_ssize_t>(index));
  }

  /// The stable ABI has no access to the array of items.
  class Iterator {
   public:
    Iterator(const Items& items, std::size_t index) : items_(&items), index_(index) {}
    nb::handle operator*() const { return (*items_)[index_]; }
    void operator++() { ++index_; }
    bool operator==(const Iterator&) const = default;

   private:
    const Items* items_;
    std::size_t index_;
  };

  [[nodiscard]] Iterator begin() const { return {*this, 0}; }
  [[nodiscard]] Iterator end() const { return {*this, size()}; }

  /// An empty list stands for one of Nones.
  [[nodiscard]] nb::handle optional(std::size_t index) const { return empty() ? Py_None : (*this)[index]; }

 private:
  nb::object sequence_;
  bool is_list_;
};

/// The core refuses a rank that is too high, and names the argument.
inline MutableView to_view(nb::handle address, nb::handle dtype, const Items& shape, const Items& strides) {
  MutableView view{.data = to_pointer(nb::cast<std::uintptr_t>(address)),
                   .dtype = static_cast<DType>(nb::cast<int>(dtype)),
                   .rank = static_cast<int>(shape.size())};
  for (int axis = 0; axis < std::min(view.rank, kMaxRank); ++axis) {
    view.shape[axis] = nb::cast<std::int64_t>(shape[axis]);
    view.strides[axis] = nb::cast<std::int64_t>(strides[axis]);
  }
  return view;
}

struct Location {
  MutableView view;
  int gpu;  ///< -1 for the CPU.
};

inline std::optional<Location> location_by_exchange(nb::handle tensor, const DLPackExchangeAPI& exchange) {
  DLTensor found;
  if (exchange.dltensor_from_py_object_no_sync(tensor.ptr(), &found) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = dlpack::to_dtype(found.dtype);
  const auto [kind, index] = found.device;
  if (!dtype || (kind != kDLCPU && kind != kDLCUDA)) return std::nullopt;
  MutableView view{dlpack::address_of(found), *dtype, found.ndim};
  std::copy_n(found.shape, std::min(found.ndim, kMaxRank), view.shape.begin());
  std::copy_n(found.strides, std::min(found.ndim, kMaxRank), view.strides.begin());
  return Location{view, kind == kDLCPU ? -1 : index};
}

inline std::optional<Location> location_by_attributes(nb::handle tensor) {
  try {
    const bool is_on_gpu = is_true(attribute<"is_cuda">(tensor));
    if (!is_on_gpu && !is_true(attribute<"is_cpu">(tensor))) return std::nullopt;
    const nb::object number = torch().dtypes[attribute<"dtype">(tensor)];
    return Location{to_view(call_method<"data_ptr">(tensor), number, {attribute<"shape">(tensor)},
                            {call_method<"stride">(tensor)}),
                    is_on_gpu ? nb::cast<int>(call_method<"get_device">(tensor)) : -1};
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return std::nullopt;
  }
}

/// Empty unless the tensor is strided memory on the CPU or a GPU, in a dtype that Braid knows.
inline std::optional<Location> location_of(nb::handle tensor) {
  if (torch().exchange != nullptr) {
    if (const auto location = location_by_exchange(tensor, *torch().exchange)) return location;
  }
  return location_by_attributes(tensor);
}

/// Whether a tensor's values differ from its memory: it has torch's negative bit, as the imaginary part of a
/// conjugate view does, or it is a ZeroTensor, which has no storage.
inline bool is_lazy(nb::handle tensor, const void* address) {
  // A ZeroTensor's address is an offset from null, so a high address saves the Python call.
  constexpr std::uintptr_t kBeyondAnyOffset = std::uintptr_t{1} << 44;
  const bool may_be_zero = reinterpret_cast<std::uintptr_t>(address) < kBeyondAnyOffset;
  return is_true(call_method<"is_neg">(tensor)) ||
         (may_be_zero && is_true(call_method<"_is_zerotensor">(tensor)));
}

/// Whether torch's dispatcher would pass this argument to the kernel unchanged, with no side effect.
inline bool is_plain(nb::handle value, bool is_grad_enabled) {
  const nb::handle type = value.type();
  if (type.is(torch().tensor_type) || type.is(torch().parameter_type))
    return !(is_grad_enabled && is_true(attribute<"requires_grad">(value))) && location_of(value);
  if (value.is_none() || PyFloat_Check(value.ptr()) || PyUnicode_Check(value.ptr())) return true;
  if (PyLong_Check(value.ptr())) {
    int overflow = 0;
    PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
    return overflow == 0;
  }
  if (!Items::holds(value)) return false;
  const Items items(value);
  std::size_t plain = 0;
  while (plain < items.size() && is_plain(items[plain], is_grad_enabled)) ++plain;
  return plain == items.size();
}

}  // namespace braid
