"""MC Dropout on the attention projections, enabled per sequence.

It applies to the projections' inputs, as LoRA's dropout does. On their outputs it would zero the keys' few outlier
channels, and the generated text would be noise.
"""

from torch import Tensor

from deployments.engine.decode.noise import Noise
from deployments.engine.decode.sequence import Sequence
from deployments.engine.networks.llama import LlamaLike


class McDropout:
    """Applies dropout masks that depend only on a sequence's seed and a token's position, not on batching."""

    def __init__(self, model: LlamaLike, rate: float) -> None:
        def to_mask_values(bits: Tensor) -> Tensor:
            """Map random 31-bit integers to 0 with probability `rate`, and otherwise to 1 / (1 - rate)."""
            is_kept = bits >= int(rate * 2**31)
            return (is_kept / (1 - rate)).to(model.device, model.dtype)

        self._rate = rate
        # Each layer has two dropout sites: the input of the QKV projection, and the input of the output projection.
        site_widths = [model.config.hidden_size, model.num_heads * model.head_size] * len(model.layers)
        self._noise = Noise("dropout", sum(site_widths), to_mask_values)
        self._site_masks = self._noise.windows.split(site_widths, dim=1)

    def is_enabled(self, seq: Sequence) -> bool:
        return bool(self._rate) and seq.params.dropout

    def get_mask_id(self, seq: Sequence, position: int) -> int:
        """Return the id of the mask for the token at `position`. If `seq` has no dropout, that mask is all ones."""
        if not self.is_enabled(seq):
            return self._noise.ones_offset
        return self._noise.get_offset((*seq.params.seed, position))

    def apply(self, mask_ids: Tensor, site_index: int, hidden_states: Tensor) -> Tensor:
        """Multiply `hidden_states` in place by the masks of one dropout site. `mask_ids` has one id per token."""
        return hidden_states.mul_(self._site_masks[site_index][mask_ids].to(hidden_states.device))
