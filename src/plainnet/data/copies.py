"""Find images that are copies of each other, though re-saved, resized, mirrored, turned, cropped or brightened.

1. Each image is a 32 x 32 grey thumbnail.
2. Some crops of it, and its eight turns, are each described by a short vector.
3. A tree of clusters brings each crop to the nearest turns of other images, at a nearly fixed cost for each.
4. Each such pair is aligned, and is a copy if its edges then agree far better than strangers' do in this set.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor
from torch.nn import functional as F

SIDE = 32
FLAT = 2
"""The range of greys in a thumbnail that shows nothing."""
_OWN_BLUR = 0.55  # of a thumbnail, in its pixels
_TENTHS = [(0, 0.9), (0.05, 0.9), (0.1, 0.9)]
_STRIPS = [(0, 1, 0, 0.92), (0, 1, 0.08, 0.92), (0, 0.92, 0, 1), (0.08, 0.92, 0, 1)]
# Top, height, left and width, as shares of the side.
_GAINS = (1, 1.2, 1.4)  # the whole image is also tried brighter, where its highlights clip
_CROPS = torch.tensor(
    [*[(0, 1, 0, 1)] * len(_GAINS), (0.1, 0.8, 0.1, 0.8), *_STRIPS, *(a + b for a, b in product(_TENTHS, _TENTHS))]
)
_TURNS = 8
_DESCRIBED_SIDE = 12
_DIMENSIONS = 32
_BRANCHES = 48
_LEAF = 600
_FREE_COMPARISONS = 300_000_000  # so a small set is searched exhaustively
_LEAST_LIKENESS = 0.7
_SURE_TO_BE_TRIED = 0.95
_FEWEST_PAIRS_TRIED = 4000  # beyond the sure ones
_NEIGHBOURS = 3
_ROUNDS = 3
_AT_ONCE = 512
_COMPARED_AT_ONCE = 1 << 19
# Distances run from 0, for the same edges, to 1 for unrelated ones.
_LIMITS = (0.112, 0.056, 0.028, 0.014, 0.007)
_MOST_NEAR_MISSES = 0.03  # of the sets of copies
_SATURATED = 235


def thumbnail(image: Image.Image) -> np.ndarray:
    """Blurred enough that thin lines do not alias, which would make two crops of them differ."""
    grey = image.convert("L")
    if max(grey.size) > SIDE:
        grey = grey.resize((3 * SIDE, 3 * SIDE), Image.Resampling.BILINEAR).filter(ImageFilter.GaussianBlur(1.2))
    return np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def components(count: int, links: np.ndarray) -> np.ndarray:
    """A number for each of so many items, shared by those that the pairs in `links` connect."""
    if not len(links):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


@torch.no_grad()
def find_copies(thumbnails: np.ndarray, is_tiny: np.ndarray) -> np.ndarray:
    """Pairs of rows, (pairs, 2): enough of them to connect each set of copies."""
    varied = np.flatnonzero(np.ptp(thumbnails, axis=(1, 2)) > FLAT)
    links = np.zeros((0, 2), int)
    if len(varied) < 2:
        return links
    images = torch.from_numpy(thumbnails[varied])
    random = torch.Generator().manual_seed(0)
    crops, turns = _describe(images, random)
    limit = None
    asking = torch.arange(len(images))
    for _ in range(_ROUNDS):  # an image's nearest may all be copies that it is already joined to
        candidates = _candidates(crops, turns, asking, torch.from_numpy(components(len(images), links)).int(), random)
        distances, is_clipped = _distances(images, candidates)
        pairs = candidates[:, ::2].numpy()
        limit = limit or _limit(len(images), pairs, distances)
        is_copy = distances < limit
        owners = components(len(images), np.concatenate([links, pairs[is_copy]]))
        # Clipping, or the compression of a tiny image, keeps even a copy from agreeing closely.
        is_copy |= (is_clipped | is_tiny[varied[pairs]].any(1)) & _stand_out(owners[pairs], distances)
        if not is_copy.any():
            break
        links = np.concatenate([links, pairs[is_copy]])
        asking = torch.from_numpy(np.unique(pairs[is_copy]))
    return varied[links]


def _stand_out(pairs: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Whether the two of a pair are three times nearer to each other than either is to a third."""
    order = np.argsort(distances, kind="stable")
    _, shortest = np.unique(np.sort(pairs[order]), axis=0, return_index=True)
    rows = order[np.sort(shortest)]
    rows = rows[pairs[rows, 0] != pairs[rows, 1]]
    ends = pairs[rows].flatten()
    is_runner_up = np.ones(len(ends), bool)
    is_runner_up[np.unique(ends, return_index=True)[1]] = False
    thirds = np.full(pairs.max(initial=0) + 1, 2 * _LIMITS[0])
    np.minimum.at(thirds, ends[is_runner_up], distances[rows].repeat(2)[is_runner_up])
    return 3 * distances < thirds[pairs].min(1)


def _cut(images: Tensor, crops: Tensor, side: int, blur: float) -> Tensor:
    """Crops of side x side, all equally blurred, whatever their size."""
    starts = crops[..., ::2, None, None]
    lengths = crops[..., 1::2, None, None]
    places = SIDE * (starts + lengths * (torch.arange(side)[:, None] + 0.5) / side) - 0.5
    variance = ((blur**2 + _OWN_BLUR**2) * lengths**2 - _OWN_BLUR**2).clamp(min=0.16)
    down, across = (places - torch.arange(SIDE)).square_().div_(-2 * variance).clamp_(min=-30).softmax(-1).unbind(-3)
    return down @ images @ across.mT


def _turned(images: Tensor, way: int) -> Tensor:
    return (images.mT if way & 4 else images).flip([axis for axis in (-1, -2) if way & -axis])


def _describe(images: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Unit vectors: (images, crops, dimensions) and (images, turns, dimensions).

    The directions are those in which this set's images differ most, compared with what a slightly wrong crop does.
    """

    def pattern(small: Tensor) -> Tensor:
        return F.layer_norm(small.flatten(-2), [_DESCRIBED_SIDE**2])

    def shrunk(some: Tensor, crop: Tensor) -> Tensor:
        return _cut(some, crop, _DESCRIBED_SIDE, 1.3)

    sample = images[torch.randint(len(images), (500,), generator=random)].float()
    sample = torch.cat([_turned(sample, way) for way in range(_TURNS)])
    whole = pattern(shrunk(sample, _CROPS[0]))
    error = pattern(shrunk(sample, _CROPS[0] + 0.02 * torch.randn(len(sample), 4, generator=random))) - whole
    noise = error.T @ error
    noise += 0.1 * noise.diagonal().mean() * torch.eye(len(noise))
    whitening = torch.linalg.cholesky(noise).inverse().T
    spreads, directions = torch.linalg.eigh((whole @ whitening).T.cov())
    projection = whitening @ directions[:, -_DIMENSIONS:] / spreads[-_DIMENSIONS:].clamp(min=1e-3 * spreads[-1]) ** 0.25
    centre = whole.mean(0) @ projection

    crops = torch.empty(len(images), len(_CROPS), _DIMENSIONS)
    turns = torch.empty(len(images), _TURNS, _DIMENSIONS)
    for rows in torch.arange(len(images)).split(_AT_ONCE):
        pixels = images[rows].float()
        views = [shrunk((gain * pixels).clamp_(max=255), _CROPS[0]) for gain in _GAINS]
        views += [shrunk(pixels, crop) for crop in _CROPS[len(_GAINS) :]]
        views += [_turned(views[0], way) for way in range(_TURNS)]
        vectors = F.normalize(pattern(torch.stack(views, 1)) @ projection - centre, dim=-1)
        crops[rows], turns[rows] = vectors.split([len(_CROPS), _TURNS], 1)
    return crops, turns


def _limit(count: int, pairs: np.ndarray, distances: np.ndarray) -> float:
    """The loosest limit with a gap above it. Among things of one kind, such as solar cells, strangers leave none."""
    for limit in _LIMITS:
        owners = components(count, pairs[distances < limit])
        near_misses = pairs[(distances < 2 * limit) & (owners[pairs[:, 0]] != owners[pairs[:, 1]])]
        if len(np.unique(owners[near_misses])) <= _MOST_NEAR_MISSES * (owners.max() + 1):
            break
    return limit


def _candidates(crops: Tensor, turns: Tensor, asking: Tensor, owners: Tensor, random: torch.Generator) -> Tensor:
    """Rows of: an image that is `asking`, its crop, an image with another owner, and its turn."""
    queries = (crops if len(asking) == len(crops) else crops[asking]).flatten(0, 1)
    entries = turns.flatten(0, 1)
    askers = owners[asking].repeat_interleave(len(_CROPS))
    leaf = max(_LEAF, _FREE_COMPARISONS // (len(crops) * len(_CROPS)))
    holders = owners.repeat_interleave(_TURNS)
    # New memory for each leaf would fragment the heap.
    rooms = [torch.empty(max(_COMPARED_AT_ONCE, 2 * leaf)) for _ in range(2)]
    wanted = max(_FEWEST_PAIRS_TRIED, len(asking) // 5)
    least = _LEAST_LIKENESS
    found: list[tuple[Tensor, ...]] = []
    for here, there in _leaves(
        queries, entries, torch.arange(len(queries)), holders.argsort(stable=True), leaf, random
    ):
        known = entries.index_select(0, there)
        for some in here.split(len(rooms[0]) // len(there)):
            likeness, promising = (room[: len(some) * len(there)].view(len(some), -1) for room in rooms)
            torch.mm(queries.index_select(0, some), known.T, out=likeness)
            likeness[_own_entries(askers[some], holders[there])] = -1
            rows = (likeness.amax(1) > least).nonzero()[:, 0]
            promising = torch.index_select(likeness, 0, rows, out=promising[: len(rows)])
            values, columns = promising.topk(min(_NEIGHBOURS, len(there)), sorted=False)
            row, rank = (values > least).nonzero().T
            found.append((values[row, rank], some[rows[row]], there[columns[row, rank]]))
        if len(found) > max(200, len(asking) // 100):  # raise the bar to what can still be among those wanted
            likeness, query, entry = map(torch.cat, zip(*found, strict=True))
            doubtful = likeness[likeness <= _SURE_TO_BE_TRIED]
            if (surplus := len(doubtful) - wanted * len(_CROPS)) > 0:
                least = float(doubtful.kthvalue(surplus).values)
            found = [tuple(column[likeness > least] for column in (likeness, query, entry))]
    likeness, query, entry = map(torch.cat, zip(*found, strict=True))
    order = likeness.argsort(descending=True, stable=True)
    pairs = torch.stack([asking[query // len(_CROPS)], query % len(_CROPS), entry // _TURNS, entry % _TURNS], 1)[order]
    _, best = np.unique((pairs[:, 0] * len(crops) + pairs[:, 2]).numpy(), return_index=True)
    sure = int((likeness[order][best] > _SURE_TO_BE_TRIED).sum())
    return pairs[np.sort(best)[: sure + wanted]]


def _own_entries(askers: Tensor, holders: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns at which the two are equal. `holders` is sorted."""
    starts = torch.searchsorted(holders, askers)
    counts = torch.searchsorted(holders, askers, right=True) - starts
    rows = torch.repeat_interleave(counts)
    return rows, torch.arange(len(rows)) + (starts + counts - counts.cumsum(0))[rows]


def _leaves(
    queries: Tensor, entries: Tensor, here: Tensor, there: Tensor, leaf: int, random: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows of the queries and of the entries that lie close together. A query visits its two nearest branches."""
    if len(there) <= 2 * leaf or not len(here):
        yield here, there
        return
    branches = min(_BRANCHES, len(there) // leaf + 1)
    sample = entries[there[torch.randperm(len(there), generator=random)[: 64 * branches]]]
    centres = sample[:branches]
    for _ in range(4):  # k-means
        centres = F.normalize(torch.zeros_like(centres).index_add_(0, (sample @ centres.T).argmax(1), sample))
    homes = torch.cat([(entries.index_select(0, some) @ centres.T).argmax(1) for some in there.split(1 << 14)])
    visits = torch.cat([(queries.index_select(0, some) @ centres.T).topk(2).indices for some in here.split(1 << 14)])
    for branch in homes.unique():
        inside = there[homes == branch]
        visitors = here[(visits == branch).any(1)]
        if len(inside) == len(there):  # they are all alike, so any of them will do
            inside = inside[:leaf]
        yield from _leaves(queries, entries, visitors, inside, leaf, random)


def _distances(images: Tensor, pairs: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """For rows as `_candidates` gives them. Also whether one of the two is much clipped."""
    distances = torch.ones(len(pairs))
    is_clipped = torch.zeros(len(pairs), dtype=torch.bool)
    for rows in torch.arange(len(pairs)).split(_AT_ONCE):
        first, crop, second, turn = pairs[rows].T
        whole = images[first].float()
        part = images[second].float()
        for way in range(1, _TURNS):
            part[turn == way] = _turned(part[turn == way], way)
        is_clipped[rows] = ((part > 250).float() - (whole > 250).float()).mean((1, 2)).abs() > 0.05
        crops, distances[rows] = _align(whole, part, _CROPS[crop], side=16, blur=1.2, steps=3)
        if (near := distances[rows] < 2 * _LIMITS[0]).any():
            distances[rows[near]] = _align(whole[near], part[near], crops[near], side=SIDE, blur=0.7, steps=2)[1]
    return distances.numpy(), is_clipped.numpy()


def _slopes(images: Tensor) -> Tensor:
    """(images, 2, side - 2, side - 2): down and across."""
    return torch.stack([images[:, 2:, 1:-1] - images[:, :-2, 1:-1], images[:, 1:-1, 2:] - images[:, 1:-1, :-2]], 1) / 2


def _align(whole: Tensor, part: Tensor, crops: Tensor, side: int, blur: float, steps: int) -> tuple[Tensor, Tensor]:
    """The crops of `whole` that best give `part`, by Gauss-Newton steps, and their distance from it."""
    target = _cut(part, _CROPS[0], side, blur)
    ramp = (torch.arange(1, side - 1) + 0.5) / side
    seen = _cut(whole, crops, side, blur)
    # Where only one of them has been brightened to white, they cannot agree.
    is_brighter = (target.mean((1, 2), True) / seen.mean((1, 2), True)).log().abs() > 0.04
    is_white = F.max_pool2d(torch.maximum(seen, target)[:, None], 3, 1) > _SATURATED
    usable = ~(is_white & is_brighter[:, None] & (is_white.float().mean((1, 2, 3), True) < 0.8))
    for _ in range(steps):
        down, across = _slopes(seen).unbind(1)
        level = seen[:, 1:-1, 1:-1] - seen.mean((1, 2), True)
        terms = [
            down,
            down * ramp[:, None],
            across,
            across * ramp,
            level,
            torch.ones_like(level),
            target[:, 1:-1, 1:-1],
        ]
        rows = (torch.stack(terms, 1) * usable).flatten(2)
        products = rows @ rows.mT
        fit = torch.linalg.solve_ex(products[:, :6, :6] + 0.01 * torch.eye(6), products[:, :6, 6])[0].nan_to_num()
        crops = crops + (fit[:, :4] / fit[:, 4:5].clamp(min=0.1) * crops[:, [1, 1, 3, 3]] / side).clamp(-0.05, 0.05)
        seen = _cut(whole, crops, side, blur)
    return crops, 1 - (_edges(seen, usable) * _edges(target, usable)).sum(1)


def _edges(images: Tensor, usable: Tensor) -> Tensor:
    """A unit vector in which faint texture, which tells alike objects apart, counts nearly as much as their outline."""
    slopes = (_slopes(images) * usable)[..., 1:-1, 1:-1]
    strength = slopes.square().sum(1, keepdim=True)
    usual = strength.flatten(1).median(1).values[:, None, None, None]
    slopes = slopes * (strength + usual / 2 + 0.3).rsqrt()
    inside = usable[..., 1:-1, 1:-1]
    trend = slopes.sum((2, 3), True) / inside.sum((2, 3), True).clamp(min=1)  # any two skies are brighter at the top
    return F.normalize((slopes - trend * inside).flatten(1))
