"""The planner, and the stages of `fit` and `pretrain`."""
