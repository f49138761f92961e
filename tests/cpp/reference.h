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

/// One row's softmax.
inline std::vector<double> weights_of(const float* query, const std::vector<float>& k, std::size_t dim) {
  std::vector<double> weights(k.size() / dim);
  for (std::size_t key = 0; key < weights.size(); ++key)
    weights[key] = std::inner_product(query, query + dim, &k[key * dim], 0.0) / std::sqrt(dim);
  const double max = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - max);
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  for (double& weight : weights) weight /= sum;
  return weights;
}

inline void add_scaled(double* sum, double factor, const float* row, std::size_t dim) {
  for (std::size_t channel = 0; channel < dim; ++channel) sum[channel] += factor * row[channel];
}

inline std::vector<double> reference(const std::vector<float>& q, const std::vector<float>& k,
                                     const std::vector<float>& v, std::size_t dim) {
  std::vector<double> out(q.size());
  for (std::size_t row = 0; row < q.size(); row += dim) {
    const std::vector<double> weights = weights_of(&q[row], k, dim);
    for (std::size_t key = 0; key < weights.size(); ++key)
      add_scaled(&out[row], weights[key], &v[key * dim], dim);
  }
  return out;
}

struct Gradients {
  std::vector<double> q;
  std::vector<double> k;
  std::vector<double> v;
};

/// `seed` is the gradient of the output.
inline Gradients reference_gradients(const std::vector<float>& q, const std::vector<float>& k,
                                     const std::vector<float>& v, const std::vector<float>& seed,
                                     std::size_t dim) {
  Gradients of{std::vector<double>(q.size()), std::vector<double>(k.size()), std::vector<double>(v.size())};
  const std::vector<double> out = reference(q, k, v, dim);
  for (std::size_t row = 0; row < q.size(); row += dim) {
    const auto along_seed = [&](const auto* other) {
      return std::inner_product(other, other + dim, &seed[row], 0.0);
    };
    const std::vector<double> weights = weights_of(&q[row], k, dim);
    for (std::size_t key = 0; key < k.size(); key += dim) {
      const double weight = weights[key / dim];
      const double of_score = weight * (along_seed(&v[key]) - along_seed(&out[row])) / std::sqrt(dim);
      add_scaled(&of.q[row], of_score, &k[key], dim);
      add_scaled(&of.k[key], of_score, &q[row], dim);
      add_scaled(&of.v[key], weight, &seed[row], dim);
    }
  }
  return of;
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
