// Inputs, and attention by its definition, for one sample and one head.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <random>
#include <vector>

namespace braid::test {

inline std::vector<float> normal(std::size_t count, float deviation, std::mt19937& random) {
  std::normal_distribution<float> draw(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = draw(random);
  return values;
}

inline std::vector<double> reference(const std::vector<float>& q, const std::vector<float>& k,
                                     const std::vector<float>& v, std::size_t dim) {
  std::vector<double> out(q.size());
  std::vector<double> logits(k.size() / dim);
  for (std::size_t row = 0; row < q.size(); row += dim) {
    for (std::size_t key = 0; key < logits.size(); ++key) {
      logits[key] = std::inner_product(&q[row], &q[row] + dim, &k[key * dim], 0.0) / std::sqrt(dim);
    }
    const double max = std::ranges::max(logits);
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit - max);
    for (std::size_t key = 0; key < logits.size(); ++key) {
      const double weight = std::exp(logits[key] - max) / sum;
      for (std::size_t channel = 0; channel < dim; ++channel)
        out[row + channel] += weight * v[key * dim + channel];
    }
  }
  return out;
}

inline double relative_error(const std::vector<float>& got, const std::vector<double>& want) {
  double distance = 0;
  double length = 0;
  for (std::size_t index = 0; index < want.size(); ++index) {
    distance += std::pow(got[index] - want[index], 2);
    length += std::pow(want[index], 2);
  }
  return std::sqrt(distance / length);
}

}  // namespace braid::test
