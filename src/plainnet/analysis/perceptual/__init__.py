"""How unlike two images look to a trained network: as a loss, as LPIPS and DISTS, and for whole folders."""
