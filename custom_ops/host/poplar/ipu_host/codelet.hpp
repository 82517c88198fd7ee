// Does popc's job of finding a vertex's fields by name. The build step lists the classes of a codelet file and
// every name declared in their bodies; the templates here keep the names that are fields, and describe them.
#pragma once

#include <cstddef>
#include <poplar/Vertex.hpp>
#include <type_traits>
#include <typeinfo>

namespace ipu_host {

enum class Access { State, Input, Output, InOut };

struct Field {
  const char *name;
  std::size_t offset;
  Access access;
  Scalar scalar;
  bool list;     // Vector<Input<...>> and the like
  bool vector;   // each edge, or the state, is a Vector
  bool constant; // const state, which only setInitialValue can fill
};

struct Codelet {
  const std::type_info *type;
  std::size_t bytes;
  bool multi;
  bool (*run)(void *vertex, bool reverseWorkers);
};

void addCodelet(const Codelet &codelet);
void addField(const Field &field); // to the codelet added last

template <class T> struct ScalarOf {
  static_assert(sizeof(T) == 0, "Poplar takes no field of this type: use bool, half, float, or an integer of up "
                                "to 32 bits, or an Input, Output, InOut or Vector of one");
};
template <Scalar S> using Is = std::integral_constant<Scalar, S>;
template <> struct ScalarOf<bool> : Is<Scalar::Bool> {};
template <> struct ScalarOf<char> : Is<Scalar::Char> {};
template <> struct ScalarOf<signed char> : Is<Scalar::SignedChar> {};
template <> struct ScalarOf<unsigned char> : Is<Scalar::UnsignedChar> {};
template <> struct ScalarOf<short> : Is<Scalar::Short> {};
template <> struct ScalarOf<unsigned short> : Is<Scalar::UnsignedShort> {};
template <> struct ScalarOf<int> : Is<Scalar::Int> {};
template <> struct ScalarOf<unsigned> : Is<Scalar::Unsigned> {};
template <> struct ScalarOf<half> : Is<Scalar::Half> {};
template <> struct ScalarOf<float> : Is<Scalar::Float> {};

// `describe` peels a field's type from the outside in.
template <class T> struct Peel {
  static void describe(Field &field) { field.scalar = ScalarOf<T>::value; }
};
template <class T, poplar::VectorLayout L, unsigned A, bool I> struct Peel<poplar::Vector<T, L, A, I>> {
  static void describe(Field &field) {
    field.vector = true;
    Peel<T>::describe(field);
  }
};
template <class T, Access A> struct PeelEdge {
  static void describe(Field &field) {
    field.access = A;
    field.list = field.vector;
    field.vector = false;
    Peel<T>::describe(field);
  }
};
template <class T> struct Peel<poplar::Input<T>> : PeelEdge<T, Access::Input> {};
template <class T> struct Peel<poplar::Output<T>> : PeelEdge<T, Access::Output> {};
template <class T> struct Peel<poplar::InOut<T>> : PeelEdge<T, Access::InOut> {};

template <class V, class Owner, class T, class = std::enable_if_t<!std::is_function<T>::value>>
void describeMember(const char *name, T Owner::*member, int) {
  alignas(V) static char storage[sizeof(V)];
  const auto *address = reinterpret_cast<const char *>(&(reinterpret_cast<V *>(storage)->*member));
  Field field{name, std::size_t(address - storage), Access::State, {}, false, false, std::is_const<T>::value};
  Peel<std::remove_const_t<T>>::describe(field);
  addField(field);
}
template <class V, class Other> void describeMember(const char *, Other, long) {}

// `compute` may return void or bool.
template <class V, class... Worker>
auto compute(V &vertex, int, Worker... worker) -> decltype(bool(vertex.compute(worker...))) {
  return vertex.compute(worker...);
}
template <class V, class... Worker> bool compute(V &vertex, long, Worker... worker) {
  vertex.compute(worker...);
  return true;
}

template <class V> bool runWorkers(V &vertex, poplar::Vertex *, bool) { return compute(vertex, 0); }
template <class V> bool runWorkers(V &vertex, poplar::MultiVertex *, bool reverse) {
  bool ok = true;
  for (unsigned i = 0; i < kWorkers; ++i)
    ok &= compute(vertex, 0, reverse ? kWorkers - 1 - i : i);
  return ok;
}

// No constructor runs, here or on the device: codelets declare one only so that const fields compile.
template <class V> bool run(void *memory, bool reverseWorkers) {
  auto *vertex = static_cast<V *>(memory);
  return runWorkers(*vertex, vertex, reverseWorkers);
}

template <class V, class... Probes> auto registerClass(int) -> decltype(void(&V::compute)) {
  addCodelet({&typeid(V), sizeof(V), std::is_base_of<poplar::MultiVertex, V>::value, run<V>});
  const int each[] = {0, (Probes::template probe<V>(0), 0)...};
  static_cast<void>(each);
}
template <class V, class... Probes> void registerClass(long) {}

} // namespace ipu_host

#define IPU_HOST_PROBE(name)                                                                                           \
  struct Probe_##name {                                                                                                \
    template <class V> static auto probe(int) -> decltype(void(&V::name)) {                                            \
      ipu_host::describeMember<V>(#name, &V::name, 0);                                                                 \
    }                                                                                                                  \
    template <class V> static void probe(long) {}                                                                      \
  };
