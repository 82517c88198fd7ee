// What a codelet sees. Every field that Poplar connects is an `ipu_host::Edge`, which the engine fills in.
#pragma once

#include <ipu_host/scalar.hpp>
#include <poplar/HalfFloat.hpp>
#include <type_traits>

namespace ipu_host {

struct Edge {
  void *first;
  unsigned count;
};

// Throws when the costly checks are on. Otherwise returns, as the device would carry on.
[[gnu::cold]] void indexOutOfRange(const Edge *edge, unsigned index);

template <class T, bool Sized> class Span {
public:
  using value_type = T;
  T &operator[](unsigned i) const {
    if (i >= edge.count)
      indexOutOfRange(&edge, i);
    return data()[i];
  }
  T *data() const { return static_cast<T *>(edge.first); }
  T *begin() const { return data(); }
  T *end() const { return data() + size(); }
  unsigned size() const {
    static_assert(Sized, "a ONE_PTR vector has no size on the device");
    return edge.count;
  }

private:
  Edge edge;
};

// half is built in on the device. Here it is a class, and a field must reach float in one conversion.
template <class Field, class T> struct Widening {};
template <class Field> struct Widening<Field, half> {
  using HalfField = Field;
  operator float() const { return *static_cast<const Field &>(*this); }
};

template <class T> class Reference : public Widening<Reference<T>, std::remove_const_t<T>> {
public:
  Reference() = default;
  Reference(const Reference &) = default;
  T &operator*() const { return *static_cast<T *>(edge.first); }
  T *operator->() const { return &**this; }
  operator T &() const { return **this; }
  // Assigning writes the element, and never reconnects the field.
  T &operator=(const Reference &other) { return **this = *other; }
  template <class U> T &operator=(const U &value) { return **this = static_cast<T>(value); }
  template <class U> T &operator+=(const U &value) { return **this += value; }
  template <class U> T &operator-=(const U &value) { return **this -= value; }
  template <class U> T &operator*=(const U &value) { return **this *= value; }
  template <class U> T &operator/=(const U &value) { return **this /= value; }

private:
  Edge edge;
};

} // namespace ipu_host

namespace poplar {

enum class VectorLayout { SPAN, SHORT_SPAN, ONE_PTR, SCALED_PTR32, SCALED_PTR64, SCALED_PTR128, COMPACT_PTR };

constexpr bool hasSize(VectorLayout layout) {
  return layout == VectorLayout::SPAN || layout == VectorLayout::SHORT_SPAN;
}

template <class T, VectorLayout L = VectorLayout::SPAN, unsigned MinAlign = 1, bool Interleaved = false>
class Vector : public ipu_host::Span<T, hasSize(L)> {};

template <class T> class Input : public ipu_host::Reference<const T> {};
template <class T> class Output : public ipu_host::Reference<T> {
public:
  using ipu_host::Reference<T>::operator=;
};
template <class T> class InOut : public ipu_host::Reference<T> {
public:
  using ipu_host::Reference<T>::operator=;
};

template <class T, VectorLayout L, unsigned A, bool I>
class Input<Vector<T, L, A, I>> : public ipu_host::Span<const T, hasSize(L)> {};
template <class T, VectorLayout L, unsigned A, bool I>
class Output<Vector<T, L, A, I>> : public ipu_host::Span<T, hasSize(L)> {};
template <class T, VectorLayout L, unsigned A, bool I>
class InOut<Vector<T, L, A, I>> : public ipu_host::Span<T, hasSize(L)> {};

class Vertex {};

class MultiVertex {
public:
  static constexpr unsigned numWorkers() { return ipu_host::kWorkers; }
};

} // namespace poplar
