"""One linear mixed model for each feature, fitted by REML from sums over the clients.

A feature's rows have the covariance V times the residual variance. V = I + Σ ZΓZᵀ, summed over the
groups of nested levels. Z holds a group's random-effect columns, and Γ is its level's relative
covariance. The variance parameters are the lower triangles of every Γ, innermost level first. V is
linear in them.

`sums` runs at the clients. `fitting` runs at the coordinator, with `likelihood` and `optimizer`.
"""
