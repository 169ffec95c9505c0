"""The forms in which the parts of a fused operation are computed.

`reference` has each part in torch's operators. On contiguous maps these are plain's own kernels:
the fallback, the second derivative and the oracle. On channels-last maps they are CUDA's default.
`cpu` generates the norm's passes for this processor, and `gpu` has kernels in Triton. `choice`
picks a form for a device and a shape, and `fusions` one for a whole unit. Either is taken only if
`proof` finds it equal to plain.
"""
