#pragma once

#include <map>
#include <popart/error.hpp>
#include <popart/names.hpp>
#include <tuple>

namespace popart {

class Attributes {
public:
  using Int = int64_t;
  using Ints = std::vector<int64_t>;
  using Float = float;
  using Floats = std::vector<float>;
  using String = std::string;

  bool hasAttribute(const std::string &key) const { return kinds.count(key) != 0; }

  // PopART reads an attribute of another type as zero, silently. The stand-in refuses.
  template <class T> T getAttribute(const std::string &key) const {
    const auto &values = std::get<Values<T>>(stores);
    if (!hasAttribute(key))
      throw error("the attribute '{}' is missing", key);
    if (!values.count(key))
      throw error("the attribute '{}' must be {}, but is {}, which PopART would read as zero", key, kind(T{}),
                  kinds.at(key));
    return values.at(key);
  }
  template <class T> T getAttribute(const std::string &key, const T &defaultValue) const {
    return hasAttribute(key) ? getAttribute<T>(key) : defaultValue;
  }
  template <class T> void setAttribute(const std::string &key, const T &value) {
    std::get<Values<T>>(stores)[key] = value;
    kinds[key] = kind(value);
  }

private:
  static const char *kind(const Int &) { return "an int"; }
  static const char *kind(const Ints &) { return "a list of ints"; }
  static const char *kind(const Float &) { return "a float"; }
  static const char *kind(const Floats &) { return "a list of floats"; }
  static const char *kind(const String &) { return "a string"; }

  template <class T> using Values = std::map<std::string, T>;
  std::tuple<Values<Int>, Values<Ints>, Values<Float>, Values<Floats>, Values<String>> stores;
  Values<const char *> kinds;
};

} // namespace popart
