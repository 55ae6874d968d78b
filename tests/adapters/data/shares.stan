// Independent parameters whose moments are known in closed form.
parameters {
  simplex[3] p;
  real<lower=0> s;
  matrix[2, 2] m;
}
model {
  p ~ dirichlet([2, 3, 5]);
  s ~ gamma(3, 2);
  to_vector(m) ~ normal([1, 2, 3, 4], 1);
}
generated quantities {
  real noisy = normal_rng(m[1, 1], 0.5);
  real two = 2;
  real undefined = s > 1 ? log(s - 1) : not_a_number();
  tuple(real, array[2] real) pair = (s, {p[1], p[2]});
  complex root = to_complex(s, p[3]);
}
