"""Numba kernels. `anysize.ops.tuning.Kernels` imports each on its first use.

`vectors` explains lanes, and `runtime` explains work items. A name that starts with `d_` is the gradient of the loss
with respect to the array of that name. A tap is one of the two cells that linear interpolation reads along an axis.
"""
