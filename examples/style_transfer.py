"""Paint a photo in a painting's style (Gatys et al., 2016).

python examples/style_transfer.py photo.jpg painting.jpg out.png [SIZE] [STEPS]
"""

import sys

import torch
from PIL import Image
from torch.nn import functional as F

import plainnet


def read(path: str, size: int) -> torch.Tensor:
    """(1, 3, height, width) in 0..1, with a long side of `size`."""
    image = torch.tensor(plainnet.read_image(path)).permute(2, 0, 1)[None] / 255
    return F.interpolate(image, scale_factor=size / max(image.shape), mode="bilinear", antialias=True)


def main(photo: str, painting: str, out: str, size: str = "512", steps: str = "300") -> None:
    content = read(photo, int(size))
    styles = dict.fromkeys(["relu1_1", "relu2_1", "relu3_1", "relu4_1", "relu5_1"], 1e6)
    loss = plainnet.PerceptualLoss("vgg16", "relu4_2", styles, pooling="average")
    target = loss.target(content, style=read(painting, int(size)))  # computed once
    picture = content.contiguous().requires_grad_()
    optimiser = torch.optim.LBFGS([picture], max_iter=int(steps), history_size=20)

    def closure() -> torch.Tensor:
        optimiser.zero_grad()
        value = loss(picture, target)
        value.backward()
        return value

    optimiser.step(closure)
    print(f"Loss: {closure().item():.4g}")
    Image.fromarray((255 * picture[0].clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()).save(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
