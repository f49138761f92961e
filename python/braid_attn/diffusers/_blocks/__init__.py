"""Fuses the row-wise work of transformer blocks.

A block's own ``forward`` runs, on deferred tensors. Casts, norms, modulation, gates, residual connections and
activations only note what they would compute. A kernel runs all that was noted when a projection, or any
other code, needs the result.
"""
