// Winograd's filtering algorithms, which get kOutputs results of a filter of kTaps from kPoints products:
//
//     outputs = combine(kOutput, evaluate(kFilter, taps) * evaluate(kInput, inputs))
//
// Here each product is of width x width, so the three transforms cost little beside it. The points are 0,
// then pairs a and -a, then infinity. The two rows of a table for a pair hold the even and the odd part
// of what it does at a, so that their sum and difference serve both points.
#pragma once

#include "base/simd.h"

namespace fastdil::FASTDIL_ISA {

template <int Points, int Columns>
struct Table {
  float at[Points][Columns];
};

// Each pair's a, in eighths so that kInput and kOutput are exact in float32.
template <int Taps, int... Eighths>
class Winograd {
 public:
  static constexpr int kTaps = Taps, kPoints = 2 * sizeof...(Eighths) + 2, kOutputs = kPoints - kTaps + 1;

 private:
  static constexpr int kPairs = sizeof...(Eighths);
  static constexpr double kPair[kPairs] = {Eighths / 8.0 ...};

  struct Polynomial {
    double coefficient[kPairs + 1];
  };

  // The product of x^2 - a^2 over all pairs but `skipped`, in powers of x^2.
  static constexpr Polynomial vanishing(int skipped) {
    Polynomial product{{1}};
    for (int pair = 0; pair < kPairs; ++pair) {
      for (int power = kPairs; pair != skipped && power >= 0; --power) {
        product.coefficient[power] *= -kPair[pair] * kPair[pair];
        if (power > 0) product.coefficient[power] += product.coefficient[power - 1];
      }
    }
    return product;
  }

  // Each point's row is the polynomial that vanishes at all the others.
  static constexpr Table<kPoints, kPoints> input_table() {
    Table<kPoints, kPoints> table{};
    for (int power = 0; power <= kPairs; ++power) {
      table.at[0][2 * power] = table.at[kPoints - 1][2 * power + 1] = vanishing(-1).coefficient[power];
      for (int pair = 0; power < kPairs && pair < kPairs; ++pair) {
        table.at[2 * pair + 1][2 * power + 2] = vanishing(pair).coefficient[power];
        table.at[2 * pair + 2][2 * power + 1] = vanishing(pair).coefficient[power] * kPair[pair];
      }
    }
    return table;
  }

  // The powers of each point; if `normalised`, over the value there of its row of the input table.
  template <int Columns>
  static constexpr Table<kPoints, Columns> power_table(bool normalised) {
    Table<kPoints, Columns> table{};
    table.at[0][0] = normalised ? 1 / vanishing(-1).coefficient[0] : 1;
    table.at[kPoints - 1][Columns - 1] = 1;
    for (int pair = 0; pair < kPairs; ++pair) {
      const double a = kPair[pair];
      double norm = 2 * a * a;
      for (int other = 0; other < kPairs; ++other) {
        norm *= other == pair ? 1 : a * a - kPair[other] * kPair[other];
      }
      double value = normalised ? 1 / norm : 1;
      for (int power = 0; power < Columns; ++power, value *= a) {
        table.at[2 * pair + 1 + power % 2][power] = value;
      }
    }
    return table;
  }

 public:
  static constexpr auto kInput = input_table();
  static constexpr auto kFilter = power_table<kTaps>(true);
  static constexpr auto kOutput = power_table<kOutputs>(false);
};

struct Direct {
  static constexpr int kTaps = 1, kPoints = 1, kOutputs = 1;
  static constexpr Table<1, 1> kInput{{{1}}}, kFilter = kInput, kOutput = kInput;
};

// F(outputs, taps). Of all points in eighths, these amplify rounding least: 1.3, 2.2, 4.5 and 4.4 times that
// of a direct sum. Only F(2,3) keeps each output clear of the inputs that it does not depend on.
enum class Method { direct, f2_3, f4_3, f6_3, f4_5 };

// Calls body with the type that describes `method`.
template <class Body>
FASTDIL_INLINE auto with_method(Method method, const Body& body) {
  if (method == Method::f2_3) return body(Winograd<3, 8>{});
  if (method == Method::f4_3) return body(Winograd<3, 5, 12>{});
  if (method == Method::f6_3) return body(Winograd<3, 4, 8, 16>{});
  if (method == Method::f4_5) return body(Winograd<5, 4, 8, 16>{});
  return body(Direct{});
}

template <int Points>
FASTDIL_INLINE void add_and_subtract_pairs(Vec (&values)[Points]) {
  FASTDIL_UNROLL
  for (int point = 1; point + 1 < Points; point += 2) {
    const Vec first = values[point], second = values[point + 1];
    values[point] = first + second;
    values[point + 1] = first - second;
  }
}

// Unrolling folds the tables of these two away, so zeros and ones cost nothing. Nor does adding to -0.

template <int Points, int Columns>
FASTDIL_INLINE void evaluate(Vec (&points)[Points], const Table<Points, Columns>& table,
                             const Vec (&in)[Columns]) {
  FASTDIL_UNROLL
  for (int point = 0; point < Points; ++point) {
    points[point] = -Vec{};
    FASTDIL_UNROLL
    for (int column = Columns - 1; column >= 0; --column) {
      if (table.at[point][column] != 0) points[point] += table.at[point][column] * in[column];
    }
  }
  add_and_subtract_pairs(points);
}

// The adjoint of evaluate. It overwrites `points`.
template <int Points, int Columns>
FASTDIL_INLINE void combine(Vec (&out)[Columns], const Table<Points, Columns>& table, Vec (&points)[Points]) {
  add_and_subtract_pairs(points);
  FASTDIL_UNROLL
  for (int column = 0; column < Columns; ++column) {
    out[column] = -Vec{};
    FASTDIL_UNROLL
    for (int point = 0; point < Points; ++point) {
      if (table.at[point][column] != 0) out[column] += table.at[point][column] * points[point];
    }
  }
}

}  // namespace fastdil::FASTDIL_ISA
