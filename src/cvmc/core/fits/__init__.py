"""Ways to choose the coefficients. Each maps a `Regression` to a `Fit`."""
