// Just enough to write JSON, whatever the client's locale.
#pragma once

#include <charconv>
#include <cmath>
#include <string>
#include <string_view>
#include <type_traits>

namespace qnn_ep::recorder {

// The text of one value.
struct Json {
  std::string text;
};

inline Json to_json(Json value) { return value; }
inline Json to_json(bool value) { return {value ? "true" : "false"}; }

template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
Json to_json(Integer value) {
  return {std::to_string(value)};
}

inline Json to_json(float value) {
  if (std::isnan(value)) return {"\"nan\""};
  if (std::isinf(value)) return {value < 0 ? "\"-inf\"" : "\"inf\""};
  char digits[32];
  return {
      {digits,
       std::to_chars(digits, digits + sizeof digits, value, std::chars_format::scientific).ptr}};
}

// Bytes above ASCII pass unchanged, so that a name that is not UTF-8 survives too.
inline Json to_json(const char* value) {
  std::string text = "\"";
  for (const char c : std::string_view(value ? value : "")) {
    if (static_cast<unsigned char>(c) < 0x20) {
      text += {'\\', 'u', '0', '0', "01"[c >> 4], "0123456789abcdef"[c & 15]};
    } else {
      if (c == '"' || c == '\\') text += '\\';
      text += c;
    }
  }
  return {text + '"'};
}

inline Json to_json(const std::string& value) { return to_json(value.c_str()); }

class Array {
 public:
  template <class Value>
  Array& add(const Value& value) {
    if (!items_.empty()) items_ += ',';
    items_ += to_json(value).text;
    return *this;
  }
  bool empty() const { return items_.empty(); }
  operator Json() const { return {'[' + items_ + ']'}; }

 private:
  std::string items_;
};

class Object {
 public:
  template <class Value>
  Object& add(const char* key, const Value& value) {
    if (!members_.empty()) members_ += ',';
    members_ += to_json(key).text + ':' + to_json(value).text;
    return *this;
  }
  // Readers take an absent number for zero.
  template <class Integer>
  Object& add_nonzero(const char* key, Integer value) {
    return value ? add(key, value) : *this;
  }
  Object& extend(const Object& other) {
    if (!members_.empty() && !other.members_.empty()) members_ += ',';
    members_ += other.members_;
    return *this;
  }
  bool operator==(const Object& other) const { return members_ == other.members_; }
  operator Json() const { return {'{' + members_ + '}'}; }

 private:
  std::string members_;
};

template <class Value>
Array array_of(const Value* values, size_t count) {
  Array array;
  for (size_t i = 0; values && i < count; ++i) array.add(values[i]);
  return array;
}

}  // namespace qnn_ep::recorder
