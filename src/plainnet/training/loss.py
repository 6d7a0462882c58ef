"""Cross-entropy, for even and uneven classes."""

import torch
from torch import Tensor
from torch.nn import functional as F


class Loss:
    """With `balanced`, the network learns as if its classes were equally common (Menon et al., 2021).

    The logits are given the classes' log frequencies before the loss, so the network need not learn those itself.
    Labels are then smoothed towards the frequencies: an even smoothing would outweigh a rare class's own images.
    """

    def __init__(self, labels: Tensor, classes: int, balanced: bool, device: torch.device) -> None:
        self.frequencies = (labels.bincount(minlength=classes) / len(labels)).to(device)
        self.prior = self.frequencies if balanced else torch.full_like(self.frequencies, 1 / classes)
        self.offsets = (self.prior / self.prior.max()).log().nan_to_num(neginf=0.0)

    def __call__(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """The batch's mean."""
        log_probabilities = (logits + self.offsets).log_softmax(1)
        plain = F.nll_loss(log_probabilities, labels)
        return torch.lerp(plain, -(log_probabilities @ self.prior).mean(), smoothing) if smoothing else plain

    def of_guessing(self, smoothing: float) -> float:
        """The least that a network can score if it ignores its images: ln(classes), if the classes are even."""
        return float(torch.special.entr(torch.lerp(self.frequencies, self.prior, smoothing).cpu()).sum())


def loss_and_hits(mean_loss: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Both summed over the images, so that batches add up."""
    return torch.stack([mean_loss.detach() * len(labels), (logits.argmax(1) == labels).sum()])
