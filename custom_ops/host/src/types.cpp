// Element types.
#include "model.hpp"

#include <cstring>
#include <poplar/Engine.hpp>

namespace ipu_host {
namespace {

struct TypeInfo {
  const char *name;
  std::size_t bytes;
  double (*load)(const char *);
  void (*store)(double, char *);
};

template <class T> double loadAs(const char *from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// `Via` makes an integer wrap as it would in C++, where converting a double out of range is undefined.
template <class T, class Via> void storeAs(double number, char *to) {
  const T value = static_cast<T>(static_cast<Via>(number));
  std::memcpy(to, &value, sizeof value);
}

template <class T, class Via = std::int64_t> constexpr TypeInfo typeInfo(const char *name) {
  return {name, sizeof(T), loadAs<T>, storeAs<T, Via>};
}

// In the order of Scalar.
constexpr TypeInfo kTypes[] = {
    typeInfo<bool, bool>("bool"),
    typeInfo<char>("char"),
    typeInfo<signed char>("signed char"),
    typeInfo<unsigned char>("unsigned char"),
    typeInfo<short>("short"),
    typeInfo<unsigned short>("unsigned short"),
    typeInfo<int>("int"),
    typeInfo<unsigned>("unsigned int"),
    typeInfo<half, float>("half"),
    typeInfo<float, float>("float"),
};

const TypeInfo &infoOf(poplar::Type type) { return kTypes[static_cast<int>(type.scalar)]; }

} // namespace

std::size_t bytesOf(poplar::Type type) { return infoOf(type).bytes; }
double loadNumber(poplar::Type type, const char *from) { return infoOf(type).load(from); }
void storeNumber(poplar::Type type, double value, char *to) { infoOf(type).store(value, to); }

double rounded(poplar::Type type, double value) {
  char bytes[4];
  storeNumber(type, value, bytes);
  return loadNumber(type, bytes);
}

} // namespace ipu_host

namespace poplar {

StringRef Type::toString() const { return ipu_host::infoOf(*this).name; }
std::ostream &operator<<(std::ostream &stream, const Type &type) { return stream << ipu_host::infoOf(type).name; }
std::size_t Target::getTypeSize(const Type &type) const { return ipu_host::bytesOf(type); }

void copyFloatToDeviceHalf(const Target &, const float *src, void *dst, std::size_t numElements) {
  std::copy_n(src, numElements, static_cast<half *>(dst));
}

void copyDeviceHalfToFloat(const Target &, const void *src, float *dst, std::size_t numElements) {
  std::copy_n(static_cast<const half *>(src), numElements, dst);
}

} // namespace poplar
