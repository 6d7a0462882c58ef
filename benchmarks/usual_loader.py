"""torchvision's loader as its ImageNet example has it, with the papers' crops. As a script, it prints its rate."""

import itertools
import os
import sys
import time
from collections.abc import Iterable

import torch


def usual_loader(
    folder: object, batch_size: int, size: int = 224, scale: int | None = 256, images: int | None = None
) -> Iterable:
    """With no `scale`, crops are at random scales. Given a number of `images`, files are repeated to reach it."""
    from torchvision import datasets, transforms

    crop = [transforms.Resize(scale), transforms.RandomCrop(size)] if scale else [transforms.RandomResizedCrop(size)]
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = transforms.Compose([*crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalise])
    workers = {"num_workers": len(os.sched_getaffinity(0)), "pin_memory": torch.cuda.is_available()}
    photos = datasets.ImageFolder(folder, steps)
    order = torch.utils.data.RandomSampler(photos, num_samples=images)
    return torch.utils.data.DataLoader(photos, batch_size, sampler=order, **workers)


def images_a_second(batches: Iterable, count: int, warm_up: int = 4) -> float:
    """`batches` yields anything with a length."""
    batches = iter(batches)
    sum(1 for _ in itertools.islice(batches, warm_up))
    started = time.perf_counter()
    images = sum(map(len, itertools.islice(batches, count)))
    return images / (time.perf_counter() - started)


if __name__ == "__main__":
    loader = usual_loader(sys.argv[1], int(sys.argv[2]), scale=int(sys.argv[3]) or None)
    for _ in range(2):  # the second pass finds the same files in the system's cache
        torch.manual_seed(0)
        print(images_a_second((images for images, _ in loader), 20))
