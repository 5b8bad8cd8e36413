"""The public functions, `Model` and the estimator. docs/api.md lists them."""
